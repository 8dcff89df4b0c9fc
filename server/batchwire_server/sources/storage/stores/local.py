"""Files on this machine."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from batchwire_server.sources.storage.stores.base import Changed, Entry, Failure, Gone, Sink, StorageError, Store

_PIECE_BYTES = 64 * 2**20


class LocalStore(Store):
    """The file system, where a file's version is the time of its last change."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.path = os.path.expanduser(source)
        self._folder = os.getcwd() if not os.path.isabs(self.path) else ""  # User code may move on from it.

    def url(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Entry | None:
        with suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                return Entry(path, status.st_size, str(status.st_mtime_ns))
        return None

    def entries(self, folder: str, stem: str, deep: bool) -> Iterable[Entry]:
        try:
            names = os.listdir(folder or ".")
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise StorageError(f"Cannot list {folder}: {error.strerror}.") from None
        for name in names:
            entry = self.stat(folder + name) or Entry(f"{folder}{name}/")
            yield from self.entries(entry.path, "", deep) if deep and entry.path.endswith("/") else [entry]

    def fetch(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        try:
            with open(os.path.join(self._folder, entry.path), "rb", buffering=0) as file:
                piece = os.pread(file.fileno(), min(stop - start, _PIECE_BYTES), start)
                status = os.fstat(file.fileno())  # After the read, so that a write during it shows.
        except FileNotFoundError:
            raise Gone from None
        except OSError as error:
            raise Failure(error.strerror) from None
        if status.st_size != entry.size or entry.version not in ("", str(status.st_mtime_ns)):
            raise Changed
        sink(piece)
