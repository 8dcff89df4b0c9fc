"""A range of the bytes of a Parquet file. It owns the row groups that begin in it, and fetches only wanted columns."""

import io
import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire.errors import SettingsError
from batchwire_server.sources.files import log_cautions
from batchwire_server.sources.shards.memo import Memo
from batchwire_server.sources.shards.shard_bytes import ShardBytes
from batchwire_server.sources.tables.formats.columnar import (
    SchemaTable,
    batch_rows,
    is_narrow,
    reading_as,
    rows_at_a_time,
)
from batchwire_server.sources.tables.table import Row

MAGIC = b"PAR1"
_PIECE_BYTES = 8 * 2**20
_BUFFER_BYTES = 2**16
_GAP_SHARE = 32  # Two spans are fetched as one if the gap is no more than this part of the second.

_FOOTERS = Memo(64 * 2**20)
# Most chunks hold no row group, and that takes far less than a footer to know.
_GROUP_STARTS = Memo(32 * 2**20)

Span = tuple[int, int]


class Footer:
    """The footer of a shard. `key` names the shard in this process, and `likely_size` may save a request."""

    def __init__(self, data: ShardBytes, key: Hashable, likely_size: int) -> None:
        self._data, self._key, self._likely_size = data, key, likely_size
        self._metadata: Any = None

    def stored(self) -> bytes:
        """Empty where the file does not end as Parquet does."""
        return _FOOTERS.get(self._key, self._fetch)

    def metadata(self) -> Any:
        if self._metadata is None:
            if not (stored := self.stored()):
                raise SettingsError(f"Cannot read {self._data} as Parquet: it has no footer, so it may be cut short.")
            with reading_as("Parquet", self._data):
                self._metadata = pq.read_metadata(pa.BufferReader(MAGIC + stored))
        return self._metadata

    def groups_in(self, start: int, stop: int) -> list[int] | None:
        """The row groups that begin in a range, or `None` for a file of another format."""
        if not (starts := array("q", _GROUP_STARTS.get(self._key, self._group_starts))):
            return None
        return [group for group, at in enumerate(starts) if start <= at < stop]

    def _group_starts(self) -> bytes:
        if not self.stored() and self._data.read(0, len(MAGIC)) != MAGIC:
            return b""
        metadata, size = self.metadata(), self._data.size
        with reading_as("Parquet", self._data):
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            # A group with rows has an owner whatever its offset says.
            starts = [
                min(max(_span(group.column(0))[0], 0), size - 1) if group.num_rows and group.num_columns else -1
                for group in groups
            ]
        return array("q", [*starts, -1]).tobytes()  # Never empty, which is the answer for another format.

    def _fetch(self) -> bytes:
        data = self._data
        tail = data.read(max(0, data.size - max(self._likely_size, 8)), data.size)
        if not tail.endswith(MAGIC) or (size := int.from_bytes(tail[-8:-4], "little") + 8) + len(MAGIC) > data.size:
            return b""
        return (data.read(data.size - size, data.size - len(tail)) + tail)[-size:] if size > len(tail) else tail[-size:]


class RowGroups(SchemaTable):
    """Some row groups of a Parquet file. With `glance`, little is fetched beyond the rows that are taken."""

    is_part = True

    def __init__(self, data: ShardBytes, metadata: Any, groups: Sequence[int], *, glance: bool = False) -> None:
        self._data, self._groups, self._file = data, groups, _Columns(data)
        self._glance = glance
        with reading_as("Parquet", data):
            # Without threads and read-ahead, no pool is left for a fork to inherit.
            self._parquet = pq.ParquetFile(
                self._file,
                metadata=metadata,
                pre_buffer=False,
                buffer_size=_BUFFER_BYTES,
                page_checksum_verification=True,
            )
            super().__init__(data, self._parquet.schema_arrow, log_cautions)

    def _is_narrow(self, name: str) -> bool:
        with reading_as("Parquet", self.path):
            return is_narrow(self._parquet.metadata, name)

    def _has_last_row(self) -> bool:
        return self._parquet.metadata.num_row_groups - 1 in self._groups

    def _rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        paths, reader, metadata = [self._paths[at] for at in positions], self._parquet.reader, self._parquet.metadata
        wanted = set(paths)
        leaves = [
            at
            for at, leaf in enumerate(reader.column_paths)
            if any(tuple(leaf[:depth]) in wanted for depth in range(1, len(leaf) + 1))
        ]
        with reading_as("Parquet", self.path):
            groups = [metadata.row_group(at) for at in range(max(self._groups, default=-1) + 1)]
            firsts = list(accumulate((group.num_rows for group in groups), initial=1))
            columns = {at: [groups[at].column(leaf) for leaf in leaves] for at in self._groups}
            if not self._glance:
                self._file.plan(_span(column) for group in columns.values() for column in group)
            for at, group in columns.items():
                self._file.forget(min((_span(column)[0] for column in group), default=0))
                rows = rows_at_a_time(groups[at].num_rows, sum(column.total_uncompressed_size for column in group))
                number = firsts[at]
                for batch in reader.iter_batches(rows, [at], column_indices=leaves, use_threads=False):
                    yield from batch_rows(batch, paths, number)
                    number += batch.num_rows
                if number != firsts[at + 1]:
                    raise SettingsError(f"{self.place(number)}: the row group should end at row {firsts[at + 1] - 1}.")


def _span(column: Any) -> Span:
    # Writers give 0 for a page that is not there.
    start = min((at for at in (column.dictionary_page_offset, column.data_page_offset) if at), default=0)
    return start, start + column.total_compressed_size


class _Columns(io.RawIOBase):
    """A file for PyArrow, which turns its many small reads into few large ones of the bytes that were planned."""

    def __init__(self, data: ShardBytes) -> None:
        self._data, self._at = data, 0
        self._pieces: list[Span] = []
        self._held: dict[Span, bytes] = {}

    def plan(self, spans: Iterable[Span]) -> None:
        runs: list[Span] = []
        for start, stop in sorted(spans):
            start, stop = max(start, 0), min(stop, self._data.size)
            if runs and (start - runs[-1][1]) * _GAP_SHARE <= stop - start:
                runs[-1] = runs[-1][0], max(stop, runs[-1][1])
            else:
                runs.append((start, stop))
        step = _PIECE_BYTES
        self._pieces = [(at, min(at + step, stop)) for start, stop in runs for at in range(start, stop, step)]

    def forget(self, before: int) -> None:
        self._held = {piece: held for piece, held in self._held.items() if piece[1] > before}

    def read(self, size: int | None = -1) -> bytes:
        stop = self._data.size if size is None or size < 0 else min(self._at + size, self._data.size)
        parts = []
        while self._at < stop:
            found = bisect_right(self._pieces, self._at, key=lambda piece: piece[0]) - 1
            if found < 0 or self._at >= (piece := self._pieces[found])[1]:
                parts.append(self._data.read(self._at, stop))
            else:
                if piece not in self._held:
                    self._held[piece] = self._data.read(*piece)
                parts.append(self._held[piece][self._at - piece[0] : stop - piece[0]])
            self._at += len(parts[-1])
        return b"".join(parts)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._data.size)[whence])
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
