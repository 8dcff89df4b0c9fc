"""The trial of a `DataLoader` subclass's own `__iter__`, which a server never runs and so must be able to do without.

The subclass is fed real batches in place of torch's iterator. It is harmless if just those come out, as they went in,
and nothing in the dataset or the sampler changes.
"""

import copy
import io
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from itertools import cycle, islice, zip_longest
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchwire.errors import SettingsError
from batchwire.wire.codec.fields import flatten
from batchwire_server.pipeline.epochs import find_targets, muted
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.reach import ABSENT
from batchwire_server.pipeline.snapshots import Snapshot
from batchwire_server.pipeline.torch_internals import LOOP_METHODS, fed_copy
from batchwire_server.worker.trials.digests import Digester

_LOOPS = (2, 32)  # The least, and the most that are made within the time below. Some change only after a warm-up.
_STEPS = (64, 10_000)  # The same, for each loop.
_SECONDS = 0.5
_SAMPLES, _MAX_ROWS = 5, 1024
_LATE_EPOCH = 1000  # The second loop's, since a schedule may switch at any.
# These take torch's iterator apart, to save its state or to know the last batch, and change no batch.
_HARMLESS = (
    "torchdata.stateful_dataloader.stateful_dataloader.StatefulDataLoader",
    "accelerate.data_loader.DataLoaderAdapter",
    "accelerate.data_loader.DataLoaderShard",
)


def check_subclass(fetcher: Fetcher, loader: DataLoader[Any]) -> None:
    own = [kind for kind in type(loader).__mro__ if kind not in DataLoader.__mro__]
    own = [kind for kind in own if f"{kind.__module__}.{kind.__qualname__}" not in _HARMLESS]
    methods = [f"{kind.__name__}.{name}" for name in (*LOOP_METHODS, "set_epoch") for kind in own if name in vars(kind)]
    if methods and (fault := _fault(loader, _batches(fetcher, loader))):
        raise SettingsError(
            f"{' or '.join(methods)} {fault}. A server makes each batch from the dataset and collate_fn alone, without "
            "the loader's __iter__ or set_epoch, so trainers would get other batches than a local loop. Move that "
            "work into collate_fn, the dataset's set_epoch or the training loop, and serve a plain DataLoader."
        )


def _batches(fetcher: Fetcher, loader: DataLoader[Any]) -> list[Any]:
    """Three, so that a change of order shows."""
    with suppress(*USER_FAILURES):
        fetcher.seed(0, 0, 0)
        dataset, collate = loader.dataset, loader.collate_fn
        samples = [dataset[index % len(dataset)] for index in range(_SAMPLES)]  # type: ignore[arg-type]
        if loader.batch_sampler is None:
            return list(map(collate, samples[:3]))
        rows = range(min(loader.batch_size or _SAMPLES, len(dataset), _MAX_ROWS))  # type: ignore[arg-type]
        # Each in another order, and none sorted.
        return [collate([copy.deepcopy(samples[(start + 3 * row) % _SAMPLES]) for row in rows]) for start in (4, 2, 1)]
    return [[torch.rand(2, 3), torch.tensor([1, 2])] for _ in range(3)]


def _fault(loader: DataLoader[Any], batches: list[Any]) -> str | None:
    try:
        steps, is_sized = DataLoader.__len__(loader), True
    except TypeError:
        steps, is_sized = _STEPS[0], False

    def feed() -> Iterator[Any]:
        return islice(cycle(batches), steps)

    digests, leaves = Digester(), [_leaves(batch) for batch in batches]
    before = list(map(digests, batches))
    parts = {name: getattr(loader, name) for name in ("dataset", "sampler", "batch_sampler", "collate_fn")}
    called = *parts.values(), getattr(loader.batch_sampler, "sampler", None), *find_targets(parts).values()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), muted(called):
        snapshot, fed, deadline = Snapshot(parts), fed_copy(loader, feed), time.monotonic() + _SECONDS
        try:
            for loop in range(_LOOPS[1]):
                if loop >= _LOOPS[0] and time.monotonic() > deadline:
                    break
                if hasattr(fed, "set_epoch"):
                    with suppress(LookupError, ValueError):  # A schedule may end sooner.
                        fed.set_epoch(_LATE_EPOCH if loop == 1 else loop)
                pairs = zip_longest(iter(fed), islice(cycle(leaves), steps), fillvalue=ABSENT)
                for step, (batch, due) in enumerate(islice(pairs, _STEPS[1])):
                    if batch is ABSENT or due is ABSENT:
                        return "changes the number of batches"
                    if len(got := _leaves(batch)) != len(due) or not all(map(_is_same, got, due)):
                        return "changes the batches"
                    if step >= _STEPS[0] and time.monotonic() > deadline:
                        break
                if is_sized and hasattr(parts["batch_sampler"], "__len__") and len(fed) != steps:
                    return "changes the number of batches"
        except USER_FAILURES as error:
            return f"does not simply hand on the batches of DataLoader.__iter__ ({error!r:.200})"
        if changes := snapshot.changes():
            return f"changes {next(iter(changes.values()))[0].place.path}"
    return "changes the batches in place" if list(map(digests, batches)) != before else None


def _leaves(batch: Any) -> list[tuple[str, Any]]:
    return list(flatten(batch, typed=False))


def _is_same(one: tuple[str, Any], other: tuple[str, Any]) -> bool:
    return one[0] == other[0] and one[1] is other[1]
