"""An epoch's flat order of draws, for each built-in sampler. All but `Listed` are computed where they are read."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from batchwire_server.sampling.keys import Indices, derive_key, digest, hash_words, uniform
from batchwire_server.sampling.permutation import Permutation, find_in_laps, read_laps
from batchwire_server.sampling.pieces import pieces


class Order(Protocol):
    """An epoch's draws, which can be read at any position."""

    def __len__(self) -> int: ...

    def at(self, positions: Indices) -> Indices:
        """The sample drawn at each position."""
        ...


@runtime_checkable
class Invertible(Protocol):
    """An order that finds a sample without computing the other draws. One that draws with replacement cannot."""

    def find(self, index: int, start: int) -> Iterator[int]:
        """The positions that draw this sample, from `start` on, in rising order."""
        ...


def read_order(order: Order, first: int, stop: int) -> Indices:
    """The draws at a range of positions, however long."""
    drawn = np.empty(stop - first, np.int64)
    for piece in pieces(len(drawn)):
        drawn[piece] = order.at(first + np.arange(piece.start, piece.stop))
    return drawn


class Listed:
    """An order that is held in memory."""

    def __init__(self, indices: Indices) -> None:
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, positions: Indices) -> Indices:
        return self.indices[positions]

    def find(self, index: int, start: int) -> Iterator[int]:
        rest = self.indices[start:]
        for piece in pieces(len(rest)):
            yield from (start + piece.start + np.flatnonzero(rest[piece] == index)).tolist()


@dataclass
class _Computed:
    """An order of `draws` samples out of `size`, computed from `key` where it is read."""

    draws: int
    key: int = 0
    size: int = 0

    def __len__(self) -> int:
        return self.draws


class Sequential(_Computed):
    """The samples in their own order."""

    def at(self, positions: Indices) -> Indices:
        return positions

    def find(self, index: int, start: int) -> Iterator[int]:
        if start <= index < self.draws:
            yield index


class Ranged:
    """The samples of a range, which is never listed. A negative index counts from the end of `size` samples."""

    def __init__(self, indices: range, size: int) -> None:
        self._indices, self._size = indices, size

    def __len__(self) -> int:
        return len(self._indices)

    def at(self, positions: Indices) -> Indices:
        return (self._indices.start + positions * self._indices.step) % self._size

    def find(self, index: int, start: int) -> Iterator[int]:
        found = sorted(self._indices.index(one) for one in (index, index - self._size) if one in self._indices)
        return (position for position in found if position >= start)


class Shuffled(_Computed):
    """Uniform draws without replacement. Those past `size` come from further shuffles, as in torch."""

    def at(self, positions: Indices) -> Indices:
        return read_laps(self.size, self._key_of, positions)

    def find(self, index: int, start: int) -> Iterator[int]:
        laps = find_in_laps(self.size, self._key_of, index, start) if self.size else ()
        return takewhile(lambda position: position < self.draws, laps)

    def _key_of(self, lap: int) -> int:
        return derive_key("lap", self.key, lap)


class Replaced(_Computed):
    """Uniform draws with replacement."""

    def at(self, positions: Indices) -> Indices:
        return _below(self.size, self.key, positions)


class Subset(_Computed):
    """A shuffle of some of the samples."""

    def __init__(self, indices: Indices, key: int) -> None:
        super().__init__(len(indices))
        self._indices, self._shuffle = indices, Permutation(len(indices), key)

    def at(self, positions: Indices) -> Indices:
        return self._indices[self._shuffle.at(positions)]

    def find(self, index: int, start: int) -> Iterator[int]:
        positions = self._shuffle.positions_of(np.fromiter(Listed(self._indices).find(index, 0), np.int64))
        return map(int, np.sort(positions[positions >= start]))


class Totals:
    """The running sums of some weights, which every epoch of their sampler shares."""

    def __init__(self, weights: NDArray[np.float64]) -> None:
        self.sums = weights / weights.max()
        np.cumsum(self.sums, out=self.sums)
        self.nbytes = self.sums.nbytes


class Weighted(_Computed):
    """Weighted draws with replacement."""

    def __init__(self, totals: Totals, draws: int, key: int) -> None:
        super().__init__(draws, key)
        self._totals = totals

    def at(self, positions: Indices) -> Indices:
        sums = self._totals.sums
        targets, drawn = uniform(self.key, positions) * sums[-1], np.empty(len(positions), np.int64)
        rising = np.argsort(targets)  # Searches in order find the sums that they need in the CPU's cache.
        drawn[rising] = np.searchsorted(sums, targets[rising], side="right")
        return drawn


class Classes:
    """The samples of each class, which every balanced epoch shares."""

    def __init__(self, labels: Indices) -> None:
        self.digest = digest(labels.astype(np.int64, copy=False))
        self.members = np.argsort(labels, kind="stable")
        ordered = labels[self.members]
        self.starts = np.flatnonzero(np.concatenate([[len(labels) > 0], ordered[1:] != ordered[:-1]]))
        self.counts = np.diff(self.starts, append=len(labels))
        self.nbytes = self.members.nbytes + self.starts.nbytes + self.counts.nbytes


class Balanced(_Computed):
    """Draws that take a class at random, then one of its samples at random."""

    def __init__(self, classes: Classes, key: int) -> None:
        super().__init__(len(classes.members), key)
        self._classes = classes

    def at(self, positions: Indices) -> Indices:
        classes = self._classes
        chosen = _below(len(classes.counts), derive_key("class", self.key), positions)
        drawn: Indices = classes.members[classes.starts[chosen] + _below(classes.counts[chosen], self.key, positions)]
        return drawn


def weighted_without_replacement(weights: NDArray[np.float64], draws: int, key: int) -> Listed:
    """Each sample waits an exponential time at its own rate, and the first to finish are drawn."""
    samples: list[Indices] = []
    waits: list[NDArray[np.float64]] = []
    held = 0
    for piece in pieces(len(weights)):
        if held > 2 * draws:  # So a short epoch takes little memory, however many the weights.
            samples, waits = ([one] for one in _earliest(samples, waits, draws))  # type: ignore[assignment]
            held = len(samples[0])
        samples.append(some := piece.start + np.flatnonzero(weights[piece]))
        waits.append(_log(-_log(uniform(key, some) * (1 - 2.0**-50) + 2.0**-53)) - _log(weights[some]))
        held += len(some)
    candidates, times = _earliest(samples, waits, draws)
    return Listed(candidates[np.argsort(times, kind="stable")[:draws]])


def _earliest(
    samples: list[Indices], waits: list[NDArray[np.float64]], count: int
) -> tuple[Indices, NDArray[np.float64]]:
    """The `count` that finish first, and any that tie with them, in their own order."""
    joined = np.concatenate(waits)
    is_early = joined <= np.partition(joined, count - 1)[count - 1]
    return np.concatenate(samples)[is_early], joined[is_early]


def _log(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """`np.log` differs in its last bit between processors, which could swap two draws. + * / do not."""
    mantissa, exponent = np.frexp(values)
    ratio = (mantissa - 1) / (mantissa + 1)
    square, series = ratio * ratio, np.zeros_like(ratio)
    for odd in range(35, 0, -2):
        series = series * square + 1 / odd
    logs: NDArray[np.float64] = 2 * ratio * series + exponent * 0.6931471805599453
    return logs


def _below(limit: Any, key: int, positions: Indices) -> Indices:
    return (hash_words(key, positions) % np.asarray(limit, dtype=np.uint64)).astype(np.int64)
