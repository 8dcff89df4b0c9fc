"""Any store that fsspec or one of its plug-ins reaches."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from datetime import datetime
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.sources.storage.stores import base
from batchwire_server.sources.storage.stores.base import Changed, Entry, Failure, Gone, Passing, Result, Sink, Store
from batchwire_server.sources.storage.urls import scrubbed, shown

_PIECE_BYTES = 16 * 2**20
_READ_STALLS, _LISTING_STALLS = 4, 40  # A plug-in shows no progress, so a whole call gets this many times as long.
# What plug-ins call a file's version, the surest first.
_VERSIONS = ("generation", "ETag", "etag", "blob_id", "CRC", "mtime", "modify", "last_modified", "created")

# By process, since a forked one can neither use its parent's connections nor let them be collected, which closes them.
_systems: dict[tuple[int, str], tuple[Any, Any]] = {}


def require_plug_ins(source: str) -> None:
    """Raises unless each protocol of a URL has its plug-in."""
    import fsspec

    for protocol in re.findall(r"(?:^|::)([A-Za-z][A-Za-z0-9+.-]+)(?=://|::)", shown(source)):
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            advice = "Install s3fs: pip install 'batchwire[s3]'" if protocol in ("s3", "s3a") else str(error)
            raise SettingsError(f"{protocol}:// needs a plug-in that is missing. {advice.rstrip('.')}.") from None
        except ValueError:
            raise SettingsError(
                f"No installed fsspec plug-in reads {protocol}://. Check the spelling, or install the store's plug-in."
            ) from None


class PlugInStore(Store):
    """A store behind fsspec's common calls. They cannot tie a read to a version, so it is looked up after each."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        require_plug_ins(source)
        self.path = ""
        base.retried(f"open {shown(source)}", lambda: self._call(lambda _: None))
        first, chained, rest = shown(source).partition("::")
        if "://" not in first:  # A wrapper, such as simplecache::s3://..., has the paths of what it wraps.
            first, chained, rest = shown(source), "", ""
        # A plug-in drops a URL's host from its paths, or keeps it.
        tail = self.path.strip("/")
        self._head = first.rstrip("/").removesuffix(tail) if tail in first else first.partition("://")[0] + "://"
        self._head += "" if self._head.endswith("/") else "/"
        self._tail = chained + rest

    def url(self, path: str) -> str:
        return self._head + shown(f"any://{path.lstrip('/')}").removeprefix("any://") + self._tail

    def stat(self, path: str) -> Entry | None:
        info = self._look(path, lambda system: system.info(path) if path.strip("/") else None)
        return _entry(path, info) if info and info["type"] != "directory" else None

    def entries(self, folder: str, stem: str, deep: bool) -> Iterable[Entry]:
        def look(system: Any) -> list[Entry]:
            root = folder.rstrip("/") or folder
            infos = system.find(root, detail=True).values() if deep else system.ls(root, detail=True)
            # A link's own size and time are not those of its file.
            infos = [system.info(info["name"]) if info["type"] == "link" else info for info in infos]
            return [_entry(info["name"].rstrip("/") + "/" * (info["type"] == "directory"), info) for info in infos]

        return self._look(folder, look) or []

    def fetch(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        def read(system: Any) -> bytes:
            try:
                piece: bytes = system.cat_file(entry.path, start=start, end=min(stop, start + _PIECE_BYTES))
            finally:  # A changed file may be why the read failed.
                system.invalidate_cache()
                info = system.info(entry.path)
                key = entry.version.partition("=")[0]
                if info["size"] != entry.size or _version(info, [key]) not in ("", entry.version):
                    raise Changed
            if len(piece) > stop - start:
                raise Failure("its plug-in does not read parts of a file")
            return piece

        if (piece := self._call(read)) is None:
            raise Gone
        sink(piece)

    def _look(self, path: str, look: Callable[[Any], Result]) -> Result | None:
        def afresh(system: Any) -> Result:
            system.invalidate_cache()
            return look(system)

        return base.retried(f"list {self.url(path)}", lambda: self._call(afresh, _LISTING_STALLS))

    def _call(self, call: Callable[[Any], Result], stalls: int = _READ_STALLS) -> Result | None:
        """`None` for a missing file. It runs in a thread that can be left behind, since a plug-in may wait for ever."""
        import fsspec

        outcome: Future[Result] = Future()
        key = os.getpid(), self.source

        def run() -> None:
            try:
                if key not in _systems or not self.path:
                    system, self.path = fsspec.core.url_to_fs(self.source, skip_instance_cache=True)
                    # Those that are not asynchronous have one connection or one open archive.
                    _systems[key] = system, nullcontext() if system.async_impl else threading.Lock()
                system, turn = _systems[key]
                with turn:
                    outcome.set_result(call(system))
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, name="batchwire-storage", daemon=True)
        thread.start()
        thread.join(stalls * base.STALL_SECONDS)
        error = outcome.exception() if outcome.done() else TimeoutError("the store did not answer in time")
        if error is None or isinstance(error, Failure):
            return outcome.result()
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return None
        _systems.pop(key, None)  # Its connection may be what broke.
        words = scrubbed(f"{type(error).__name__}: {error}", self.source, fsspec.config.conf)
        raise Passing(words) if _may_pass(error) else Failure(words)


def _may_pass(error: BaseException) -> bool:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status", "status_code", "code"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return isinstance(base.refusal(status), Passing)
    if isinstance(error, PermissionError | IsADirectoryError):
        return False
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return isinstance(error, OSError | EOFError) or re.search("Timeout|Connect|Payload|Transport", names) is not None


def _entry(path: str, info: dict[str, Any]) -> Entry:
    if info.get("size") is None and not path.endswith("/"):
        raise Failure("the store does not tell the sizes of files")
    return Entry(path, int(info.get("size") or 0), _version(info, _VERSIONS))


def _version(info: dict[str, Any], keys: Iterable[str]) -> str:
    for key in keys:
        if value := info.get(key):
            # A listing and a look-up of one file may spell the same version differently.
            return f"{key}=" + str(value.timestamp() if isinstance(value, datetime) else value).strip('"')
    return ""


def _forget_loop() -> None:
    """fsspec's loop runs in a thread, which a fork does not copy. Its earlier releases do not notice."""
    if module := sys.modules.get("fsspec.asyn"):
        module.reset_lock()


os.register_at_fork(after_in_child=_forget_loop)
