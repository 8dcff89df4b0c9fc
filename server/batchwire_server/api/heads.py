"""Bounds on what comes before a request's body. uvicorn has none, and this part is read before any token is."""

import asyncio
import json

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from batchwire_server.config.server import ServerSettings

_HEAD_BYTES = 2**20
_HEAD_SECONDS = 60

_PROBLEM = json.dumps({"code": "limit", "message": "The request's line and headers are past the limit of 1 MB."})
_TOO_LARGE = (
    "HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\nconnection: close\r\n"
    f"content-length: {len(_PROBLEM)}\r\n\r\n{_PROBLEM}"
).encode()


def bounded_http(settings: ServerSettings) -> type[asyncio.Protocol]:
    """For uvicorn's `http` option."""
    patience = min(_HEAD_SECONDS, settings.session_timeout)

    class BoundedHttp(HttpToolsProtocol):
        _deadline: asyncio.TimerHandle | None = None  # Set while a head is due.
        _head_bytes = 0

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_head()

        def connection_lost(self, exc: Exception | None) -> None:
            self._end_head()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self._await_head()
            super().data_received(data)
            if self._deadline is not None:
                self._head_bytes += len(data)
                if self._head_bytes > _HEAD_BYTES and not self.transport.is_closing():
                    self.transport.write(_TOO_LARGE)
                    self.transport.close()

        def on_message_begin(self) -> None:
            self._await_head()
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            self._end_head()
            super().on_headers_complete()

        def _await_head(self) -> None:
            if self._deadline is None:
                self._head_bytes = 0
                self._deadline = self.loop.call_later(patience, self.transport.abort)

        def _end_head(self) -> None:
            if self._deadline is not None:
                self._deadline.cancel()
                self._deadline = None

    return BoundedHttp
