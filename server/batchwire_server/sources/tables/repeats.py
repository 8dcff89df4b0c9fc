"""The rows of a cached table that repeat each other, found without reading most of them whole."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from batchwire_server.sampling.keys import Indices

if TYPE_CHECKING:  # Only those who serve files pay for importing PyArrow.
    from batchwire_server.sources.tables.cache import Column

_PROBES = 8  # Values of each row, evenly spaced. Only rows that agree in these and in length are compared.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def originals_of(columns: "Sequence[Column]", rows: int) -> Indices:
    """A number for each row, which it shares with its equals in these columns. They count up from 0 as they appear."""
    marks = np.zeros(rows, np.uint64)
    for column in columns:
        for probe in _probes(column):
            marks = (marks ^ probe.view(f"u{probe.itemsize}")) * _MIXER
    _, places, counts = np.unique(marks, return_inverse=True, return_counts=True)
    firsts = np.arange(rows)
    seen: dict[bytes, int] = {}
    for row in np.flatnonzero(counts[places] > 1).tolist():
        digest = hashlib.blake2b(digest_size=16)
        for column in columns:
            offsets = column.offsets
            cell = column.values[row : row + 1] if offsets is None else column.values[offsets[row] : offsets[row + 1]]
            digest.update(cell.nbytes.to_bytes(8) + cell.tobytes())
        firsts[row] = seen.setdefault(digest.digest(), row)
    return np.unique(firsts, return_inverse=True)[1]


def _probes(column: "Column") -> Iterator[NDArray[Any]]:
    values, offsets = column.values, column.offsets
    if offsets is None:
        table = values.reshape(len(values), -1)
        yield from (table[:, at] for at in range(0, table.shape[1], max(1, table.shape[1] // _PROBES)))
        return
    yield (lengths := np.diff(offsets))
    for step in range(_PROBES * bool(values.size)):
        found = values.take(offsets[:-1] + lengths * step // _PROBES, mode="clip")
        yield found * (lengths > 0)
