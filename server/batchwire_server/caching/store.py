"""The store of samples: one file, with a table of entries by index and then the records, in the order that they came.

- While anyone uses the file it only grows, and a record never changes. So a view stays valid, and readers take no lock.
- Records are written with `write` and only read through the mapping. A full disk is then an error, and no SIGBUS.
- Nothing is synced. A record's first hit after each start is checked against a checksum of the record, its index and
  the store's identity, so what a kill, a power cut or a bad disk leaves is a miss. Later hits do not read the record.
"""

import hashlib
import logging
import mmap
import os
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from batchwire_server.caching.entry import Entry, locked, open_file
from batchwire_server.caching.folder import bounds

ALIGNMENT = 64  # Bytes. Each record starts at a multiple, which suits any array.

_FORMAT = 1
_ENTRY = struct.Struct("<4Q")  # A record's offset, its length, its checksum, and a digest of its stamp.
_ARRAY = struct.Struct("<15sB6Q")  # Before an array's values: its dtype, its number of axes, and their sizes.
_ENTRIES_READ = 2**16  # At once.
_MOST_DEAD = 1 / 3  # Of the file. With more in records that were replaced, the next to open it alone starts afresh.
_MAPPED_BYTES = 2**32  # After reading this much, a process drops its page tables, which take 1/512 of it.
_RETRY_SECONDS = 30.0  # After a record did not fit.
_LOGGED_IN_QUARTERS = 10_000  # Samples. The log tells of a smaller store only once it has them all.
_MB = 2**20

_log = logging.getLogger("batchwire")

Piece = bytes | bytearray | memoryview


def file_stamp(path: str | bytes | os.PathLike[str]) -> bytes:
    """Differs once a file has been written, replaced or removed. Unlike mtime, no program can set ctime back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return b""
    return b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class SampleStore:
    """Records by index, from 0 to `size`. The package's docstring shows its use."""

    def __init__(self, cache_dir: Path, *, name: str, origin: str, identity: str, size: int) -> None:
        key = hashlib.sha256(f"{_FORMAT} {size} {identity}".encode(errors="replace")).hexdigest()
        self.name, self.size, self._seed = name, size, int(key[-15:], 16)
        self._file: IO[bytes] | None = None
        self._entry, self._start = Entry(cache_dir, key, origin), _aligned(size * _ENTRY.size)
        self._mapping: mmap.mmap | None = None
        self._view, self._read = memoryview(b""), 0
        self._checked = memoryview(mmap.mmap(-1, 4 * size + 4)).cast("I")  # Forked workers share it.
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("q")  # The same: the records, roughly, and the warnings.
        self._retry_at = 0.0
        with suppress(OSError), self._entry.alone() as is_alone:
            if is_alone:
                self._cut_back(bounds.get(cache_dir))
        self._open()
        self._entry.replace_earlier()
        self._shared[0] = self.held()[0]

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    @property
    def path(self) -> Path:
        return self._entry.path

    @property
    def is_full(self) -> bool:
        """Whether the last record did not fit, and it is too soon to try again."""
        return time.monotonic() < self._retry_at

    def get(self, index: int, stamp: bytes = b"") -> memoryview | None:
        """The record that was put under this stamp, as a read-only view."""
        try:
            offset, length, checksum, stamped = entry = self._look_up(index)
            if not offset:
                return None
            record = self._record(offset, length) if stamped == xxh3_64_intdigest(stamp) else None
            mark = hash(entry) & 0xFFFFFFFF | 1
            if record is not None and (
                self._checked[index] == mark or xxh3_64_intdigest(record, self._seed_of(index, stamp)) == checksum
            ):
                self._checked[index] = mark
                return record
        except OSError:
            return None
        self.forget(index)
        return None

    def put(self, index: int, pieces: Sequence[Piece], stamp: bytes = b"") -> bool:
        """Keeps the pieces, end to end, unless the index has a record. Says whether it has one now."""
        if self.is_full:
            return False
        digest, length = xxh3_64(seed=self._seed_of(index, stamp)), 0
        for piece in pieces:
            digest.update(piece)
            length += memoryview(piece).nbytes
        try:
            file = self._own_file()
            with self._writing, locked(file):
                offset, _, _, stamped = self._look_up(index)
                if offset and stamped == xxh3_64_intdigest(stamp):
                    return True
                end = os.fstat(file.fileno()).st_size
                offset = max(_aligned(end), self._start)
                if (limit := self._entry.claim(offset + length)) is None:
                    self._append(file.fileno(), pieces, offset, end)
                    entry = _ENTRY.pack(offset, length, digest.intdigest(), xxh3_64_intdigest(stamp))
                    os.pwrite(file.fileno(), entry, index * _ENTRY.size)
                    self._count_one()
                    return True
        except OSError as error:
            limit = f"it cannot be written ({error.strerror or error})"
        self._stop(limit)
        return False

    def forget(self, index: int) -> None:
        """The record's bytes stay, since another process may be reading them."""
        with suppress(OSError):
            if self._look_up(index)[0]:
                os.pwrite(self._own_file().fileno(), bytes(_ENTRY.size), index * _ENTRY.size)
                self._shared[0] -= 1

    def clear(self) -> None:
        """Forgets every record, for all who use the store."""
        with suppress(OSError):
            for place, block in self._entries(file := self._own_file()):
                if block.any():
                    os.pwrite(file.fileno(), bytes(block.nbytes), place)
            self._shared[0] = 0

    def get_array(self, index: int, stamp: bytes = b"") -> NDArray[Any] | None:
        """What `put_array` kept, as a read-only view in C order."""
        if (record := self.get(index, stamp)) is None:
            return None
        dtype, axes, *shape = _ARRAY.unpack_from(record)
        return np.ndarray(shape[:axes], dtype.rstrip(b"\0").decode(), record, _ARRAY.size)

    def put_array(self, index: int, array: NDArray[Any], stamp: bytes = b"") -> bool:
        """For an array of numbers, with at most 6 axes."""
        header = _ARRAY.pack(array.dtype.str.encode(), array.ndim, *array.shape, *[0] * (6 - array.ndim))
        return self.put(index, [header, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data], stamp)

    def held(self) -> tuple[int, int]:
        """How many records there are, and their bytes."""
        try:
            return self._count(self._own_file())
        except OSError:
            return 0, 0

    def summary(self) -> str:
        count, size = self.held()
        return f"the cache holds {count:,} of {self.size:,} samples, in {size / _MB:,.1f} MB at {self.path}"

    def _open(self) -> None:
        """In each process, since a lock belongs to the open file, which a forked process shares."""
        self.__del__()
        self._pid, self._writing, self._file = os.getpid(), threading.Lock(), None
        self._mapping, self._view = None, memoryview(b"")
        try:
            self._entry.hold()
            self._file = open_file(self.path / "records")
        except OSError as error:
            self._shared[1], self._retry_at = 1, float("inf")
            _log.warning("%s: no samples are cached, since %s. Free space, or set --cache-dir.", self.name, error)

    def _own_file(self) -> IO[bytes]:
        if self._pid != os.getpid():
            self._open()
        if self._file is None:
            raise FileNotFoundError
        return self._file

    def _look_up(self, index: int) -> tuple[int, ...]:
        if not 0 <= index < self.size:
            raise IndexError(f"The store has {self.size} samples, and no sample {index}.")
        entry = os.pread(self._own_file().fileno(), _ENTRY.size, index * _ENTRY.size)
        return _ENTRY.unpack(entry.ljust(_ENTRY.size, b"\0"))

    def _seed_of(self, index: int, stamp: bytes) -> int:
        return xxh3_64_intdigest(stamp, self._seed + int(index))

    def _record(self, offset: int, length: int) -> memoryview | None:
        descriptor = self._own_file().fileno()
        if offset + length > (size := os.lseek(descriptor, 0, os.SEEK_END)):  # To read past the end is a SIGBUS.
            return None
        if self._mapping is None or offset + length > len(self._view):
            self._mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
            self._view, self._read = memoryview(self._mapping), 0
        self._read += length
        if self._read > _MAPPED_BYTES and len(self._view) > _MAPPED_BYTES:
            self._mapping.madvise(mmap.MADV_DONTNEED)
            self._read = 0
        return self._view[offset : offset + length]

    @staticmethod
    def _append(descriptor: int, pieces: Sequence[Piece], offset: int, end: int) -> None:
        try:
            for piece in pieces:
                rest = memoryview(piece)
                while rest.nbytes:
                    offset += (written := os.pwrite(descriptor, rest, offset))
                    rest = rest.cast("B")[written:]
            if os.lseek(descriptor, 0, os.SEEK_END) < offset:  # The record is empty.
                os.ftruncate(descriptor, offset)
        except OSError:
            os.ftruncate(descriptor, end)
            raise

    def _count_one(self) -> None:
        self._shared[0] = count = self._shared[0] + 1
        if count == self.size or (self.size >= _LOGGED_IN_QUARTERS and 4 * count % self.size < 4):
            _log.info("%s: %s.", self.name, self.summary())

    def _stop(self, limit: str) -> None:
        self._retry_at = max(self._retry_at, time.monotonic() + _RETRY_SECONDS)
        if not self._shared[1]:
            self._shared[1] = 1
            _log.warning("%s: %s, and keeps those. It takes no more, since %s.", self.name, self.summary(), limit)

    def _entries(self, file: IO[bytes]) -> Iterator[tuple[int, NDArray[np.uint64]]]:
        """The table in blocks, each with its place in the file."""
        for first in range(0, self.size, _ENTRIES_READ):
            place, size = first * _ENTRY.size, min(_ENTRIES_READ, self.size - first) * _ENTRY.size
            block = os.pread(file.fileno(), size, place)
            if len(block) < size:
                return
            yield place, np.frombuffer(block, "<u8").reshape(-1, 4)

    def _count(self, file: IO[bytes]) -> tuple[int, int]:
        count, size, end = 0, 0, os.fstat(file.fileno()).st_size
        for _, block in self._entries(file):
            lengths = block[(block[:, 0] > 0) & (block[:, 0] + block[:, 1] <= end), 1]
            count, size = count + len(lengths), size + int(lengths.sum())
        return count, size

    def _cut_back(self, most_mb: float | None) -> None:
        """With no other user: drops what a lower bound has no room for, or all if much of it has been replaced."""
        with (self.path / "records").open("r+b", buffering=0) as file:
            (count, live), size = self._count(file), os.fstat(file.fileno()).st_size
            end = size if most_mb is None else min(size, int(most_mb * _MB))
            if end < self._start or size - self._start - live - count * ALIGNMENT > _MOST_DEAD * size:
                end = 0
            file.truncate(end)
            for place, block in self._entries(file):
                if (is_lost := block[:, 0] + block[:, 1] > end).any():
                    os.pwrite(file.fileno(), (block * ~is_lost[:, None]).astype("<u8").tobytes(), place)
            self._entry.claimed = end


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
