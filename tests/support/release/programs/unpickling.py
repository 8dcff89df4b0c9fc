"""Opening and using what `pickling.py` made. Only the pickle imports batchwire, so no earlier import can help it."""

import pickle

from tests.support.release.programs.recording import attributes, batch_info, hide_transformers, plain, take


def _loader(loader):
    with loader:
        before = repr(loader), batch_info(loader.last), loader.state_dict(), len(loader), plain(loader.peek())
        loader.load_state_dict(loader.state_dict())
        return before, take(loader), take(loader), loader.state_dict(), loader.stats().batches


def _looped_at_once(loader):
    with loader:
        return take(loader), take(loader), loader.state_dict()


def _stats(stats):
    counts = attributes(stats, "batches", "samples", "bytes", "seconds", "waited_seconds", "reconnects", "bottleneck")
    rates = attributes(stats, "wait_share", "batches_per_second", "samples_per_second", "bytes_per_second")
    return counts, rates, stats.advice in str(stats)


def _sampler(pair):
    sampler, loader = pair
    sampler.set_epoch(6)
    return take(loader)


def _collate(collate):
    return plain(collate([([1, 2, 3], 0), ([4], 1)]))


USES = {
    "a fresh loader": _looped_at_once,
    "a loader in mid-epoch": _loader,
    "a loader that left a loop": _loader,
    "a loader with replicas": _loader,
    "a loader with weights": _loader,
    "a loader with a subset": _loader,
    "a loader that batches by length": _looped_at_once,
    "a restored loader": _looped_at_once,
    "loader.last": batch_info,
    "loader.stats()": _stats,
    "loader.dataset": len,
    "loader.sampler": _sampler,
    "loader.batch_sampler": len,
    "a batch of records": plain,
    "the stand-in for BatchEncoding": lambda batch: (plain(batch), plain(batch.to("cpu").input_ids)),
    "an error": repr,
    "SimpleDataset": lambda dataset: (len(dataset), dataset[1], dataset.__getitems__([2, 0])),
    "PadCollate": _collate,
    "pad_collate": _collate,
    "a DataLoader": lambda loader: plain(list(loader)),
}


def use(name, pickled):
    """What the object does, and what a pickled copy of it does."""
    hide_transformers()
    opened = pickle.loads(pickled)
    copy = pickle.loads(pickle.dumps(opened))
    return USES[name](opened), USES[name](copy)
