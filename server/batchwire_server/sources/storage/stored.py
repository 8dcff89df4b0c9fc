"""A file as it was listed, and the reading of its bytes."""

import hashlib
import io
import os
import socket
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from batchwire_server.sources.storage.stores.base import Entry, Passing, Sink, Store, retried
from batchwire_server.sources.storage.stores.local import LocalStore

_FIRST_BLOCK, _LARGEST_BLOCK = 2**16, 4 * 2**20
_LOCAL = LocalStore("/")


@dataclass(frozen=True, slots=True)
class StoredFile:
    """A file as it was listed. Threads and forked processes may share one."""

    url: str  # For messages. It holds no secret.
    name: str  # Without the folder that the source names.
    size: int
    version: str = ""  # Such as an ETag. It changes when the data moves, so it belongs in no state.
    store: Store = field(default=_LOCAL, repr=False, compare=False)
    path: str = field(default="", repr=False, compare=False)  # In the store's terms. Default: the URL.

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalStore)

    def read(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, or those up to the end. Raises `DataError` if the file has changed or stays away."""
        pieces: list[bytes] = []
        self.copy(pieces.append, start, stop)
        return b"".join(pieces)

    def copy(self, sink: Sink, start: int, stop: int) -> None:
        """Passes what `read` gives to `sink`, a piece at a time. After a cut, only the rest is asked for."""
        entry, at, stop = Entry(self.path or self.url, self.size, self.version), start, min(stop, self.size)

        def take(piece: bytes) -> None:
            nonlocal at
            sink(piece)
            at += len(piece)

        def attempt() -> None:
            while (before := at) < stop:
                self.store.fetch(entry, at, stop, take)
                if at == before:
                    raise Passing("the store sent no bytes")

        retried(f"read {self.url}", attempt, lambda: at - start)

    def open(self) -> BinaryIO:
        """A seekable file that reads ahead, for going through all of it. It raises as `read` does."""
        return io.BufferedReader(_Blocks(self), _FIRST_BLOCK)


def versions_of(files: Sequence[StoredFile]) -> tuple[str, str]:
    """Digests of where the files are, and of their versions. Copies elsewhere have versions of their own."""
    places, versions, host = hashlib.sha256(), hashlib.sha256(), socket.gethostname()
    for file in files:
        if not file.url.startswith("memory://"):  # Each process writes its own.
            places.update(os.fsencode(host + os.path.abspath(file.url) if file.is_local else file.url))
            versions.update(f"{file.version}\n".encode(errors="replace"))
    return places.hexdigest()[:16], versions.hexdigest()[:16]


class _Blocks(io.RawIOBase):
    """A stored file, fetched in blocks that grow with what has been read in a row. So a glance at it costs little."""

    def __init__(self, file: StoredFile) -> None:
        self.name, self._file = file.url, file
        self._at = self._block_start = self._run_start = 0
        self._block = memoryview(b"")
        self._next: Future[bytes] | None = None  # What follows the block.
        self._thread = ThreadPoolExecutor(1, "batchwire-read-ahead")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._file.size)[whence]) < 0:
            raise OSError(22, "Invalid argument")
        self._at = at
        return at

    def readall(self) -> bytes:
        return b"".join(iter(lambda: bytes(self._take(self._file.size)), b""))

    def readinto(self, buffer: Any) -> int:
        piece = self._take(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)  # It waits, since a fork may follow.
        self._block, self._next = memoryview(b""), None
        super().close()

    def _take(self, most: int) -> memoryview:
        while self._at < self._file.size and not 0 <= self._at - self._block_start < len(self._block):
            self._advance(most)
        piece = self._block[self._at - self._block_start :][:most] if self._at < self._file.size else memoryview(b"")
        self._at += len(piece)
        return piece

    def _advance(self, wanted: int) -> None:
        ahead, self._next = self._next, None
        start = self._block_start + len(self._block)
        # A short skip, as over a tar member's padding, still counts as reading on.
        if not 0 <= self._at - start < (_LARGEST_BLOCK if ahead else _FIRST_BLOCK):
            ahead, start, self._run_start = None, self._at, self._at
        size = max(wanted, min(max(start - self._run_start, _FIRST_BLOCK), _LARGEST_BLOCK))
        block = ahead.result() if ahead else self._file.read(start, start + size)
        self._block, self._block_start = memoryview(block), start
        stop = start + len(block)
        if start - self._run_start >= _LARGEST_BLOCK // 2 and stop < self._file.size and not self._file.is_local:
            self._next = self._thread.submit(self._file.read, stop, stop + _LARGEST_BLOCK)
