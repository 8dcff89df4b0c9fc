"""A keyed shuffle of range(size) that can be read at any position, with no index array for large sizes."""

from collections.abc import Callable

import numpy as np

from batchwire_server.sampling.keys import Indices, Words, derive_key, hash_words

# A Feistel network over a few bits reaches only some permutations, so small sizes sort random words instead.
_TABLE_SIZE = 4096
_ROUNDS = 6
_WORDS_AT_ONCE = 2**18  # Sorted together, where many small laps are read.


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
        values = self._encrypt(positions.astype(np.uint64))
        # Cycle walking: the network permutes the next power of two, and a value past the end goes round again.
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = again = self._encrypt(values[outside])
            outside = outside[again >= self._size]
        return values.astype(np.int64)

    def _encrypt(self, values: Words) -> Words:
        bits = (self._size - 1).bit_length()
        left_bits, right_bits = bits // 2, bits - bits // 2
        left, right = values >> np.uint64(right_bits), values & np.uint64((1 << right_bits) - 1)
        for key in self._round_keys:
            left, right = right, left ^ (hash_words(key, right) >> np.uint64(64 - left_bits))
            left_bits, right_bits = right_bits, left_bits
        joined: Words = (left << np.uint64(right_bits)) | right
        return joined


def read_laps(size: int, key_of_lap: Callable[[int], int], positions: Indices) -> Indices:
    """The values at `positions` of an endless row of permutations. Many small laps cost no NumPy call each."""
    if not len(positions):
        return positions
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
