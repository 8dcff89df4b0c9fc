"""The runner of a user's own sampler or batch sampler, which makes the same seed and epoch give the same order."""

import copy
import logging
import operator
import random
from array import array
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler

from batchwire.errors import LimitError, SettingsError
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher, seed_generators
from batchwire_server.sampling.keys import Indices, derive_key
from batchwire_server.sampling.samplers import check_indices

logger = logging.getLogger("batchwire")

_MAX_DEPTH = 8  # Of the objects within a sampler that are searched for generators and other samplers.
_DATA = (int, float, str, bytes, np.generic, np.ndarray, torch.Tensor)


def run_sampler(
    fetcher: Fetcher, served_as: str | None, seed: int, epoch: int, max_draws: int
) -> tuple[Indices, Indices | None]:
    """The indices, and where the sampler yields lists, their bounds."""
    pipeline = fetcher.pipeline
    original = pipeline.defaults.sampler if served_as is None else pipeline.samplers[served_as]
    owner = f"The sampler of {fetcher.name!r}"
    indices, bounds, singles = array("q"), array("q", [0]), False
    for item in _items(fetcher, original, seed, epoch):
        try:
            if _is_list(item):
                indices.extend(map(operator.index, item))
                bounds.append(len(indices))
            else:
                indices.append(operator.index(item))
                singles = True
        except (TypeError, OverflowError):
            raise SettingsError(f"{owner} yielded {item!r:.100}. Only integer indices can be served.") from None
        if len(indices) > max_draws or len(bounds) > max_draws:
            raise LimitError(f"{owner} yielded more than max_draws={max_draws:,} indices. Does it ever end?")
    drawn, size = np.array(indices, np.int64), len(fetcher.dataset)
    drawn[(drawn < 0) & (drawn >= -size)] += size
    check_indices(drawn, size, owner)
    if len(bounds) == 1:
        return drawn, None
    if singles or 0 in np.diff(bounds):
        raise SettingsError(f"{owner} yielded an empty batch, or both lists and single indices.")
    return drawn, np.array(bounds, np.int64)


def yields_lists(fetcher: Fetcher, sampler: Any) -> bool:
    return _is_list(next(_items(fetcher, sampler, 0, 0), None))


def _is_list(item: Any) -> bool:
    return hasattr(item, "__iter__") and getattr(item, "ndim", 1) > 0 and not isinstance(item, str | bytes)


def _items(fetcher: Fetcher, original: Any, seed: int, epoch: int) -> Iterator[Any]:
    if isinstance(original, Iterator):
        raise SettingsError(
            f"The sampler of {fetcher.name!r} is an iterator, which runs only once. Give a list, or a Sampler."
        )
    try:
        own_seed = seed_generators("sampler", seed, epoch, 0)
        sampler = _fresh_copy(original, fetcher.dataset)
        _prepare(sampler, fetcher.dataset, own_seed, epoch)
        before = _counters(sampler)
        yield from sampler
        if not hasattr(sampler, "set_epoch") and (moved := dict(_counters(sampler).items() - before.items())):
            logger.warning(
                "%s: its sampler counts epochs in %r, but each epoch runs a fresh copy, so the count never moves and "
                "every epoch may get the same order. Give the sampler a set_epoch(epoch) method.",
                fetcher.name,
                min(moved),
            )
    except USER_FAILURES as error:
        raise fetcher.failure("The sampler", error) from None


def _counters(sampler: Any) -> dict[str, int]:
    values = getattr(sampler, "__dict__", {}).items()
    return {name: value for name, value in values if type(value) is int and ("epoch" in name or "seed" in name)}


def _fresh_copy(sampler: Any, dataset: Any) -> Any:
    try:
        return copy.deepcopy(sampler, {id(dataset): dataset})
    except (TypeError, RuntimeError):  # It holds a lock or an open file.
        return copy.copy(sampler)


def _prepare(sampler: Any, dataset: Any, seed: int, epoch: int) -> None:
    """A copy starts from the same state every time, so any generator left unseeded would repeat one order for ever."""
    parts = list(_parts(sampler, {id(dataset)}, 0))
    generators = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    for number, generator in enumerate(part for part in parts if isinstance(part, generators)):
        _reseed(generator, derive_key("generator", seed, number))
    for part in parts:
        if isinstance(part, DistributedSampler):
            # Ranks are dealt their batches later, so this one must yield them all.
            part.num_replicas, part.rank = 1, 0
            part.num_samples = part.total_size = len(part.dataset)  # type: ignore[arg-type]
        if hasattr(part, "set_epoch") and (hasattr(part, "__iter__") or part is sampler):
            part.set_epoch(epoch)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def _parts(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """The objects that a sampler is made of, innermost first, so that an outer `set_epoch` has the last word."""
    if id(value) in seen or depth > _MAX_DEPTH or isinstance(value, (*_DATA, type, ModuleType)):
        return
    if depth and isinstance(value, Dataset):
        return
    seen.add(id(value))
    children: Any
    if type(value) in (list, tuple) or isinstance(value, dict):
        children = value.values() if isinstance(value, dict) else value
        # A long one holds indices or labels, and looking at each would cost as much as the epoch's order.
        if len(children) > 4096 and isinstance(next(iter(children)), (*_DATA, list, tuple, dict)):
            return
    else:
        children = getattr(value, "__dict__", {}).values()
    for child in children:
        yield from _parts(child, seen, depth + 1)
    yield value
