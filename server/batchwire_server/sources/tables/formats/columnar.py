"""Parquet, and Arrow's file and stream layouts."""

import json
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire.errors import SettingsError
from batchwire_server.sources.files import BLOCK_BYTES, DataFile, Note, is_compressed, open_bytes
from batchwire_server.sources.tables.formats.totals import TotalRows
from batchwire_server.sources.tables.table import BadRow, Row, Table

# How much becomes Python objects at a time.
_BATCH_ROWS = 1024
_BATCH_BYTES = 4 * 2**20
_NAME_BYTES = 64  # A row, as stored. A wider column holds texts, which are not worth reading to look for a total.

_Batches = Generator[tuple[pa.RecordBatch, float], None, None]


class SchemaTable(Table):
    """A table with an Arrow schema. The fields of a struct are columns of their own, named like `meta.label`."""

    unit = "row"

    def __init__(self, path: DataFile, schema: pa.Schema, note: Note) -> None:
        super().__init__(path, [])
        self._note = note
        self._metadata = schema.metadata or {}
        self._paths = list(_paths(schema))
        self.columns = [".".join(path) for path in self._paths]
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            saved = json.loads(self._metadata[b"pandas"])["index_columns"]
            self.index_columns = [name for name in saved if isinstance(name, str)]
        if len(set(schema.names)) < len(schema.names):
            raise SettingsError(f"{path} has several columns of the same name: {schema.names}.")
        self._figures = {field.name for field in schema if _holds_figures(field.type)}
        strings = [field.name for field in schema if _holds_strings(field.type)]
        # pandas saves its index last, and that is where `frame.loc["Total"]` puts the word.
        self._row_name = min(strings, key=lambda name: name not in self.index_columns, default=None)

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        if (name_at := self._names_to_watch(positions)) is None:
            yield from self._rows(positions, progress)
            return
        totals = TotalRows(self)
        watched = [name_at, *(at for at in positions if at != name_at)]
        places = None if watched == list(positions) else [watched.index(at) for at in positions]
        with closing(self._rows(watched, progress)) as rows:
            for number, cells in rows:
                assert not isinstance(cells, BadRow)
                totals.see(number, cells)
                yield number, cells if places is None else [cells[at] for at in places]
        totals.report(self._note, is_at_end=self._has_last_row())

    @abstractmethod
    def _rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        """As `rows`, with no watch for totals."""

    @abstractmethod
    def _is_narrow(self, name: str) -> bool:
        """Whether a column of strings costs little to read."""

    def _has_last_row(self) -> bool:
        return True

    def _names_to_watch(self, positions: Sequence[int]) -> int | None:
        """The column that would say "Total", where the others that are read are figures."""
        names = {self.columns[at] for at in positions}
        if self._row_name is None or not (others := names - {self._row_name}) or not others <= self._figures:
            return None
        is_cheap = self._row_name in names or self._is_narrow(self._row_name)
        return self._paths.index((self._row_name,)) if is_cheap else None

    def class_names(self, column: str) -> list[str] | None:
        """Hugging Face datasets keeps those of a `ClassLabel`, or of a list of them, in the schema."""
        try:
            feature = json.loads(self._metadata[b"huggingface"])["info"]["features"][column]
            names = feature.get("feature", feature)["names"]
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
            return None
        return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else None


class ColumnarTable(SchemaTable):
    """A Parquet or Arrow file."""

    def __init__(self, path: DataFile, is_parquet: bool, note: Note) -> None:
        self.path, self._is_parquet = path, is_parquet
        self._contents: bytes | None = None
        with self._open() as file:
            schema = pq.ParquetFile(file).schema_arrow if is_parquet else _arrow_reader(file).schema
        super().__init__(path, schema, note)

    def _is_narrow(self, name: str) -> bool:
        with self._open() as file:
            return not self._is_parquet or is_narrow(pq.read_metadata(file), name)

    def _rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        paths = [self._paths[at] for at in positions]
        names = list(dict.fromkeys(path[0] for path in paths))
        number = 1
        with (
            self._open() as file,
            closing(_parquet_batches(file, names) if self._is_parquet else _arrow_batches(file)) as batches,
        ):
            for batch, share in batches:
                yield from batch_rows(batch, paths, number)
                number += batch.num_rows
                progress(share)

    def objects(self, progress: Callable[[float], None]) -> Generator[tuple[int, Any], None, None]:
        """Each row as JSON would hold it."""
        with closing(self._rows(range(len(self._paths)), progress)) as rows:
            for number, cells in rows:
                assert not isinstance(cells, BadRow)
                row: dict[str, Any] = {}
                for (*outer, key), cell in zip(self._paths, cells, strict=True):
                    reduce(lambda inner, name: inner.setdefault(name, {}), outer, row)[key] = cell
                yield number, row

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with reading_as("Parquet" if self._is_parquet else "Arrow", self.path), ExitStack() as stack:
            if not isinstance(self.path, Path):
                yield stack.enter_context(self._open_streamed())
                return
            name = str(self.path)
            if is_compressed(self.path):
                # Both formats are read from the end, which a compressed stream does not allow.
                copy = stack.enter_context(tempfile.NamedTemporaryFile())
                with open_bytes(self.path) as (stream, _):
                    shutil.copyfileobj(stream, copy)
                copy.flush()
                name = copy.name
            # Arrow is mapped, because one record batch may be larger than memory.
            yield stack.enter_context(pa.OSFile(name) if self._is_parquet else pa.memory_map(name))

    @contextmanager
    def _open_streamed(self) -> Iterator[Any]:
        """Arrow's stream layout is read as it comes. The others are read from the end, and so fetched whole, once."""
        with open_bytes(self.path) as (stream, _):
            is_stream = not self._is_parquet and stream.read(6) != b"ARROW1"
        with open_bytes(self.path) as (stream, _):
            if not is_stream and self._contents is None:
                self._contents = stream.read()
            yield stream if is_stream else pa.BufferReader(self._contents)


@contextmanager
def reading_as(kind: str, path: DataFile) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot read {path} as {kind}: {error}") from None


def is_narrow(metadata: Any, name: str) -> bool:
    """Whether a column of a Parquet file holds short values, by its first row group."""
    if not metadata.num_row_groups:
        return False
    group = metadata.row_group(0)
    columns = map(group.column, range(group.num_columns))
    size = sum(column.total_uncompressed_size for column in columns if column.path_in_schema == name)
    return bool(size <= _NAME_BYTES * group.num_rows)


def batch_rows(batch: pa.RecordBatch, paths: Sequence[tuple[str, ...]], number: int) -> Iterator[Row]:
    return enumerate(zip(*(_cells(batch, path) for path in paths), strict=True), number)


def rows_at_a_time(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(size, 1)))


def _parquet_batches(file: Any, names: list[str]) -> _Batches:
    # Without threads and read-ahead, memory holds a few pages and no pool outlives the import.
    parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=BLOCK_BYTES)
    groups = parquet.metadata.num_row_groups
    for at in range(groups):
        group = parquet.metadata.row_group(at)
        rows = rows_at_a_time(group.num_rows, group.total_byte_size)
        done = 0
        for batch in parquet.iter_batches(rows, row_groups=[at], columns=names, use_threads=False):
            done += batch.num_rows
            yield batch, (at + done / max(group.num_rows, 1)) / groups


def _arrow_reader(file: Any) -> Any:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if not isinstance(file, pa.BufferReader | pa.MemoryMappedFile):
        return pa.ipc.open_stream(file, options=options)
    # Given a file rather than a buffer, Arrow starts a pool of I/O threads.
    contents = file.read_buffer()
    open_reader = pa.ipc.open_file if contents[:6].to_pybytes() == b"ARROW1" else pa.ipc.open_stream
    return open_reader(contents, options=options)


def _arrow_batches(file: Any) -> _Batches:
    reader = _arrow_reader(file)
    is_stream = isinstance(reader, pa.RecordBatchReader)
    done = 0
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        rows = rows_at_a_time(batch.num_rows, batch.nbytes)
        for start in range(0, batch.num_rows, rows):
            piece = batch.slice(start, rows)
            done += piece.nbytes
            yield piece, min(done / file.size(), 1) if isinstance(file, pa.MemoryMappedFile) else 0


def _holds_figures(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _holds_strings(kind: Any) -> bool:
    return str(kind.value_type if pa.types.is_dictionary(kind) else kind) in ("string", "large_string", "string_view")


def _paths(fields: Any) -> Iterator[tuple[str, ...]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from ((field.name, *path) for path in _paths(field.type))
        else:
            yield (field.name,)


def _cells(batch: pa.RecordBatch, path: tuple[str, ...]) -> list[Any]:
    array = batch.column(path[0])
    for name in path[1:]:
        array = array.flatten()[array.type.get_field_index(name)]
    kind = array.type
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        array = array.cast(pa.string())  # Python's datetime has no nanoseconds.
    elif (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and pa.types.is_integer(kind.value_type):
        values = array.flatten()
        if not array.null_count and not values.null_count:
            flat, offsets = values.to_numpy(), array.offsets.to_numpy()
            return [flat[start:end] for start, end in pairwise((offsets - offsets[0]).tolist())]
    return list(array.to_pylist())
