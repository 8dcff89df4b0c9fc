"""An epoch's flat order of draws, for each built-in sampler. All but `Listed` are computed where they are read."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from batchwire_server.sampling.keys import Indices, derive_key, hash_words, uniform
from batchwire_server.sampling.permutation import Permutation, read_laps


class Order(Protocol):
    """An epoch's draws, which can be read at any position."""

    def __len__(self) -> int: ...

    def at(self, positions: Indices) -> Indices:
        """The sample drawn at each position."""
        ...


class Listed:
    """An order that is held in memory."""

    def __init__(self, indices: Indices) -> None:
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, positions: Indices) -> Indices:
        return self.indices[positions]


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


class Ranged:
    """The samples of a range, which is never listed. A negative index counts from the end of `size` samples."""

    def __init__(self, indices: range, size: int) -> None:
        self._indices, self._size = indices, size

    def __len__(self) -> int:
        return len(self._indices)

    def at(self, positions: Indices) -> Indices:
        return (self._indices.start + positions * self._indices.step) % self._size


class Shuffled(_Computed):
    """Uniform draws without replacement. Those past `size` come from further shuffles, as in torch."""

    def at(self, positions: Indices) -> Indices:
        return read_laps(self.size, lambda lap: derive_key("lap", self.key, lap), positions)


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


class Weighted(_Computed):
    """Weighted draws with replacement."""

    def __init__(self, weights: NDArray[np.float64], draws: int, key: int) -> None:
        super().__init__(draws, key)
        self._totals = np.cumsum(weights / weights.max())

    def at(self, positions: Indices) -> Indices:
        drawn: Indices = np.searchsorted(self._totals, uniform(self.key, positions) * self._totals[-1], side="right")
        return drawn


class Balanced(_Computed):
    """Draws that take a class at random, then one of its samples at random."""

    def __init__(self, labels: Indices, key: int) -> None:
        super().__init__(len(labels), key)
        self._members = np.argsort(labels, kind="stable")
        _, self._starts, self._counts = np.unique(labels[self._members], return_index=True, return_counts=True)

    def at(self, positions: Indices) -> Indices:
        classes = _below(len(self._counts), derive_key("class", self.key), positions)
        drawn: Indices = self._members[self._starts[classes] + _below(self._counts[classes], self.key, positions)]
        return drawn


def weighted_without_replacement(weights: NDArray[np.float64], draws: int, key: int) -> Listed:
    """Each sample waits an exponential time at its own rate, and the first to finish are drawn."""
    candidates = np.flatnonzero(weights)
    waits = _log(-_log(uniform(key, candidates) * (1 - 2.0**-50) + 2.0**-53)) - _log(weights[candidates])
    return Listed(candidates[np.argsort(waits, kind="stable")[:draws]])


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
