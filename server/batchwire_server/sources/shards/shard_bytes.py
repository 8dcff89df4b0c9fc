"""The bytes of a shard during one read, and the telling of damage from a failure to fetch them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Literal

from batchwire.errors import SettingsError
from batchwire_server.pipeline.streams.sharded import DamagedShard
from batchwire_server.sources.storage.stored import StoredFile

# The format, encoding, dialect and columns each take a look at the top of a file, which is fetched only once.
_TOP_BYTES = 32 * 2**20


class ShardBytes:
    """A shard as a `StreamedFile`, for one thread."""

    def __init__(self, stored: StoredFile) -> None:
        self.stored, self.name, self.size = stored, PurePosixPath(stored.name).name, stored.size
        self.fault: Exception | None = None
        self._top = bytearray()
        self._file: BinaryIO | None = None

    def __str__(self) -> str:
        return self.stored.url

    def read(self, start: int, stop: int, *, onward: bool = False) -> bytes:
        """These bytes, or those up to the end. `onward` says that the next ones will be wanted too."""
        stop = min(stop, self.size)
        known = bytes(self._top[start:stop])
        if (at := start + len(known)) >= stop:
            return known
        try:
            if onward:
                self._file = self._file or self.stored.open()
                self._file.seek(at)
                rest = self._file.read(stop - at)
            else:
                rest = self.stored.read(at, stop)
        except Exception as error:
            self.fault = error
            raise
        if at == len(self._top) < _TOP_BYTES:
            self._top += rest
        return known + rest

    def open(self, mode: Literal["rb"] = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Onward(self), 2**16)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._top = None, bytearray()


class _Onward(io.RawIOBase):
    """One pass over a shard."""

    def __init__(self, data: ShardBytes) -> None:
        self._data, self._at = data, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        piece = self._data.read(self._at, self._at + len(buffer), onward=True)
        buffer[: len(piece)] = piece
        self._at += len(piece)
        return len(piece)


@contextmanager
def reading(stored: StoredFile) -> Iterator[ShardBytes]:
    """Raises a reader's complaint as `DamagedShard`, unless a fetch failed, whatever a library has made of that."""
    data = ShardBytes(stored)
    try:
        yield data
    except Exception as error:
        if data.fault is None and isinstance(error, SettingsError):
            raise DamagedShard(str(error)) from None
        raise data.fault or error from None
    finally:
        data.close()
    if data.fault is not None:
        raise data.fault
