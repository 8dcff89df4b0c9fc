"""Running a user's own sampler or batch sampler, so that the same seed and epoch give the same order."""

import copy
import operator
import random
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from batchwire.errors import LimitError, SettingsError
from batchwire_server.pipeline.defaults import loader_sampling
from batchwire_server.sampling.keys import Indices
from batchwire_server.sampling.samplers import check_indices
from batchwire_server.workers.loading import USER_FAILURES, Loading, seed_generators


def run_sampler(
    loading: Loading, served_as: str | None, seed: int, epoch: int, max_draws: int
) -> tuple[Indices, Indices | None]:
    """The indices, and where the sampler yields lists, their bounds."""
    pipeline = loading.pipeline
    original = loader_sampling(pipeline)[0] if served_as is None else pipeline.samplers[served_as]
    owner = f"The sampler of {loading.name!r}"
    indices, bounds = array("q"), array("q", [0])
    for item in _items(loading, original, seed, epoch):
        try:
            if _is_list(item):
                indices.extend(map(operator.index, item))
                bounds.append(len(indices))
            else:
                indices.append(operator.index(item))
        except (TypeError, OverflowError):
            raise SettingsError(f"{owner} yielded {item!r:.100}. Only integer indices can be served.") from None
        if len(indices) > max_draws or len(bounds) > max_draws:
            raise LimitError(f"{owner} yielded more than max_draws={max_draws:,} indices. Does it ever end?")
    drawn, size = np.array(indices, np.int64), len(loading.dataset)
    drawn[(drawn < 0) & (drawn >= -size)] += size
    check_indices(drawn, size, owner)
    if len(bounds) == 1:
        return drawn, None
    if bounds[-1] != len(drawn) or 0 in np.diff(bounds):
        raise SettingsError(f"{owner} yielded an empty batch, or both lists and single indices.")
    return drawn, np.array(bounds, np.int64)


def yields_lists(loading: Loading, sampler: Any) -> bool:
    return _is_list(next(_items(loading, sampler, 0, 0), None))


def _is_list(item: Any) -> bool:
    return hasattr(item, "__iter__") and getattr(item, "ndim", 1) > 0 and not isinstance(item, str | bytes)


def _items(loading: Loading, original: Any, seed: int, epoch: int) -> Iterator[Any]:
    if isinstance(original, Iterator):
        raise SettingsError(
            f"The sampler of {loading.name!r} is an iterator, which runs only once. Give a list, or a Sampler."
        )
    try:
        own_seed = seed_generators("sampler", seed, epoch, 0)
        sampler = _fresh_copy(original, loading.dataset)
        part, depth = sampler, 0
        while part is not None and depth < 8:
            _prepare(part, own_seed + depth, epoch)
            part, depth = getattr(part, "sampler", None), depth + 1
        yield from sampler
    except USER_FAILURES as error:
        raise loading.failure("The sampler", error) from None


def _fresh_copy(sampler: Any, dataset: Any) -> Any:
    try:
        return copy.deepcopy(sampler, {id(dataset): dataset})
    except (TypeError, RuntimeError):  # It holds a lock or an open file.
        return copy.copy(sampler)


def _prepare(sampler: Any, seed: int, epoch: int) -> None:
    if isinstance(sampler, DistributedSampler):
        # Ranks are dealt their batches later, so this one must yield them all.
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    for value in getattr(sampler, "__dict__", {}).values():
        if isinstance(value, torch.Generator):
            value.manual_seed(seed)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seed).state
        elif isinstance(value, random.Random | np.random.RandomState):
            value.seed(seed % 2**32)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
