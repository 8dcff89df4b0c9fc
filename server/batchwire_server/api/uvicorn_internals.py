"""All use of uvicorn's internals: bounds on a request's head, sends with no copy, and a quick shutdown."""

import asyncio
import json
import socket
from contextlib import suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from batchwire_server.api.outlet import Outlet
from batchwire_server.sessions.memory.unread import UnreadAnswers

_EXTENSION = "batchwire.direct"
_HEAD_BYTES = 2**20
_HEAD_SECONDS = 60
# The kernel queues 4 MB for each trainer that is not reading. Past this many connections, further ones get less.
_CROWD, _CROWDED_UNSENT_BYTES = 16, 256 * 1024
_PIECE_BYTES = 256 * 1024  # Of a whole answer, that the transport is given at a time.

_PROBLEM = json.dumps({"code": "limit", "message": "The request's line and headers are past the limit of 1 MB."})
_TOO_LARGE = (
    "HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\nconnection: close\r\n"
    f"content-length: {len(_PROBLEM)}\r\n\r\n{_PROBLEM}"
).encode()


class Server(uvicorn.Server):
    """A uvicorn server that stops at once."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # A stream may last for hours, and its trainer goes on from its cursor anyway, so none is waited for.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


class _Http(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with three additions.

    It bounds a request's line and headers, which uvicorn does not, and which are read before any token is. It gives
    each request an `Outlet`, since uvicorn would copy a whole chunk and keep that until the trainer reads it. And it
    sends any other large answer in pieces.
    """

    head_seconds: float
    unread: UnreadAnswers
    _deadline: asyncio.TimerHandle | None = None  # Set while a head is due.
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app = partial(_in_pieces, self.app, self.unread, transport)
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
        self.scope["extensions"] = {**self.scope.get("extensions", {}), _EXTENSION: {"open": self._outlet}}
        super().on_headers_complete()

    def _await_head(self) -> None:
        if self._deadline is None:
            self._head_bytes = 0
            self._deadline = self.loop.call_later(self.head_seconds, self.transport.abort)

    def _end_head(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def eof_received(self) -> None:
        # A graceful close would first wait to send what is buffered, and hold its memory, for a trainer that has gone.
        if self.cycle is not None and not self.cycle.response_complete:
            self.transport.abort()

    def _outlet(self) -> Outlet:
        if len(self.connections) > _CROWD and not self.transport.is_closing():
            with suppress(OSError, AttributeError):  # Not every system has it.
                own = self.transport.get_extra_info("socket")
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _CROWDED_UNSENT_BYTES)
        return Outlet(self.transport, self.flow.drain, is_plain=self.scheme == "http")


async def _in_pieces(
    app: ASGIApp, unread: UnreadAnswers, transport: asyncio.Transport, scope: Scope, receive: Receive, send: Send
) -> None:
    """Given a whole answer, a TLS transport keeps two copies of it, and reports neither as buffered."""

    async def send_pieces(message: Message) -> None:
        if len(body := message.get("body", b"")) <= _PIECE_BYTES:
            return await send(message)
        with unread.sending(transport, len(body)):
            for start in range(0, len(body), _PIECE_BYTES):
                await asyncio.sleep(0)
                has_more = start + _PIECE_BYTES < len(body) or message.get("more_body", False)
                await send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": has_more})

    await app(scope, receive, send_pieces)


def open_outlet(scope: Scope) -> Outlet:
    """For a response that has no Content-Length, so that uvicorn has made it chunked."""
    outlet: Outlet = scope["extensions"][_EXTENSION]["open"]()
    return outlet


def http_protocol(session_timeout: float, unread: UnreadAnswers) -> type[asyncio.Protocol]:
    """For uvicorn's `http` option."""
    return type("Http", (_Http,), {"head_seconds": min(_HEAD_SECONDS, session_timeout), "unread": unread})
