"""Copies of remote files in the cache folder, for the sources that read a disk."""

import hashlib
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from batchwire.errors import SettingsError
from batchwire_server.caching.folder import FETCHED, MARKER, hold, remove
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.sources.storage.urls import shown

_THREADS = 16

_log = logging.getLogger("batchwire")


def listing_stamp(files: Sequence[StoredFile]) -> str:
    """Differs whenever the files may. So it is never the same twice where the store tells no versions."""
    digest = hashlib.sha256(b"" if all(file.version or not file.size for file in files) else os.urandom(16))
    for file in files:
        digest.update(repr((file.name, file.size, file.version)).encode())
    return digest.hexdigest()


class Fetched:
    """One source's files, each under its name in `folder`. They stay there for as long as this object lives."""

    def __init__(self, source: str, files: Sequence[StoredFile], cache_dir: Path) -> None:
        self._marker: IO[bytes] | None = None
        for file in files:
            if {"", ".", ".."} & set(file.name.split("/")):
                raise SettingsError(f"{file.url} has a name that no file on a disk can have. Rename it.")
        key = hashlib.sha256(os.fsencode(source)).hexdigest()[:20]
        self._entry = cache_dir.absolute() / FETCHED / f"{key}-{listing_stamp(files)[:20]}"
        self.folder = self._entry / "files"
        self._url = files[0].url.partition("::")[0].removesuffix(files[0].name).rstrip("/")
        try:
            self._hold(sum(file.size for file in files))
            # A changed source replaces its copy, so the cache does not grow with every edit.
            for earlier in self._entry.parent.glob(f"{key}-*"):
                if earlier != self._entry:
                    remove(earlier, earlier / MARKER)
            if self._missing(files):
                with FileLock(self._entry / "lock"):
                    self._fetch(source, self._missing(files))
        except OSError as error:
            raise SettingsError(
                f"Cannot write the cache in {cache_dir}: {error}. Free space, or set --cache-dir."
            ) from None

    def __del__(self) -> None:
        if self._marker is not None:
            self._marker.close()

    def discard(self) -> None:
        """Removes the copies, unless another process is using them."""
        self.__del__()
        remove(self._entry, self._entry / MARKER)

    def with_urls(self, text: str) -> str:
        """A message about the copies, made one about the files that they are copies of."""
        return text.replace(str(self.folder), self._url)

    @contextmanager
    def naming_urls(self) -> Iterator[None]:
        try:
            yield
        except SettingsError as error:
            raise type(error)(self.with_urls(str(error))) from None

    def _hold(self, size: int) -> None:
        while self._marker is None or not hold(self._marker):
            self.__del__()
            self._marker = None
            self._entry.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # Another process is removing the folder.
                self._marker = os.fdopen(os.open(self._entry / MARKER, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        os.pwrite(self._marker.fileno(), str(size).encode(), 0)

    def _missing(self, files: Sequence[StoredFile]) -> list[StoredFile]:
        def is_there(file: StoredFile) -> bool:
            try:
                return os.stat(f"{self.folder}/{file.name}").st_size == file.size
            except FileNotFoundError:
                return False

        return [file for file in files if not is_there(file)]

    def _fetch(self, source: str, files: Sequence[StoredFile]) -> None:
        def fetch_some(thread: int) -> None:
            partial = self._entry / f"{thread}.partial"
            try:
                while not stopped.is_set() and (file := next(remaining, None)):
                    with partial.open("wb") as copy:
                        file.copy(copy.write, 0, file.size)
                        copy.flush()
                        os.fsync(copy.fileno())
                    (path := self.folder / file.name).parent.mkdir(parents=True, exist_ok=True)
                    partial.replace(path)
            except BaseException:
                stopped.set()
                raise

        remaining, stopped = iter(files), threading.Event()
        if files:
            _log.info("Fetching %s (%s MB).", shown(source), f"{sum(file.size for file in files) / 1e6:,.1f}")
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(fetch_some, range(min(_THREADS, len(files)))))
