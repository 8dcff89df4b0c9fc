"""The folder of one store of samples: its claim on the cache's space, and the removal of those that it replaces."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from batchwire_server.caching.folder import MARKER, SAMPLES, folders, hold, make_room, remove
from batchwire_server.sampling.keys import digest

_GRANT_BYTES = 2**26  # The most that is claimed ahead of need. Each claim lists the whole cache.
_LOCK_SECONDS = 2.0  # A process that holds a lock for longer has been stopped, and must not stop the others.


def open_file(path: Path) -> IO[bytes]:
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)


@contextmanager
def locked(file: IO[bytes]) -> Iterator[None]:
    """An exclusive lock between processes, each of which must have opened the file itself."""
    deadline, pause = time.monotonic() + _LOCK_SECONDS, 1e-4
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError("another process has not let go of its lock") from None
            time.sleep(pause := min(2 * pause, 0.005))
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


class Entry:
    """A store's folder. Its marker holds the bytes that it has claimed, and the store grows only within those."""

    def __init__(self, cache_dir: Path, key: str, origin: str) -> None:
        self._cache_dir, self.path = cache_dir, cache_dir.absolute() / SAMPLES / f"of-{key[:20]}"
        self._tag = f"origin-{digest(origin.encode(errors='replace'))}"
        self._marker: IO[bytes] | None = None

    def __del__(self) -> None:
        if self._marker is not None:
            self._marker.close()

    def hold(self) -> None:
        """Makes the folder if need be, and marks it as in use."""
        while True:
            self.__del__()
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # Another process is removing the folder.
                self._marker = open_file(self.path / MARKER)
                if hold(self._marker):
                    (self.path / self._tag).touch()
                    return

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Whether no process is using the folder. If so, none can begin to within the block."""
        with ExitStack() as stack:
            try:
                self._marker = stack.enter_context((self.path / MARKER).open("r+b", buffering=0))
                fcntl.flock(self._marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_alone = os.fstat(self._marker.fileno()).st_nlink > 0
            except OSError:
                is_alone = False
            yield is_alone

    def replace_earlier(self) -> None:
        """Takes this origin's tag off other stores. One with no tag left goes, now or once it is no longer in use."""
        for other in folders(self._cache_dir.absolute(), SAMPLES):
            if other != self.path:
                with suppress(OSError):
                    (other / self._tag).unlink()
        self._remove_untagged()

    def _remove_untagged(self) -> None:
        for other in folders(self._cache_dir.absolute(), SAMPLES):
            if not any(other.glob("origin-*")):
                remove(other, other / MARKER)

    @property
    def claimed(self) -> int:
        assert self._marker is not None
        text = os.pread(self._marker.fileno(), 32, 0).strip()
        return int(text) if text.isdigit() else 0

    @claimed.setter
    def claimed(self, size: int) -> None:
        assert self._marker is not None
        os.pwrite(self._marker.fileno(), b"%32d" % size, 0)

    def claim(self, size: int) -> str | None:
        """Lets the store grow to this size, or says why it cannot."""
        if size <= (claimed := self.claimed):
            return None
        with open_file(self.path.parent / "claims.lock") as lock, locked(lock):
            self._remove_untagged()
            room, limit = make_room(self._cache_dir, size - claimed)
            if room < size - claimed:
                return limit
            self.claimed = min(size + min(size // 16, _GRANT_BYTES), claimed + room)
        return None
