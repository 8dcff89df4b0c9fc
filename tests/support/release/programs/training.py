"""What training scripts do with a `RemoteLoader`. Each function takes the server's URL first."""

import warnings

import torch
from torch.utils import data

import batchwire
from batchwire import RemoteLoader
from tests.support.release.programs.recording import as_released, attributes, batch_info, hide_transformers, plain, take

SETTINGS = {
    "as served": {},
    "in order": {"shuffle": False, "batch_size": 5, "drop_last": True},
    "a negative seed": {"seed": -(2**63)},
    "the largest seed": {"seed": 2**64 - 1},
    "bucket": {"bucket": True},
    "max_tokens": {"max_tokens": 80},
    "bucket and max_tokens": {"bucket": True, "max_tokens": 80, "batch_size": 6},
    "balanced": {"sampler": "balanced"},
    "a served sampler": {"sampler": "own"},
    "a served batch sampler": {"sampler": "own_batches"},
    "sequential": {"sampler": data.SequentialSampler(range(9))},
    "random": {"sampler": data.RandomSampler(range(20), generator=torch.Generator().manual_seed(3))},
    "with replacement": {"sampler": data.RandomSampler(range(20), replacement=True, num_samples=30)},
    "subset": {"sampler": data.SubsetRandomSampler([22, 1, 5, 8, 13, 0, 7])},
    "weighted": {"sampler": data.WeightedRandomSampler(range(1, 24), 15, replacement=False)},
    "repeats": {"batch_size": 1},
    "uneven": {"batch_size": 1, "even_batches": False},
}


def epochs(url, dataset, settings):
    """Two epochs in turn and a named one, with all that the loader says on the way."""
    with RemoteLoader(url, dataset, **settings) as loader, warnings.catch_warnings(record=True) as warned:
        seen = {**attributes(loader, "batch_size", "label_names"), "size": len(loader.dataset)}
        for epoch in (0, 1, 7):
            if epoch == 7:
                loader.set_epoch(epoch)
            before = {"len": len(loader), "peek": plain(loader.peek()), "state before": loader.state_dict()}
            seen[epoch] = {**before, "batches": _until_error(loader), "state after": loader.state_dict()}
        stats = attributes(loader.stats(), "batches", "samples", "bytes", "reconnects")
    return {**seen, "stats": stats, "warnings": [one.category.__name__ for one in warned]}


def _until_error(loader):
    seen = []
    try:
        for batch in loader:
            seen.append({**batch_info(loader.last), "batch": plain(batch)})
    except batchwire.DataError as error:
        seen.append(_classes(error))
    return seen


def each_dataset(url, names):
    hide_transformers()
    return {name: epochs(url, name, {}) for name in names}


def with_transformers(url):
    with RemoteLoader(url, "mappings") as loader:
        return [type(part).__module__ for part in loader.peek()], take(loader)


def each_setting(url):
    return {
        name: [epochs(url, "tokens", {**settings, "rank": rank, "world_size": size}) for rank, size in ((0, 1), (2, 3))]
        for name, settings in SETTINGS.items()
    }


def first_steps(url, names, options):
    """The start of two epochs of each dataset, as served and shuffled."""
    seen = {}
    for name in names:
        for label, settings in (("as served", {}), ("shuffled", {"batch_size": 3, "shuffle": True})):
            with RemoteLoader(url, name, **settings, **options) as loader:
                seen[name, label] = len(loader), loader.label_names, take(loader, 4), take(loader, 4)
                seen[name, label, "state"] = loader.state_dict()
    return seen


def errors(url):
    """The classes of the error that each mistake raises."""

    def loop(dataset="tokens", **settings):
        return list(RemoteLoader(url, dataset, **settings))

    def restore(**changes):
        RemoteLoader(url, "tokens", seed=1).load_state_dict({**state, **changes})

    state = RemoteLoader(url, "tokens", seed=1).state_dict()
    mistakes = {
        "no such dataset": lambda: loop("absent"),
        "no such step": lambda: RemoteLoader(url, "tokens").peek(99),
        "no such sampler": lambda: loop(sampler="absent"),
        "no lengths": lambda: loop("random_collate", bucket=True),
        "no labels": lambda: loop("augmented", sampler="balanced"),
        "too few weights": lambda: loop(sampler=data.WeightedRandomSampler([1, 2], 2)),
        "a shuffled sampler": lambda: loop("table", shuffle=True),
        "too large a batch": lambda: loop(batch_size=2_000_000),
        "a bad sample": lambda: loop("broken"),
        "a bad batch": lambda: loop("unsendable"),
        "other data": lambda: restore(fingerprint="other"),
        "another seed": lambda: restore(seed=2),
        "an unknown format": lambda: restore(version=1000),
    }
    return {name: _raised_by(name, mistake) for name, mistake in mistakes.items()}


def refusals(url, dataset, options):
    """The same, for a server with TLS, a token and limits."""
    changes = {"token": {"token": "wrong"}, "authority": {"ca": None}, "limit": {"batch_size": 1001}}
    loaders = {name: RemoteLoader(url, dataset, **{**options, **change}) for name, change in changes.items()}
    return {name: _raised_by(name, loader.peek) for name, loader in loaders.items()}


def _raised_by(mistake, function):
    try:
        function()
    except batchwire.BatchwireError as error:
        return _classes(error)
    raise AssertionError(f"nothing was raised for {mistake}")


def _classes(error):
    kinds = [getattr(batchwire, name) for name in batchwire.__all__ if name.endswith("Error")]
    kinds += [ValueError, LookupError, ConnectionError]
    return sorted(kind.__name__ for kind in kinds if isinstance(error, kind))


def through_replicas(urls, names):
    hide_transformers()
    seen = {}
    for name in names:
        with RemoteLoader(urls, name) as loader:
            seen[name] = take(loader), take(loader), as_released(loader.state_dict())
    return seen


def with_pauses(url, dataset, steps):
    """One epoch, which yields nothing at each of these steps, and at the end its batches and its reconnections."""
    seen = []
    with RemoteLoader(url, dataset, prefetch=1) as loader:
        for batch in loader:
            seen.append({**batch_info(loader.last), "batch": plain(batch)})
            if loader.last.step in steps:
                yield
        yield seen, loader.state_dict(), loader.stats().reconnects
