"""Converted tables on disk: one Arrow record batch a file, so each column maps as a single NumPy array."""

import hashlib
import json
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray

from batchwire.errors import SettingsError
from batchwire_server.caching.folder import TABLES, hold

_BLOCK_BYTES = 16 * 2**20
_EDGE_BYTES = 2**16


@dataclass(frozen=True)
class Column:
    """One column of a cached table.

    Read-only views of the mapped file. Row `i` is `values[i]`, or `values[offsets[i] : offsets[i + 1]]`.
    """

    values: NDArray[Any]
    offsets: NDArray[np.int64] | None = None


class Facts(NamedTuple):
    """The findings of a conversion, kept with its table for later starts."""

    digest: str  # Of the values and the label names.
    label_kind: str | None
    label_names: list[str] | None
    has_text: bool
    notes: list[str]
    warnings: list[str]
    features: Sequence[str] = ()  # The columns, in the order that they are served.
    ids: Sequence[str] = ()  # The columns that are no features, being bookkeeping.


@dataclass(frozen=True)
class CachedTable:
    """A converted table, mapped into memory."""

    rows: int
    columns: dict[str, Column]
    facts: Facts
    stamp: str  # Of the version of the files that it was made from.


class ColumnSpool:
    """One column on its way to the cache. Its files have no name, so a killed import leaves nothing of them."""

    def __init__(self, values: IO[bytes], offsets: IO[bytes] | None, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
        self.files = [values] if offsets is None else [offsets, values]
        self.dtype, self.shape = np.dtype(dtype), shape
        self.rows = self.count = 0
        if offsets is not None:
            offsets.write(bytes(8))

    def append(self, values: NDArray[Any], lengths: NDArray[Any] | None) -> None:
        self.files[-1].write(np.ascontiguousarray(values, self.dtype).data)
        if lengths is not None:
            self.files[0].write((self.count + np.cumsum(lengths, dtype=np.int64)).data)
        self.rows += len(values if lengths is None else lengths)
        self.count += values.size

    def translate(self, table: NDArray[Any]) -> None:
        """Replaces each value that is not negative by its entry in `table`."""
        file = self.files[-1]
        file.seek(0)
        while block := file.read(_BLOCK_BYTES):
            values = np.frombuffer(block, self.dtype).copy()
            values[values >= 0] = table[values[values >= 0]]
            file.seek(-len(block), os.SEEK_CUR)
            file.write(values.data)

    def narrow(self) -> None:
        """Halves token ids that fit 16 bits, as those of most vocabularies do. Gathering them is bound by memory."""
        is_ids = len(self.files) == 2 and self.dtype == np.int32
        if not is_ids or any(block.view(np.uint32).max() >> 16 for block in self._blocks()):
            return
        file, size = self.files[-1], 0
        for block in self._blocks():
            file.seek(size)
            size += file.write(block.astype(np.uint16).data)
        file.truncate(size)
        self.dtype = np.dtype(np.uint16)

    def _blocks(self) -> Iterator[NDArray[Any]]:
        file = self.files[-1]
        for start in range(0, self.count * self.dtype.itemsize, _BLOCK_BYTES):
            file.seek(start)
            yield np.frombuffer(file.read(_BLOCK_BYTES), self.dtype)

    def array(self, buffers: list[Any]) -> Any:
        values = pa.Array.from_buffers(pa.from_numpy_dtype(self.dtype), self.count, [None, buffers[-1]])
        if len(buffers) == 2:
            return pa.Array.from_buffers(pa.large_list(values.type), self.rows, [None, buffers[0]], children=[values])
        return pa.FixedSizeListArray.from_arrays(values, self.shape[0]) if self.shape else values


class CacheWriter:
    """The writer of one cache entry, a column at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = ExitStack()
        self.columns: dict[str, ColumnSpool] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def append(self, name: str, values: NDArray[Any], lengths: NDArray[Any] | None = None) -> None:
        """Adds rows to a column: one for each entry of `values`, or with `lengths`, rows of those lengths."""
        if name not in self.columns:
            offsets = None if lengths is None else self._scratch()
            self.columns[name] = ColumnSpool(self._scratch(), offsets, values.dtype, values.shape[1:])
        self.columns[name].append(values, lengths)

    def digest(self, without: str) -> str:
        """Of the values alone, so it is the same for any name, format or sharding of the source."""
        digest = hashlib.sha256()
        for name, column in self.columns.items():
            if name == without:
                continue
            digest.update(f"{name} {column.dtype.name} {column.shape} {column.rows} {column.count}".encode())
            for file in column.files:
                file.seek(0)
                while block := file.read(_BLOCK_BYTES):
                    digest.update(block)
        return digest.hexdigest()

    def write(self, file: IO[bytes], facts: Facts, stamp: str) -> None:
        for column in self.columns.values():
            column.narrow()
        sink = _ReleasingSink(file)
        arrays = [column.array([sink.map(each) for each in column.files]) for column in self.columns.values()]
        metadata = {"facts": json.dumps(facts._asdict()), "stamp": stamp}
        batch = pa.record_batch(arrays, names=list(self.columns), metadata=metadata)
        with pa.ipc.new_file(sink, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
            writer.write_batch(batch)

    def _scratch(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile(dir=self._folder))


class _ReleasingSink:
    """A sink that copies mapped spools into a file, and frees their pages as it goes to keep memory small."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._maps: list[mmap.mmap] = []

    def map(self, spool: IO[bytes]) -> Any:
        spool.flush()
        if not os.fstat(spool.fileno()).st_size:
            return pa.py_buffer(b"")
        self._maps.append(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))
        return pa.py_buffer(self._maps[-1])

    def write(self, data: Any) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _BLOCK_BYTES):
            self._file.write(view[start : start + _BLOCK_BYTES])
            for mapping in self._maps:
                mapping.madvise(mmap.MADV_DONTNEED)


class Origin(NamedTuple):
    """The files that a table is made from."""

    first: str  # The first one's path or URL, without any secret.
    identity: object  # Says which files they are, in JSON.
    stamp: Callable[[], str]  # Says which version of them is there now.


def on_disk(files: Sequence[Path]) -> Origin:
    return Origin(str(files[0]), [str(path.resolve()) for path in files], lambda: _stamp(files))


def cached_table(
    cache_dir: Path, origin: Origin, recipe: object, convert: Callable[[CacheWriter], Facts]
) -> CachedTable:
    """Maps the entry for these files and this recipe, after running `convert` if it is missing, stale or damaged."""
    key = _digest([recipe, origin.identity])
    folder = cache_dir / TABLES
    # A changed source replaces its entry, so the cache does not grow with every edit.
    path = folder / f"{Path(origin.first).name.partition('.')[0][:40]}-{key[:20]}.arrow"
    stamp = origin.stamp()
    if table := _load(path, stamp):
        return table
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if table := _load(path, stamp):
                return table
            for leftover in folder.glob(f"*-{key[:20]}.*.partial"):
                leftover.unlink(missing_ok=True)
            partial = path.with_suffix(f".{os.getpid()}.partial")
            try:
                with CacheWriter(folder) as writer:
                    facts = convert(writer)
                    if origin.stamp() != stamp:
                        raise SettingsError(
                            f"{origin.first} or a shard beside it changed while it was read. Start again."
                        )
                    folder.mkdir(parents=True, exist_ok=True)
                    with partial.open("wb") as file:
                        writer.write(file, facts, stamp)
                        file.flush()
                        os.fsync(file.fileno())
                table = _map(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise SettingsError(
            f"Cannot write the cache in {cache_dir}: {error}. Free space, or set --cache-dir."
        ) from None
    return table


def _load(path: Path, stamp: str) -> CachedTable | None:
    try:
        table = _map(path)
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError):
        return None
    return table if table.stamp == stamp else None


def _map(path: Path) -> CachedTable:
    # The views keep the mapping alive after the file is closed, replaced or deleted, and the mapping keeps the hold.
    with path.open("rb") as file:
        if not hold(file):
            raise FileNotFoundError(path)
        contents = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    # Given a file rather than a buffer, Arrow starts a pool of I/O threads.
    batch = pa.ipc.open_file(contents, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(0)
    columns = {}
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_large_list(array.type):
            columns[name] = Column(_view(array.values), _view(array.offsets))
        elif pa.types.is_fixed_size_list(array.type):
            columns[name] = Column(_view(array.values).reshape(len(array), array.type.list_size))
        else:
            columns[name] = Column(_view(array))
    metadata = batch.schema.metadata
    return CachedTable(batch.num_rows, columns, Facts(**json.loads(metadata[b"facts"])), metadata[b"stamp"].decode())


def _view(array: Any) -> NDArray[Any]:
    # Array.to_numpy imports pandas where it is installed, which takes longer than all the rest of a second start.
    dtype = np.dtype({"float": "float32"}.get(str(array.type), str(array.type)))
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))


def _stamp(files: Sequence[Path]) -> str:
    """Tells versions of the sources apart without reading them whole. Unlike mtime, ctime cannot be set back."""
    stamps = []
    for path in files:
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                edges = hashlib.sha256(file.read(_EDGE_BYTES))
                file.seek(max(status.st_size - _EDGE_BYTES, 0))
                edges.update(file.read(_EDGE_BYTES))
        except OSError as error:
            raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
        stamps.append([status.st_size, status.st_mtime_ns, status.st_ctime_ns, edges.hexdigest()])
    return _digest(stamps)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
