"""A keyed shuffle of range(size) that can be read at any position, with no index array for large sizes."""

import numpy as np

from batchwire_server.sampling.keys import Indices, Words, derive_key, hash_words

# A Feistel network over a few bits reaches only some permutations, so small sizes sort random words instead.
_TABLE_SIZE = 4096
_ROUNDS = 6


class Permutation:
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
