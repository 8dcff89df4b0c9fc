"""The `ragged` encoding: right-padded int64 rows as the length of each, and then their values without the padding.

Its size does not follow from its shape, so it comes only in a bundle, which states it.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

PREFIX = "ragged-"
TYPES = ("uint8", "int8", "uint16", "int16", "int32")
COUNT = np.dtype("<u4")

_ENCODING = re.compile(rf"{PREFIX}({'|'.join(TYPES)})-pad(-?[0-9]{{1,18}})")


class Ragged(NamedTuple):
    """What the encoding's name says."""

    dtype: np.dtype[Any]  # Of the values that are sent.
    pad: int

    @classmethod
    @lru_cache(maxsize=256)
    def of(cls, encoding: str) -> Self | None:
        match = _ENCODING.fullmatch(encoding)
        return cls(np.dtype(match[1]), int(match[2])) if match else None

    @property
    def encoding(self) -> str:
        return f"{PREFIX}{self.dtype.name}-pad{self.pad}"

    def split(self, rows: int, payload: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """The lengths and the values."""
        return np.frombuffer(payload, COUNT, rows), np.frombuffer(payload, self.dtype, -1, rows * COUNT.itemsize)
