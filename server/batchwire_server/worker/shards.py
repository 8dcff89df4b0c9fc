"""Samplers that yield one rank's share, and the way to get every rank's draws from one.

The server deals batches to the ranks itself, so such a sampler as it is would leave the other shares out for ever.
Its constructor cannot be called again, and may have derived anything from the rank. So a way is taken only once a
trial has shown it to be right.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any, Literal, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from batchwire.errors import DataError, SettingsError
from batchwire_server.sampling.keys import Indices

logger = logging.getLogger("batchwire")

_COUNTS = ("num_replicas", "world_size", "num_processes", "num_shards", "num_ranks", "data_parallel_size", "dp_size")
_RANKS = ("rank", "process_index", "shard_id", "global_rank", "local_rank", "data_parallel_rank", "dp_rank")
# These may count something else, so they are taken for the ranks only where there is a rank too.
_LIKELY_COUNT = re.compile(
    r"(.*_)?((n|num|total)_?(rank|replica|task|gpu|device|proc|processe|shard|worker|node|host|partition)s?"
    r"|world(_?size)?|(parallel|dp|ddp|mpi|comm)_size|(rank|replica|process|shard|device|gpu)_count)"
)
_EPOCHS_TRIED = 32  # Repeated augmentation draws as little as an eighth of the samples in one.


class Drawn(NamedTuple):
    """A sampler's indices, and where it yields lists, their bounds."""

    indices: Indices
    bounds: Indices | None


Way = Literal["as it is", "as one rank", "rank by rank"]
Edit = Callable[[Any], dict[str, int]]  # The attributes to set on each object within a copy of the sampler.
Draw = Callable[[Edit, int], Drawn]  # Runs an edited copy for one epoch.


def unchanged(part: Any) -> dict[str, int]:
    return {}


def as_one_rank(part: Any) -> dict[str, int]:
    if not isinstance(part, DistributedSampler) or getattr(part, "num_replicas", None) == 1:
        return {}
    size = len(part.dataset)  # type: ignore[arg-type]
    return {"num_replicas": 1, "rank": 0, "num_samples": size, "total_size": size}


def as_rank(rank: int, part: Any) -> dict[str, int]:
    # A part with a count of 1 is whole, and has no other rank.
    return {} if 1 in _integers(part, _COUNTS).values() else dict.fromkeys(_integers(part, _RANKS), rank)


@dataclass(frozen=True)
class Sharding:
    """What a sampler's attributes say of its ranks."""

    holder: Any  # The object that has the count.
    name: str
    ranks: int
    is_consistent: bool  # No other object within the sampler has another count.
    slack: int  # Padding, or a dropped tail, is less than this many draws.
    is_guess: bool  # The count has a less telling name, or is an entry of a dict.

    @classmethod
    def of(cls, parts: Sequence[Any]) -> "Sharding | None":
        counts = [(part, *item) for part in parts for item in _integers(part, _COUNTS).items()]
        found = [one for one in counts if one[2] > 1 and not isinstance(one[0], dict)]
        if is_guess := not found:
            if not counts and any(_integers(part, _RANKS) for part in parts):
                counts = [(part, *item) for part in parts for item in _likely_counts(part).items()]
            found = [one for one in counts if one[2] > 1]
        if not found:
            return None
        holder, name, ranks = max(found, key=lambda one: (_is_sampler(one[0]), one[2]))
        fields = [item for part in parts for item in getattr(part, "__dict__", {}).items()]
        sizes = [value for key, value in fields if type(value) is int and key.endswith(("batch_size", "group_size"))]
        slack = ranks * len(found) * max([1, *sizes])
        return cls(holder, name, ranks, all(one[2] == ranks for one in found), slack, is_guess)

    def choose(self, sampler: Any, parts: Sequence[Any], draw: Draw, size: int, owner: str) -> Way:
        """For a dataset of this size. Refuses a sampler for which no way is sure to be right."""
        is_stock = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
        if is_stock and abs(sampler.total_size - len(sampler.dataset)) < self.ranks:
            return "as one rank"
        if self.is_guess and len(draw(unchanged, 0).indices) >= size:
            return "as it is"
        shares = whole = None
        with suppress(DataError, SettingsError):
            shares = self.shares(draw, 0) if self.is_consistent else None
        if any(isinstance(part, DistributedSampler) and part.num_replicas != 1 for part in parts):
            with suppress(DataError, SettingsError):
                whole = draw(as_one_rank, 0).indices

        def is_whole(count: int) -> bool:
            is_as_long = whole is not None and self._is_near(len(whole), count)
            return is_as_long and self._reaches_far(lambda epoch: draw(as_one_rank, epoch).indices, size)

        if shares is None:  # Its constructor may have counted this rank's own samples.
            if is_whole(self.ranks * len(draw(unchanged, 0).indices)):
                return "as one rank"
            if self.is_guess and not self._follows_rank(draw) and not self._is_a_share(draw, size, owner):
                return "as it is"
            raise self._refusal(owner, "it cannot be run as each of the other ranks")
        together = _joined(shares)
        if whole is not None and self._has_the_draws(whole, together):
            return "as one rank"
        if self._ignores_rank(draw, shares):
            if is_whole(len(together)):
                return "as one rank"
            is_sure = _is_sampler(self.holder) and not self.is_guess
            if len(shares[0].indices) >= size or not (is_sure or self._is_a_share(draw, size, owner)):
                return "as it is"
            raise self._refusal(owner, "its draws stay the same when its rank is changed")
        # The constructor may have set one rank's samples aside, and the rank only seed the draws from them.
        are_disjoint = len(together) - len(np.unique(together)) < min(self.slack, len(together) / 4)
        if not are_disjoint and not self._reaches_far(lambda epoch: _joined(self.shares(draw, epoch)), size):
            raise self._refusal(owner, "its ranks keep drawing the same few samples")
        return "as one rank" if whole is not None and self._is_near(len(whole), len(together)) else "rank by rank"

    def shares(self, draw: Draw, epoch: int) -> list[Drawn]:
        return [draw(partial(as_rank, rank), epoch) for rank in range(self.ranks)]

    def deal(self, shares: Sequence[Drawn], batch_size: int, size: int) -> Drawn:
        """A batch of each rank in turn, so that trainers with these settings each get their local rank's batches."""
        if any(share.bounds is not None for share in shares):
            cut = [[] if at is None else [drawn[a:b] for a, b in pairwise(at)] for drawn, at in shares]
            batches = [batch for step in zip_longest(*cut) for batch in step if batch is not None]
            return Drawn(np.concatenate(batches), np.cumsum([0, *map(len, batches)]))
        indices = _joined(shares)
        places = np.concatenate([np.arange(len(share.indices)) for share in shares])
        by_place = np.argsort(places, kind="stable")
        firsts = by_place[np.unique(indices[by_place], return_index=True)[1]]
        if len(firsts) == size and len(indices) - size < self.slack:
            # Every sample and a few more: padding, which is left out as a DistributedSampler's is.
            indices, places = indices[np.sort(firsts)], places[np.sort(firsts)]
        return Drawn(indices[np.argsort(places // batch_size, kind="stable")], None)

    def _follows_rank(self, draw: Draw) -> bool:
        try:
            first, second = (np.sort(draw(partial(as_rank, rank), 0).indices) for rank in (0, 1))
        except (DataError, SettingsError):
            return True
        return not np.array_equal(first, second)

    def _is_a_share(self, draw: Draw, size: int, owner: str) -> bool:
        """By its length alone, for a sampler that may only keep the script's settings. A shorter one is warned of."""
        count = len(draw(unchanged, 0).indices)
        if self._is_near(count * self.ranks, size) or abs(count * self.ranks - size) < size / 20:
            return True
        if count * self.ranks < size:
            logger.warning(
                "%s yields %d of the %d samples, and holds %s=%d. If that is one rank's share, the others are never "
                "served: build it for a single rank.",
                *(owner, count, size, self.name, self.ranks),
            )
        return False

    def _is_near(self, one: int, other: int) -> bool:
        gap = abs(one - other)
        return gap < self.ranks or gap < min(self.slack, max(one, other) / 3)

    def _reaches_far(self, indices_of: Callable[[int], Indices], size: int) -> bool:
        """Whether the first epochs hold more samples than any one rank's share could."""
        seen = np.empty(0, np.int64)
        for epoch in range(_EPOCHS_TRIED):
            if len(seen := np.union1d(seen, indices_of(epoch))) >= 1.5 * size / self.ranks:
                return True
        return False

    def _has_the_draws(self, whole: Indices, together: Indices) -> bool:
        """Whether the two differ only by padding, or by a dropped tail."""
        if not len(whole) or not len(together):
            return len(together) == 0
        distinct = np.unique(whole)
        may_be_padded = len(distinct) == len(whole) <= len(together) < 1.5 * len(whole) + self.ranks - 1
        if may_be_padded and np.array_equal(distinct, np.unique(together)):
            return True
        codes = np.unique(np.concatenate([whole, together]), return_inverse=True)[1]
        surplus = np.bincount(codes, np.repeat([1, -1], [len(whole), len(together)]))
        return self._is_near(len(whole), len(whole) + int(np.abs(surplus).sum()))

    def _ignores_rank(self, draw: Draw, shares: Sequence[Drawn]) -> bool:
        """Repeated augmentation may give all ranks the same samples, so a rank past the last is tried too."""
        first = np.sort(shares[0].indices)
        if not all(np.array_equal(first, np.sort(share.indices)) for share in shares):
            return False
        try:
            return np.array_equal(first, np.sort(draw(partial(as_rank, self.ranks), 0).indices))
        except (DataError, SettingsError):
            return False

    def _refusal(self, owner: str, reason: str) -> SettingsError:
        kind, count = type(self.holder).__name__, _plain(self.name)
        rank = _plain(next(iter(_integers(self.holder, _RANKS)), "rank"))
        return SettingsError(
            f"{owner} yields one rank's share, since its {kind} has {self.name}={self.ranks}, and the other shares "
            f"cannot be had: {reason}. Build it with {count}=1 and {rank}=0, as a sampler with num_replicas=1 is "
            "served whole. The server deals its batches to the trainers' ranks."
        )


def _joined(shares: Sequence[Drawn]) -> Indices:
    return np.concatenate([share.indices for share in shares])


def _plain(name: str) -> str:
    return name.rpartition("__")[2].lstrip("_")


def _is_sampler(part: Any) -> bool:
    return hasattr(part, "__iter__") and not isinstance(part, Mapping)


def _entries(part: Any) -> dict[str, Any]:
    held = part if isinstance(part, dict) else getattr(part, "__dict__", {})
    return {key: value for key, value in held.items() if isinstance(key, str)}


def _likely_counts(part: Any) -> dict[str, int]:
    return _integers(part, [name for name in map(_plain, _entries(part)) if _LIKELY_COUNT.fullmatch(name)])


def _integers(part: Any, names: Sequence[str]) -> dict[str, int]:
    """The integer attributes, or a dict's entries, of these names or of their private forms."""
    values = {key: value for key, value in _entries(part).items() if _plain(key) in names}
    # A sampler may have slots, properties or class defaults. Some dicts make an entry for any attribute that is read.
    for name in names if hasattr(part, "__iter__") and not isinstance(part, dict) else ():
        with suppress(Exception):
            values[name] = getattr(part, name)
    return {key: int(value) for key, value in values.items() if isinstance(value, int | np.integer)}
