"""Files behind http:// and https://."""

import atexit
import html
import logging
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from urllib.parse import quote, unquote, urljoin

import httpx

from batchwire_server.sources.storage.stores import base
from batchwire_server.sources.storage.stores.base import Changed, Entry, Failure, Gone, Passing, Sink, Store
from batchwire_server.sources.storage.urls import scrubbed, shown

_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)["']""", re.IGNORECASE)
_LOOK_UPS = 16

_log = logging.getLogger("batchwire")
_asking = ContextVar("asking", default=False)


class WebStore(Store):
    """A web server. A folder is a page of links, which tells no sizes, so each file takes a request of its own."""

    wildcards = "*["

    def __init__(self, source: str) -> None:
        super().__init__(source)
        scheme, _, rest = shown(source).partition("://")
        host, _, path = rest.partition("/")
        self._origin, self.path, self._written = f"{scheme}://{host}", unquote(f"/{path}"), f"/{path}"
        user, _, query = re.split(f"(?:^|@)({re.escape(rest)})", source.partition("://")[2], maxsplit=1)
        name, _, password = user.partition(":")
        self._auth = (unquote(name), unquote(password)) if user else None
        self._query = query.partition("#")[0]

    def url(self, path: str) -> str:
        return self._origin + path

    def stat(self, path: str) -> Entry | None:
        def attempt() -> Entry | None:
            # Not HEAD, which a signed URL does not allow.
            with self._get(path, {"Range": "bytes=0-0"}, (404, 416)) as response:
                is_page = response.headers.get("Content-Type", "").startswith("text/html")
                if response.status_code == 404 or (is_page and response.url.path.endswith("/")):
                    return None
                if (size := 0 if response.status_code == 416 else _size(response)) is None:
                    raise Failure("the server does not tell its size. Download it, and serve the file")
                return Entry(path, size, _version(response))

        return None if path.endswith("/") else base.retried(f"find {self.url(path)}", attempt)

    def entries(self, folder: str, stem: str, deep: bool) -> Iterable[Entry]:
        def page() -> str:
            with self._get(folder, {}, (404,)) as response:
                return response.read().decode(errors="replace") if response.is_success else ""

        here = self._origin + quote(folder)
        links = (urljoin(here, html.unescape(link)) for link in _LINK.findall(base.retried(f"list {here}", page)))
        names = {unquote(link.removeprefix(here)) for link in links if link.startswith(here)}
        paths = [folder + name for name in names if name.startswith(stem) and re.fullmatch("[^/]+/?", name)]
        with ThreadPoolExecutor(_LOOK_UPS) as pool:
            found = list(pool.map(self.stat, paths))
        for path, entry in zip(paths, found, strict=True):
            if entry is not None:
                yield entry
            elif path.endswith("/"):
                yield from self.entries(path, "", deep) if deep else [Entry(path)]

    def fetch(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        with self._get(entry.path, {"Range": f"bytes={start}-{stop - 1}"}, (404, 410)) as response:
            if not response.is_success:
                raise Gone
            if (_size(response), _version(response)) != (entry.size, entry.version):
                raise Changed
            sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            if (at := int(sent[1]) if sent else 0) > start:
                raise Failure("the server sent another part of it than was asked for")
            if at < start:
                _warn_of_whole_files(self._origin)
            for piece in response.iter_raw():
                sink(piece[max(start - at, 0) : max(stop - at, 0)])
                # A response that is read to its end leaves its connection for the next.
                if (at := at + len(piece)) >= stop and not sent:
                    break

    @contextmanager
    def _get(self, path: str, headers: dict[str, str], expected: tuple[int, ...]) -> Iterator[httpx.Response]:
        # A signature covers the path as it was written.
        url = self._origin + (self._written if path == self.path else quote(path)) + self._query
        asking = _asking.set(True)
        try:
            client = _client(os.getpid())
            with client.stream("GET", url, headers=headers, auth=self._auth, timeout=base.STALL_SECONDS) as response:
                if not response.is_success and response.status_code not in expected:
                    raise base.refusal(response.status_code, httpx.codes.get_reason_phrase(response.status_code))
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            words = scrubbed(f"{type(error).__name__}: {error}", self.source)
            may_pass = isinstance(error, httpx.TransportError) and "CERTIFICATE" not in words
            raise Passing(words) if may_pass else Failure(words) from None
        finally:
            _asking.reset(asking)


@cache
def _client(process: int) -> httpx.Client:
    """One for each process. A parent's stays in the cache, since collecting it would close its connections."""
    logging.getLogger("httpx").addFilter(_is_not_ours)
    client = httpx.Client(follow_redirects=True, headers={"Accept-Encoding": "identity"})
    atexit.register(client.close)
    return client


def _is_not_ours(record: logging.LogRecord) -> bool:
    """httpx logs each request's whole URL and its answer, which shows once user code turns logging on."""
    return not _asking.get()


@cache
def _warn_of_whole_files(origin: str) -> None:
    _log.warning("%s ignores Range, so each read fetches a file from its start. Use a server that honours it.", origin)


def _size(response: httpx.Response) -> int | None:
    header = "Content-Range" if response.status_code == 206 else "Content-Length"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdigit() else None


def _version(response: httpx.Response) -> str:
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified", "")).removeprefix("W/")
