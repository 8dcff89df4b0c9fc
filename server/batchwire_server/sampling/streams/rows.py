"""Samples as bytes, which is how the HTTP process holds those of a streamed dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from batchwire_server.sampling.keys import Indices


@dataclass(frozen=True, eq=False)
class Rows:
    """Byte strings in one buffer. Row `i` is `data[bounds[i]:bounds[i + 1]]`."""

    data: bytes
    bounds: Indices

    @classmethod
    def of(cls, rows: Sequence[bytes]) -> Self:
        return cls(b"".join(rows), bounds_of(map(len, rows)))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def take(self, numbers: Indices) -> list[bytes]:
        spans = zip(self.bounds[numbers].tolist(), self.bounds[numbers + 1].tolist(), strict=True)
        return [self.data[start:stop] for start, stop in spans]


def bounds_of(sizes: Iterable[int]) -> Indices:
    return np.cumsum([0, *sizes], dtype=np.int64)
