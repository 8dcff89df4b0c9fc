"""S3, and the stores that speak its protocol.

s3fs finds the settings and the credentials. The requests are made here, since its own reads are not tied to a version,
begin again after a cut, and retry for longer than a worker may take.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from functools import cache
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.sources.storage.stores import base
from batchwire_server.sources.storage.stores.base import Changed, Entry, Failure, Gone, Passing, Result, Sink, Store
from batchwire_server.sources.storage.stores.plug_ins import require_plug_ins
from batchwire_server.sources.storage.urls import scrubbed, shown

_CONNECTIONS = 64
_PIECE_BYTES = 2**20
_PASSING_CODES = ("RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded")
_NO_CREDENTIALS = (
    "no credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for a public "
    "bucket FSSPEC_S3_ANON=true"
)


class _Missing(Failure):
    """A key that the bucket does not hold."""


class S3Store(Store):
    """A bucket. Each response names the version that it is from, so no read takes a second request."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        require_plug_ins(source)
        if shown(source) != source:
            raise SettingsError(
                f"{shown(source)} was given with keys or a query in the URL, which S3 does not take. Leave them out, "
                "and set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, for another store than Amazon's, "
                "AWS_ENDPOINT_URL."
            )
        self._scheme, _, self.path = source.partition("://")
        if not (bucket := self.path.partition("/")[0]) or set(bucket) & set(self.wildcards):
            raise SettingsError(f"{source} names no single bucket. Write it as s3://bucket/folder/*.parquet.")

    def url(self, path: str) -> str:
        return f"{self._scheme}://{path}"

    def stat(self, path: str) -> Entry | None:
        async def head(system: Any) -> Entry:
            bucket, key, _ = system.split_path(path)
            answer = await system._call_s3("head_object", Bucket=bucket, Key=key)
            return Entry(path, answer["ContentLength"], _version(answer))

        def attempt() -> Entry | None:
            try:
                return self._call(head)
            except _Missing:
                return None

        return None if path.endswith("/") or "/" not in path else base.retried(f"find {self.url(path)}", attempt)

    def entries(self, folder: str, stem: str, deep: bool) -> Iterable[Entry]:
        more = {} if deep else {"Delimiter": "/"}

        async def next_page(system: Any) -> tuple[str, Any]:
            bucket = system.split_path(folder)[0]
            prefix = folder[len(bucket) + 1 :] + stem
            return bucket, await system._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **more)

        while True:
            bucket, page = base.retried(f"list {self.url(folder)}", lambda: self._call(next_page))
            yield from (Entry(f"{bucket}/{one['Prefix']}") for one in page.get("CommonPrefixes", ()))
            yield from (Entry(f"{bucket}/{one['Key']}", one["Size"], _version(one)) for one in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            more["ContinuationToken"] = page["NextContinuationToken"]

    def fetch(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        async def get(system: Any) -> None:
            bucket, key, _ = system.split_path(entry.path)
            answer = await system._call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}")
            try:
                whole = f"bytes 0-{answer['ContentLength'] - 1}/{answer['ContentLength']}"
                sent, _, size = answer.get("ContentRange", whole).partition("/")
                if size != str(entry.size) or entry.version not in ("", _version(answer)):
                    raise Changed
                if sent != f"bytes {start}-{stop - 1}":
                    raise Failure("the store sent another part of it than was asked for")
                while piece := await answer["Body"].read(_PIECE_BYTES):
                    sink(piece)
            finally:
                answer["Body"].close()

        try:
            self._call(get)
        except _Missing:
            raise Gone from None

    def _call(self, request: Callable[[Any], Awaitable[Result]]) -> Result:
        try:
            return _connections.run(request)
        except Failure:
            raise
        except Exception as error:
            raise _failure(error, self.source) from None


def _version(answer: dict[str, Any]) -> str:
    return str(answer.get("ETag", "")).removeprefix("W/").strip('"')


def _failure(error: Exception, source: str) -> Failure:
    import aiohttp
    import fsspec
    from botocore import exceptions, parsers

    if isinstance(cause := error.__cause__ or error, exceptions.ClientError):
        status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = str(cause.response.get("Error", {}).get("Code", ""))
        code = code if code.isalpha() else ""
        if status == 404:
            return Failure("there is no such bucket") if code == "NoSuchBucket" else _Missing("it does not exist")
        return Passing(f"the store answered {status} {code}") if code in _PASSING_CODES else base.refusal(status, code)
    if isinstance(error, exceptions.NoCredentialsError):
        return Failure(_NO_CREDENTIALS)
    if isinstance(error, parsers.ResponseParserError):  # Its text is the whole response.
        return Passing("the store's answer was not valid")
    words = scrubbed(f"{type(error).__name__}: {error}", source, fsspec.config.conf)
    in_transit = (exceptions.HTTPClientError, exceptions.ConnectionError, exceptions.IncompleteReadError)
    may_pass = isinstance(error, (*in_transit, aiohttp.ClientError, ConnectionError, TimeoutError))
    return Passing(words) if may_pass and "CERTIFICATE" not in words else Failure(words)


class _Connections:
    """This process's client, and the thread that runs it. Both end before a fork, and begin again when needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread, Any] | None = None
        self._requests = 0

    def run(self, request: Callable[[Any], Awaitable[Result]]) -> Result:
        async def call() -> Result:
            return await request(system)

        with self._lock:
            loop, _, system = self._running = self._running or self._start()
            self._requests += 1
        try:
            return asyncio.run_coroutine_threadsafe(call(), loop).result()
        finally:
            with self._lock:
                self._requests -= 1

    def close(self) -> None:
        """Does nothing while a request is under way."""
        with self._lock:
            if self._running is not None and not self._requests:
                (loop, thread, system), self._running = self._running, None
                _stop(loop, thread, system)

    def _start(self) -> tuple[asyncio.AbstractEventLoop, threading.Thread, Any]:
        system = _file_system()
        # Not the policy's loop: uvloop's cannot be used after a fork.
        loop = asyncio.SelectorEventLoop()
        thread = threading.Thread(target=loop.run_forever, name="batchwire-s3", daemon=True)
        thread.start()
        try:
            asyncio.run_coroutine_threadsafe(system.set_session(), loop).result()
        except BaseException:
            _stop(loop, thread, system)
            raise
        return loop, thread, system


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread, system: Any) -> None:
    async def close() -> None:
        if system._s3 is not None:
            await system._s3creator.__aexit__(None, None, None)
        await loop.shutdown_default_executor()

    try:
        asyncio.run_coroutine_threadsafe(close(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _file_system() -> Any:
    from aiobotocore.session import AioSession
    from s3fs import S3FileSystem

    system = S3FileSystem(asynchronous=True, skip_instance_cache=True)
    system.retries, system.read_timeout = 1, base.STALL_SECONDS
    own = {"retries": {"total_max_attempts": 1}, "max_pool_connections": _CONNECTIONS}
    system.config_kwargs = own | system.config_kwargs
    if system.session is None:
        system.session = AioSession(**system.kwargs)
        system.session.register_component("data_loader", _models())
        system.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_time)
    return system


@cache
def _models() -> Any:
    """botocore's descriptions of the API. Reading them is most of a new client's time, so a fork keeps them."""
    from botocore.loaders import create_loader

    return create_loader()


def _time(text: Any) -> Any:
    """botocore's own parser takes half the time of a long listing."""
    from botocore.utils import parse_timestamp

    try:
        return datetime.fromisoformat(text) if text.endswith("Z") else parse_timestamp(text)
    except (AttributeError, ValueError):
        return parse_timestamp(text)


_connections = _Connections()
_inherited: list[_Connections] = []  # Kept, since collecting a parent's client would close its connections.


def disconnect() -> None:
    """Ends this process's connections. The next request reads the settings and the credentials again."""
    _connections.close()


def _after_fork() -> None:
    global _connections
    _inherited.append(_connections)
    _connections = _Connections()


os.register_at_fork(before=disconnect, after_in_child=_after_fork)
atexit.register(disconnect)
