"""The runner of a user's own sampler or batch sampler, which makes the same seed and epoch give the same order."""

import copy
import logging
import operator
import random
from array import array
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import Dataset

from batchwire.errors import DataError, LimitError, SettingsError
from batchwire_server.ipc.jobs import SamplerProgress
from batchwire_server.pipeline.epochs import muted
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.generators import reseed, seed_generators
from batchwire_server.pipeline.transformed import untransformed
from batchwire_server.sampling.keys import Indices, derive_key
from batchwire_server.sampling.samplers import check_indices
from batchwire_server.worker.shards import Drawn, Edit, Sharding, Way, as_one_rank, as_rank, unchanged

logger = logging.getLogger("batchwire")

_MAX_DEPTH = 8  # Of the objects within a sampler that are searched for generators and other samplers.
_DATA = (int, float, str, bytes, np.generic, np.ndarray, torch.Tensor)
_TRIED_DRAWS = 2**22  # Of one rank at start-up, which a sampler that never ends must not hold up.
_FIRST_DRAWS = 256
_EDITS: dict[Way, Edit] = {"as it is": unchanged, "as one rank": as_one_rank, "rank by rank": partial(as_rank, 0)}
_WAYS = WeakKeyDictionary[Fetcher, dict[int, tuple[Sharding, Way]]]()  # By the id of each sampler that shards.


def run_sampler(
    fetcher: Fetcher,
    served_as: str | None,
    seed: int,
    epoch: int,
    max_draws: int,
    progress: SamplerProgress | None = None,
) -> tuple[Indices, Indices | None]:
    """The draws of all ranks together. A plain tuple, since a class from here would bring torch to the HTTP process."""
    pipeline = fetcher.pipeline
    original = pipeline.defaults.sampler if served_as is None else pipeline.samplers[served_as]
    draw = partial(_draw, fetcher, original, seed, max_draws, progress=progress)
    sharding, way = _way(fetcher, original, max_draws)
    if sharding is None or way != "rank by rank":
        drawn = draw(_EDITS[way], epoch)
    else:
        drawn = sharding.deal(sharding.shares(draw, epoch), pipeline.defaults.batch_size or 1, len(fetcher.dataset))
    if len(drawn.indices) > max_draws:
        raise LimitError(
            f"The ranks of the sampler of {fetcher.name!r} yield more than max_draws={max_draws:,} indices."
        )
    return drawn.indices, drawn.bounds


def check_sampler(fetcher: Fetcher, sampler: Any) -> Way:
    """Refuses, at start-up, one that would leave other ranks' shares out."""
    try:
        return _way(fetcher, sampler, _TRIED_DRAWS)[1]
    except LimitError:  # Its first epoch tries again, under the server's own limit.
        return "as it is"


def yields_lists(fetcher: Fetcher, sampler: Any) -> bool:
    with closing(_items(fetcher, sampler, 0, 0, _EDITS[check_sampler(fetcher, sampler)])) as items:
        return _is_list(next(items, None))


def begin_sampler(fetcher: Fetcher, sampler: Any, epoch: int) -> None:
    """Runs it as far as its first few draws, for what that does to anything else."""
    with suppress(DataError, SettingsError), closing(_items(fetcher, sampler, 0, epoch, unchanged)) as items:
        deque(islice(items, _FIRST_DRAWS), maxlen=0)


def _way(fetcher: Fetcher, sampler: Any, max_draws: int) -> tuple[Sharding | None, Way]:
    """Chosen under one seed, so that every worker and every epoch has the same."""
    known = _WAYS.setdefault(fetcher, {})
    if id(sampler) not in known:
        parts = list(_parts(sampler, {id(untransformed(fetcher.dataset))}, 0))
        if (sharding := Sharding.of(parts)) is None:
            return None, "as it is"
        draw, owner = partial(_draw, fetcher, sampler, 0, max_draws), f"The sampler of {fetcher.name!r}"
        known[id(sampler)] = sharding, sharding.choose(sampler, parts, draw, len(fetcher.dataset), owner)
    return known[id(sampler)]


def _draw(
    fetcher: Fetcher,
    original: Any,
    seed: int,
    max_draws: int,
    edit: Edit,
    epoch: int,
    progress: SamplerProgress | None = None,
) -> Drawn:
    with closing(_items(fetcher, original, seed, epoch, edit)) as items:
        return _collect(items, len(fetcher.dataset), max_draws, f"The sampler of {fetcher.name!r}", progress)


def _collect(items: Iterator[Any], size: int, max_draws: int, owner: str, progress: SamplerProgress | None) -> Drawn:
    indices, bounds, singles = array("q"), array("q", [0]), False
    for item in items:
        try:
            if _is_list(item):
                indices.extend(map(operator.index, item))
                bounds.append(len(indices))
            else:
                indices.append(operator.index(item))
                singles = True
        except (TypeError, OverflowError):
            raise SettingsError(f"{owner} yielded {item!r:.100}. Only integer indices can be served.") from None
        if progress is not None:
            progress.draws = len(indices)
        if len(indices) > max_draws or len(bounds) > max_draws:
            raise LimitError(f"{owner} yielded more than max_draws={max_draws:,} indices. Does it ever end?")
    drawn = np.array(indices, np.int64)
    drawn[(drawn < 0) & (drawn >= -size)] += size
    check_indices(drawn, size, owner)
    if len(bounds) == 1:
        return Drawn(drawn, None)
    if singles or 0 in np.diff(bounds):
        raise SettingsError(f"{owner} yielded an empty batch, or both lists and single indices.")
    return Drawn(drawn, np.array(bounds, np.int64))


def _is_list(item: Any) -> bool:
    return hasattr(item, "__iter__") and getattr(item, "ndim", 1) > 0 and not isinstance(item, str | bytes)


def _items(fetcher: Fetcher, original: Any, seed: int, epoch: int, edit: Edit) -> Generator[Any]:
    if isinstance(original, Iterator):
        raise SettingsError(
            f"The sampler of {fetcher.name!r} is an iterator, which runs only once. Give a list, or a Sampler."
        )
    targets = fetcher.epochs.targets.values()
    try:
        own_seed = seed_generators("sampler", seed, epoch, 0)
        sampler = fresh_copy(original, untransformed(fetcher.dataset))
        parts = list(_parts(sampler, {id(untransformed(fetcher.dataset))}, 0))
        with _edited(parts, edit), muted(targets):
            _prepare(sampler, parts, own_seed, epoch)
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


def fresh_copy(sampler: Any, dataset: Any) -> Any:
    try:
        return copy.deepcopy(sampler, {id(dataset): dataset})
    except (TypeError, RuntimeError):  # It holds a lock or an open file.
        return copy.copy(sampler)


@contextmanager
def _edited(parts: list[Any], edit: Edit) -> Iterator[None]:
    """Undone afterwards, since a sampler that cannot be copied shares its parts with the original."""
    with ExitStack() as undo:
        for part in parts:
            for name, value in edit(part).items():
                if isinstance(part, dict):
                    with suppress(TypeError):  # A frozen one.
                        before, part[name] = part[name], value
                        undo.callback(operator.setitem, part, name, before)
                    continue
                before = getattr(part, name, None)
                with suppress(AttributeError):  # A read-only property, perhaps of a private field that is set too.
                    setattr(part, name, value)
                    undo.callback(setattr, part, name, before)
        yield


def _prepare(sampler: Any, parts: list[Any], seed: int, epoch: int) -> None:
    """A copy starts from the same state every time, so any generator left unseeded would repeat one order for ever."""
    generators = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    for number, generator in enumerate(part for part in parts if isinstance(part, generators)):
        reseed(generator, derive_key("generator", seed, number))
    for part in parts:
        if hasattr(part, "set_epoch") and (hasattr(part, "__iter__") or part is sampler):
            part.set_epoch(epoch)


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
