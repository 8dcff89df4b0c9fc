"""The hashing that every order rests on.

A checkpoint must mean the same order in every later release, so nothing here draws from a NumPy or torch generator,
and no constant may change. `tests/fixtures/golden_orders.json` freezes the results.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]

_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def derive_key(purpose: str, *numbers: int) -> int:
    """A 64-bit key. The numbers are hashed together, so (1, 0) and (0, 1) are unrelated."""
    text = ":".join([purpose, *map(str, numbers)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def hash_words(key: int | Words, values: Indices | Words) -> Words:
    """A random-looking word for each value: SplitMix64 seeded with `key`, read at those positions."""
    words: Words = values.astype(np.uint64) * _GAMMA + np.asarray(key, np.uint64)
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def uniform(key: int, positions: Indices) -> NDArray[np.float64]:
    """A float in [0, 1) for each position."""
    return (hash_words(key, positions) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def digest(*parts: bytes | NDArray[Any]) -> str:
    """A short, stable name for some bytes. An array's are read in place, since a copy would hold the GIL."""
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        data = np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else memoryview(part)
        hasher.update(data.nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()
