"""Sending a large chunk from the memory where it lies. uvicorn would copy it first, which costs as much as the send."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_EXTENSION = "batchwire.direct"

SendDirect = Callable[[bytes | memoryview], Awaitable[None]]


class DirectHttp(HttpToolsProtocol):
    def on_headers_complete(self) -> None:
        if self.scheme == "http":  # TLS makes a copy of its own.
            self.scope["extensions"] = {**self.scope.get("extensions", {}), _EXTENSION: {"send": self._send_direct}}
        super().on_headers_complete()

    def eof_received(self) -> None:
        # A graceful close would first wait to send what is buffered, and hold its memory, for a trainer that has gone.
        if self.cycle is not None and not self.cycle.response_complete:
            self.transport.abort()

    async def _send_direct(self, chunk: bytes | memoryview) -> None:
        """Returns only when the transport is done with `chunk`, whose memory is then reused."""
        transport = self.transport
        if transport.is_closing():
            return
        transport.set_write_buffer_limits(0)
        transport.writelines([b"%x\r\n" % len(chunk), chunk, b"\r\n"] if self.cycle.chunked_encoding else [chunk])
        try:
            while transport.get_write_buffer_size():
                await (self.flow.drain() if self.flow.write_paused else asyncio.sleep(0.001))
        except asyncio.CancelledError:
            transport.abort()  # Or it would go on sending whatever the memory holds next.
            raise


def direct_sender(scope: Scope) -> SendDirect | None:
    send: SendDirect | None = scope.get("extensions", {}).get(_EXTENSION, {}).get("send")
    return send
