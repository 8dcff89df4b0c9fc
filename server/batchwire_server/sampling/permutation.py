"""A keyed shuffle of range(size) that can be read at any position, with no index array for large sizes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count

import numpy as np

from batchwire_server.sampling.keys import Indices, Words, derive_key, hash_words
from batchwire_server.sampling.pieces import check_wanted

# A Feistel network over a few bits reaches only some permutations, so small sizes sort random words instead.
_TABLE_SIZE = 4096
_ROUNDS = 6  # An even number, so that the halves end where they began.
_WORDS_AT_ONCE = 2**18  # Sorted together, where many small laps are read.

_Round = Callable[[Indices], Words]


class Permutation:
    """A permutation of range(size), fixed by its key."""

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._table: Indices | None = None
        if size <= _TABLE_SIZE:
            self._table = np.argsort(hash_words(key, np.arange(size)), kind="stable")
        else:
            self._round_keys = [derive_key("round", key, number) for number in range(_ROUNDS)]

    def at(self, positions: Indices) -> Indices:
        """The values at `positions`, each of which must be in range(size)."""
        if self._table is not None:
            return self._table[positions]
        return self._walk(_encrypt, positions)

    def positions_of(self, values: Indices) -> Indices:
        """The inverse of `at`."""
        if self._table is not None:
            return np.argsort(self._table)[values]
        return self._walk(_decrypt, values)

    def _walk(self, network: Callable[[Words, Sequence[_Round], int], Words], given: Indices) -> Indices:
        bits = (self._size - 1).bit_length()
        widths = bits // 2, bits - bits // 2  # Of the left half and the right, which change places in each round.
        rounds: list[_Round] = [partial(_mix, key, widths[at % 2]) for at, key in enumerate(self._round_keys)]
        if len(given) >= 1 << widths[1]:  # Then it costs less to work each round out for all its inputs.
            rounds = [mix(np.arange(1 << widths[1])).take for mix in rounds]
        values = network(given.astype(np.uint64), rounds, widths[1])
        # Cycle walking: the network permutes the next power of two, and a value past the end goes round again.
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = again = network(values[outside], rounds, widths[1])
            outside = outside[again >= self._size]
        return values.astype(np.int64)


def _mix(key: int, bits: int, half: Indices) -> Words:
    return hash_words(key, half) >> np.uint64(64 - bits)


def _encrypt(values: Words, rounds: Sequence[_Round], right_bits: int) -> Words:
    left, right = values >> np.uint64(right_bits), values & np.uint64((1 << right_bits) - 1)
    for mix in rounds:
        left, right = right, left ^ mix(right.view(np.int64))
    joined: Words = (left << np.uint64(right_bits)) | right
    return joined


def _decrypt(values: Words, rounds: Sequence[_Round], right_bits: int) -> Words:
    left, right = values >> np.uint64(right_bits), values & np.uint64((1 << right_bits) - 1)
    for mix in reversed(rounds):
        left, right = right ^ mix(left.view(np.int64)), left
    joined: Words = (left << np.uint64(right_bits)) | right
    return joined


def find_in_laps(size: int, key_of_lap: Callable[[int], int] | None, value: int, start: int) -> Iterator[int]:
    """The inverse of `read_laps`: each position of a value from `start` on, without end. No key means no shuffle."""
    for lap in count(start // size) if value < size else ():
        check_wanted()
        offset = value if key_of_lap is None else Permutation(size, key_of_lap(lap)).positions_of(np.array([value]))[0]
        if (position := lap * size + int(offset)) >= start:
            yield position


def read_laps(size: int, key_of_lap: Callable[[int], int], positions: Indices) -> Indices:
    """The values at `positions` of an endless row of permutations. Many small laps cost no NumPy call each."""
    if size == 1 or not len(positions):
        return np.zeros_like(positions)
    laps, offsets = np.divmod(positions, size)
    if (first := int(laps.min())) == laps.max():
        return Permutation(size, key_of_lap(first)).at(offsets)
    distinct, rows = np.unique(laps, return_inverse=True)
    keys = [key_of_lap(lap) for lap in distinct.tolist()]
    by_lap = np.argsort(rows, kind="stable")
    together = _WORDS_AT_ONCE // size if size <= _TABLE_SIZE else 1
    drawn = np.empty_like(positions)
    firsts = range(0, len(keys), together)
    for first, chosen in zip(firsts, np.split(by_lap, np.searchsorted(rows[by_lap], firsts)[1:]), strict=True):
        if size <= _TABLE_SIZE:
            words = hash_words(np.array(keys[first : first + together], np.uint64)[:, None], np.arange(size))
            drawn[chosen] = np.argsort(words, kind="stable")[rows[chosen] - first, offsets[chosen]]
        else:
            drawn[chosen] = Permutation(size, keys[first]).at(offsets[chosen])
    return drawn
