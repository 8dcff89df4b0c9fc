"""Requests to one server. Every failure of the network or of HTTP becomes a `BatchwireError` here."""

import json
import multiprocessing.context
import os
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import httpx

from batchwire.errors import AuthError, BatchwireError, ProtocolError, SettingsError, UnavailableError
from batchwire.transport.certificates import distrust
from batchwire.transport.refusals import Silence, foreign_refusal, own_refusal, with_retry_after
from batchwire.transport.socket import Interrupt, send
from batchwire.wire.frames import MEDIA_TYPE

_SESSIONS = "/v1/sessions"
_MAX_JSON_BYTES = 2**28
_MAX_PROBLEM_BYTES = 2**20


class Connection:
    """The address and the credentials of one server. Each request opens a socket of its own."""

    _is_right_url = False  # A batchwire server has answered there. `reached` is true after a proxy's answer too.

    def __init__(
        self, url: str, *, token: str | None = None, ca: str | os.PathLike[str] | None = None, timeout: float = 30
    ) -> None:
        self.url = _checked_url(url)
        self.timeout = timeout
        self.reached = False
        self._token, self._ca = token, ca
        self._tls: ssl.SSLContext | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A pickle may end up in a checkpoint, so the token goes only to a process that is being started.
        token = self._token if multiprocessing.context.get_spawning_popen() is not None else None
        return {**vars(self), "_tls": None, "_token": token}

    def __deepcopy__(self, memo: object) -> "Connection":
        return self

    def json(
        self,
        method: str,
        path: str,
        params: dict[str, Any] | None = None,
        timeout: float | None = None,
        body: Any = None,
    ) -> Any:
        options: dict[str, Any] = {"params": params} | ({} if body is None else {"content": json.dumps(body)})
        with self._request(method, path, "application/json", timeout or self.timeout, **options) as response:
            data = _read(response, _MAX_JSON_BYTES)
        try:
            return json.loads(data or b"null")
        except ValueError:
            raise UnavailableError(f"The answer from {self.url} was cut, or is not JSON.") from None

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for connections that could stand in for each other."""
        return self.url, self._token, self._ca and os.fspath(self._ca)

    @contextmanager
    def stream(
        self, body: dict[str, Any], interrupt: Interrupt, path: str = _SESSIONS
    ) -> Iterator[Callable[[memoryview], int]]:
        """Opens a stream of frames, and yields its `readinto`."""
        body = {**body, "heartbeat": min(max(self.timeout / 4, 0.05), 5)}
        options: dict[str, Any] = {
            "content": json.dumps(body, separators=(",", ":")),  # As ASCII, which can hold an undecodable path.
            "extensions": {"interrupt": interrupt, "bulk": path == _SESSIONS and body.get("stop") != 0},
        }
        with self._request("POST", path, MEDIA_TYPE, self.timeout, **options) as response:
            yield response.extensions["readinto"]

    @contextmanager
    def _request(self, method: str, path: str, accept: str, timeout: float, **options: Any) -> Iterator[httpx.Response]:
        headers = {"Accept": accept, "Accept-Encoding": "identity", "Connection": "close", "User-Agent": "batchwire"}
        if "content" in options:
            headers["Content-Type"] = "application/json"
        if token := (self._token or os.environ.get("BATCHWIRE_TOKEN", "")).strip():
            if not token.isascii() or not token.isprintable():
                raise SettingsError("The token must be printable ASCII.")
            headers["Authorization"] = f"Bearer {token}"
        request = httpx.Request(method, self.url + path, headers=headers, **options)
        answered = False
        try:
            with closing(send(request, self._tls_context(), timeout)) as response:
                self.reached = answered = True
                if not response.is_success or (
                    response.status_code != 204 and not response.headers.get("content-type", "").startswith(accept)
                ):
                    raise self._refusal(response)
                self._is_right_url = True
                yield response
        except BatchwireError:
            raise
        except ssl.SSLCertVerificationError as error:
            raise AuthError(distrust(self.url, error)) from None
        except OSError as error:
            what = f"The connection to {self.url} failed" if answered else f"Cannot reach {self.url}"
            hung_up = isinstance(error, ConnectionError) and not isinstance(error, ConnectionRefusedError)
            hint = " If the server has TLS, use https://." * (hung_up and not self.reached and self._tls is None)
            kind = Silence if isinstance(error, TimeoutError) and error.errno is None else UnavailableError
            raise kind(f"{what}: {error.strerror or error}.{hint}") from None

    def _tls_context(self) -> ssl.SSLContext | None:
        if self._tls is None and self.url.startswith("https:"):
            ca = self._ca or os.environ.get("BATCHWIRE_CA")
            try:
                self._tls = ssl.create_default_context(cafile=ca) if ca else httpx.create_ssl_context()
            except OSError as error:
                raise SettingsError(f"Cannot load the certificate authority from {ca}: {error}") from None
        return self._tls

    def _refusal(self, response: httpx.Response) -> BatchwireError:
        error = None
        if response.headers.get("content-type", "").startswith("application/json"):
            error = own_refusal(self.url, _read(response, _MAX_PROBLEM_BYTES))
        self._is_right_url |= error is not None
        return with_retry_after(error or foreign_refusal(self.url, response, self._is_right_url), response.headers)


def connect(urls: str | Sequence[str], **options: Any) -> list[Connection]:
    """One for each server. Nothing is sent yet."""
    listed: Sequence[Any] = urls if isinstance(urls, list | tuple) else [urls]
    connections = [Connection(url, **options) for url in listed]
    if not connections or len({one.url for one in connections}) < len(connections):
        raise SettingsError(f"url must name at least one server, and each only once, not {urls!r}.")
    return connections


def _read(response: httpx.Response, limit: int) -> bytes:
    data = bytearray()
    for part in response.iter_raw():
        data += part
        if len(data) > limit:
            raise ProtocolError(f"The server's answer is longer than the limit of {limit:,} bytes.")
    return bytes(data)


def _checked_url(url: str) -> str:
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, TypeError):
        parsed = httpx.URL()
    if parsed.userinfo or parsed.query:
        raise SettingsError("The URL cannot hold a password or a query. Pass token=, or set BATCHWIRE_TOKEN.")
    if parsed.scheme not in ("http", "https") or not parsed.host or not 0 <= (parsed.port or 0) <= 65_535:
        raise SettingsError(f"url must look like http://cpu-box:8470, not {url!r}.")
    return str(parsed.copy_with(fragment=None)).rstrip("/")
