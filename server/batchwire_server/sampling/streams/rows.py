"""Samples as bytes, which is how the HTTP process holds those of a streamed dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from batchwire_server.sampling.keys import Indices

Row = tuple[str, bytes]  # The part of a mix that it is from, and its bytes.


class RowSource(Protocol):
    """Byte strings that are read by number."""

    def __len__(self) -> int: ...

    def take(self, numbers: Indices) -> list[bytes]: ...


@dataclass(frozen=True, eq=False)
class Rows:
    """Byte strings in one buffer. Row `i` is `data[bounds[i]:bounds[i + 1]]`."""

    data: bytes | memoryview
    bounds: Indices

    @classmethod
    def of(cls, rows: Sequence[bytes]) -> Self:
        return cls(b"".join(rows), bounds_of(map(len, rows)))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def take(self, numbers: Indices) -> list[bytes]:
        spans = zip(self.bounds[numbers].tolist(), self.bounds[numbers + 1].tolist(), strict=True)
        return [bytes(self.data[start:stop]) for start, stop in spans]


class Joined:
    """Several `Rows` end to end, with no copy."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts, self._firsts = parts, bounds_of(map(len, parts))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def take(self, numbers: Indices) -> list[bytes]:
        parts = np.searchsorted(self._firsts, numbers, side="right") - 1
        return gather(self._parts, parts, numbers - self._firsts[parts])


@dataclass(frozen=True, eq=False)
class Chosen:
    """Some of another source's rows, in a given order."""

    source: RowSource
    numbers: Indices

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, numbers: Indices) -> list[bytes]:
        return self.source.take(self.numbers[numbers])


def gather(sources: Sequence[RowSource], which: Indices, numbers: Indices) -> list[bytes]:
    """Row `numbers[i]` of `sources[which[i]]`, for each `i`."""
    listed = which.tolist()
    taken = {one: iter(sources[one].take(numbers[which == one])) for one in set(listed)}
    return [next(taken[one]) for one in listed]


def bounds_of(sizes: Iterable[int] | Indices) -> Indices:
    listed = sizes if isinstance(sizes, np.ndarray) else np.fromiter(sizes, np.int64)
    return np.concatenate([[0], np.cumsum(listed, dtype=np.int64)])
