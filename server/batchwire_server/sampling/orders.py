"""An epoch's flat order of draws, for each built-in sampler. All but `Listed` are computed where they are read."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from batchwire_server.sampling.keys import Indices, derive_key, hash_words, uniform
from batchwire_server.sampling.permutation import Permutation, read_laps


class Order(Protocol):
    def __len__(self) -> int: ...

    def at(self, positions: Indices) -> Indices:
        """The sample drawn at each position."""
        ...


class Listed:
    def __init__(self, indices: Indices) -> None:
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, positions: Indices) -> Indices:
        return self.indices[positions]


class _Computed:
    def __init__(self, draws: int) -> None:
        self._draws = draws

    def __len__(self) -> int:
        return self._draws


class Sequential(_Computed):
    def at(self, positions: Indices) -> Indices:
        return positions


class Shuffled(_Computed):
    """Without replacement. Draws past `size` come from further shuffles, as in torch."""

    def __init__(self, size: int, draws: int, key: int) -> None:
        super().__init__(draws)
        self._size, self._key = size, key

    def at(self, positions: Indices) -> Indices:
        return read_laps(self._size, lambda lap: derive_key("lap", self._key, lap), positions)


class Replaced(_Computed):
    def __init__(self, size: int, draws: int, key: int) -> None:
        super().__init__(draws)
        self._size, self._key = size, key

    def at(self, positions: Indices) -> Indices:
        return _below(self._size, self._key, positions)


class Subset(_Computed):
    def __init__(self, indices: Indices, key: int) -> None:
        super().__init__(len(indices))
        self._indices, self._shuffle = indices, Permutation(len(indices), key)

    def at(self, positions: Indices) -> Indices:
        return self._indices[self._shuffle.at(positions)]


class Weighted(_Computed):
    """With replacement."""

    def __init__(self, weights: NDArray[np.float64], draws: int, key: int) -> None:
        super().__init__(draws)
        self._totals, self._key = np.cumsum(weights / weights.max()), key

    def at(self, positions: Indices) -> Indices:
        drawn: Indices = np.searchsorted(self._totals, uniform(self._key, positions) * self._totals[-1], side="right")
        return drawn


class Balanced(_Computed):
    """A class at random, then one of its samples at random."""

    def __init__(self, labels: Indices, key: int) -> None:
        super().__init__(len(labels))
        self._members = np.argsort(labels, kind="stable")
        _, self._starts, self._counts = np.unique(labels[self._members], return_index=True, return_counts=True)
        self._key = key

    def at(self, positions: Indices) -> Indices:
        classes = _below(len(self._counts), derive_key("class", self._key), positions)
        drawn: Indices = self._members[self._starts[classes] + _below(self._counts[classes], self._key, positions)]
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
