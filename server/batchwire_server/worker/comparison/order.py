"""The comparison of a served epoch's order with that of the user's own loader."""

import operator
from array import array
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from batchwire_server.ipc.jobs import MAX_COMPARED_DRAWS, CompareOrder, OrderComparison
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.generators import seed_generators
from batchwire_server.pipeline.transformed import untransformed
from batchwire_server.sampling.keys import Indices
from batchwire_server.worker.comparison.own_loader import inner_loader
from batchwire_server.worker.shards import Sharding
from batchwire_server.worker.user_samplers import fresh_copy

_FEW_DRAWS = 10_000
_EPOCHS, _EPOCHS_OF_FEW = 2, 12  # Run to see what is left to chance. Short ones agree by chance more often.
_SLACK = 0.1  # Of the counts of a batch sampler that shuffles: they move with what is left over in each bucket.


class _Epoch(NamedTuple):
    """An epoch's draws end to end, and the size of each batch."""

    indices: Indices
    sizes: Indices


def compare_order(fetcher: Fetcher, job: CompareOrder) -> OrderComparison | None:
    """`None` where the loader's epoch is too long to hold."""
    loader = fetcher.pipeline.defaults.loader
    fetcher.begin(0)
    inner, served = inner_loader(loader), _Epoch(job.indices, job.sizes)
    sampler = inner.sampler if inner.batch_sampler is None else inner.batch_sampler
    epochs = fetcher.call("The real loader's sampler", _epochs, sampler, untransformed(fetcher.dataset), job.seed)
    if not epochs:
        return None
    size, sharding = len(fetcher.dataset), Sharding.of(list(_layers(sampler)))
    if sharding is not None and (len(epochs[0].indices) < size or len(served.indices) != len(epochs[0].indices)):
        return _of_share(sharding, epochs[0], served, inner.drop_last)
    fault = _fault(epochs, served, is_stock=inner.batch_sampler is None or type(sampler) is BatchSampler)
    has_own_length = isinstance(loader, Sized) and type(inner).__len__ is not DataLoader.__len__
    if fault is None and has_own_length and len(loader) != len(served.sizes):
        fault = (
            f"{type(inner).__name__}.__len__ gives {len(loader):,} batches, and the served epoch has "
            f"{len(served.sizes):,}. Only the sampler decides an epoch on a server: set its length there."
        )
    # A share that was cut before the sampler was built, as by indices[rank::2], shows only in this count.
    covered = len(np.unique(served.indices))
    part = f"; it covers {covered:,} of the {size:,} samples" if covered < size else ""
    return OrderComparison(fault, f"{_counts(served)}, as the real loader has{part}")


def _epochs(original: Any, dataset: Any, seed: int) -> list[_Epoch]:
    """The first epochs, as a training script would run them: one after another, on one sampler."""
    sampler = fresh_copy(original, dataset)
    epochs: list[_Epoch] = []
    while len(epochs) < (_EPOCHS_OF_FEW if epochs and len(epochs[0].indices) < _FEW_DRAWS else _EPOCHS):
        seed_generators("sampler", seed, len(epochs), 0)
        for part in reversed(list(_layers(sampler))):
            if hasattr(part, "set_epoch"):
                part.set_epoch(len(epochs))
        indices, sizes = array("q"), array("q")
        for key in sampler:
            batch = list(key) if hasattr(key, "__iter__") and getattr(key, "ndim", 1) > 0 else [key]
            indices.extend(map(operator.index, batch))
            sizes.append(len(batch))
            if max(len(indices), len(sizes)) > MAX_COMPARED_DRAWS:
                return []
        drawn = np.array(indices, np.int64)
        epochs.append(_Epoch(np.where(drawn < 0, drawn + len(dataset), drawn), np.array(sizes, np.int64)))
    return epochs


def _layers(sampler: Any, depth: int = 0) -> Iterator[Any]:
    """A sampler, and those that it wraps."""
    yield sampler
    for name, held in getattr(sampler, "__dict__", {}).items():
        if "sampler" in name and hasattr(held, "__iter__") and depth < 8:
            yield from _layers(held, depth + 1)


def _of_share(sharding: Sharding, own: _Epoch, served: _Epoch, drops: bool) -> OrderComparison:
    """Samplers pad and cut their shares in many ways, so the whole is not an exact multiple of one."""
    setting = f"{type(sharding.holder).__name__} has {sharding.name}={sharding.ranks}"
    mine, theirs = len(own.indices), len(served.indices)
    dropped = drops * int(served.sizes.max(initial=1) - 1)
    if theirs + dropped >= sharding.ranks * (mine - 1) or theirs > 1.25 * mine:
        return OrderComparison(None, f"{_counts(served)} for all ranks; {setting}, and gives its rank {mine:,}")
    fault = (
        f"{setting}, so the served epoch is one rank's share: {_counts(served)}. The server divides that among the "
        "ranks again, and the rest is never seen.\nBuild the sampler for a single rank, as with num_replicas=1, rank=0."
    )
    return OrderComparison(fault)


def _fault(epochs: list[_Epoch], served: _Epoch, is_stock: bool) -> str | None:
    """batchwire shuffles in its own way, so only what the real loader does in every epoch is asked of it."""
    own = epochs[0]
    is_fixed = all(np.array_equal(one.indices, own.indices) for one in epochs)
    slack = 0 if is_fixed or is_stock else _SLACK
    advice = "\nServe a sampler whose order follows from its epoch and the seeds alone, and which is not one rank's."
    for part in range(len(own)):
        counts = {len(one[part]) for one in epochs}
        if len(counts) == 1 and abs(len(served[part]) - (count := counts.pop())) > np.ceil(slack * count):
            return f"The real loader's epoch has {_counts(own)}, and the served one has {_counts(served)}.{advice}"
    covered = np.sort(own.indices)
    if all(np.array_equal(np.sort(one.indices), covered) for one in epochs[1:]):
        for which, some, others in (("leaves out", own, served), ("adds", served, own)):
            if len(extra := np.setdiff1d(some.indices, others.indices)):
                shown = f"{len(extra):,} of the samples, such as {extra[:8].tolist()}"
                return f"Against the real loader's, the served epoch {which} {shown}.{advice}"
    is_cut_alike = all(np.array_equal(one.sizes, own.sizes) for one in epochs)
    if is_fixed and is_cut_alike and not all(map(np.array_equal, own, served)):
        return f"The real loader gives the same batches in every epoch, and the server gives others.{advice}"
    return None


def _counts(epoch: _Epoch) -> str:
    draws, batches = map(len, epoch)
    return f"{draws:,} draw{'s' * (draws != 1)} in {batches:,} batch{'es' * (batches != 1)}"
