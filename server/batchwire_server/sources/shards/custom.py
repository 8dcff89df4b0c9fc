"""Shards of any format, which a function of the user's reads."""

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path, PurePosixPath
from typing import Any

import cloudpickle
import torch

from batchwire.errors import DataError, SettingsError
from batchwire_server.pipeline.fetcher import USER_FAILURES, user_traceback
from batchwire_server.pipeline.reach import Inert
from batchwire_server.pipeline.streams.sharded import WINDOW_MB, DamagedShard, Record, Sharded
from batchwire_server.sampling.streams.facts import Shard
from batchwire_server.sources.options import COMPRESSED_ENDING
from batchwire_server.sources.shards.numbering import numbered
from batchwire_server.sources.storage.listing import list_files
from batchwire_server.sources.storage.stored import StoredFile, versions_of

Location = str | os.PathLike[str]


def shards(
    files: Location | Iterable[Location], read: Callable[[Any], Iterable[Any]], *, shuffle_mb: float = WINDOW_MB
) -> Sharded:
    """A streamed dataset of the samples that `read` yields for each of `files`.

    Args:
        files: A path, glob, folder or URL, or a list of them.
        read: Yields the samples of one file, the same ones each time. It gets a seekable binary file of the bytes as
            they are stored, whose `name` is the path or URL. The file also serves as a path, as in `open(file)`.
        shuffle_mb: The megabytes of files, as stored, whose samples are shuffled together.
    """
    if not callable(read):
        raise SettingsError(f"read must be a function that yields one file's samples, not a {type(read).__name__}.")
    if isinstance(shuffle_mb, bool) or not isinstance(shuffle_mb, Real) or not 0 < shuffle_mb < float("inf"):
        raise SettingsError(f"shuffle_mb must be a number above 0, not {shuffle_mb!r}.")
    locations = [os.fspath(one) for one in ([files] if isinstance(files, str | os.PathLike) else files)]
    return CustomShards(
        list_files([each for one in locations for each in numbered(one)]), read, max(1, int(shuffle_mb * 2**20))
    )


class CustomShards(Sharded):
    """Files that are each read whole, by the user's function."""

    recipe = "shards"

    def __init__(self, files: list[StoredFile], read: Callable[[Any], Iterable[Any]], window_bytes: int) -> None:
        self._files, self._read, self.window_bytes = Inert(files), read, window_bytes
        self.versions = versions_of(files)
        self.shards = Inert(Shard(file.name, file.size, False) for file in files)

    def read(self, shard: int, start: int, stop: int) -> Iterator[Record]:
        stored = self._files[shard]
        if start > 0 or stop <= 0 or not stored.size:
            return
        with ExitStack() as stack:
            raw = _Watched(stack.enter_context(stored.open()))
            for sample in self._samples_of(ShardFile(stored, raw, stack), raw):
                yield Record(_pickled(sample, stored))

    def _samples_of(self, file: "ShardFile", raw: "_Watched") -> Iterator[Any]:
        try:
            samples: Any = self._read(file)
            # A dict and a DataFrame can be iterated, and would give their keys.
            is_one = isinstance(samples, Mapping | str | bytes | None) or hasattr(samples, "columns")
            if not is_one:
                yield from samples
        except USER_FAILURES as error:
            if raw.fault is not None:
                raise raw.fault from None
            kind = DataError if _may_pass(error) else DamagedShard
            raise kind(f"Reading {file.name} raised\n{user_traceback(error)}{_advice(file, error)}") from None
        if raw.fault is not None:  # The function caught it, and may have ended early.
            raise raw.fault
        if is_one:
            raise DataError(
                f"read returned a {type(samples).__name__} for {file.name}. It must yield each sample, or return a "
                "list of them."
            )


class _Watched(io.RawIOBase):
    """A file that remembers a failure to fetch its bytes, which user code may catch or wrap."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.fault: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault = error
            raise

    def readinto(self, buffer: Any) -> int:
        with self.watching():
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        with self.watching():
            return bytes(self._file.read())

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class ShardFile(io.BufferedReader):
    """An open shard that is also a path. A remote one is copied to a temporary file when its path is asked for."""

    def __init__(self, stored: StoredFile, raw: _Watched, stack: ExitStack) -> None:
        super().__init__(raw, 2**16)
        self._stored, self._watched, self._stack = stored, raw, stack
        self._path = stored.url if stored.is_local else None

    @property
    def name(self) -> str:
        return self._stored.url

    def __str__(self) -> str:
        return self.name

    def __fspath__(self) -> str:
        if self._path is None:
            with self._watched.watching():
                folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="batchwire-shard-"))
                path = Path(folder, PurePosixPath(self._stored.name).name)
                with self._stored.open() as source, path.open("wb") as copy:
                    shutil.copyfileobj(source, copy, 2**20)
            self._path = str(path)
        return self._path


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A row of a tensor would bring all of that tensor along.
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
        if is_dense and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(self.proto)
        return super().reducer_override(value)


def _pickled(sample: Any, stored: StoredFile) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, protocol=5).dump(sample)
    except Exception as error:
        raise DataError(
            f"A sample of {stored.url} cannot be pickled: {error}. Yield plain values, such as bytes in place of an "
            "open file."
        ) from None
    return buffer.getvalue()


def _may_pass(error: BaseException) -> bool:
    """Whether the fault is the machine's, so that another worker might read the same file."""
    is_system = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
    return is_system or isinstance(error, MemoryError | ConnectionError | TimeoutError | ImportError)


def _advice(file: ShardFile, error: BaseException) -> str:
    if ShardFile.__name__ in str(error) or (isinstance(error, FileNotFoundError) and "://" in file.name):
        return "\nread gets an open binary file. Its path or URL is file.name, and os.fspath(file) is a local path."
    if isinstance(error, UnicodeDecodeError) and COMPRESSED_ENDING.search(file.name):
        return "\nread gets the bytes as they are stored. Decompress them, as with gzip.open(file)."
    return ""
