"""The response that carries frames. It stops the work the moment the trainer goes, and shows life while it waits."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchwire.wire.frames import MEDIA_TYPE
from batchwire.wire.messages import HEARTBEAT
from batchwire_server.api.uvicorn_internals import SendDirect, direct_sender
from batchwire_server.sessions.service import Chunk

# A chunk's memory is reused once it is sent. With no Content-Length the body is chunked, and uvicorn copies each chunk
# before `send` returns; a direct send waits for the kernel to take it. A test with a slow reader guards both.
_DIRECT_BYTES = 128 * 1024
_HEADERS = [(b"content-type", MEDIA_TYPE.encode()), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]


class FrameResponse(Response):
    """A chunked response of frames, with heartbeats between them."""

    media_type = MEDIA_TYPE

    def __init__(self, chunks: AsyncGenerator[Chunk], heartbeat: float) -> None:
        super().__init__()
        self._chunks, self._heartbeat = chunks, heartbeat
        self._direct: SendDirect | None = None
        self._quiet_since: float | None = None  # None while a chunk is on its way.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._direct = direct_sender(scope)
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        self._quiet_since = time.monotonic()
        tasks = [asyncio.create_task(work) for work in (self._pump(send), self._beat(send), _disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in done:
            task.result()

    async def _pump(self, send: Send) -> None:
        async with aclosing(self._chunks):
            async for chunk in self._chunks:
                await self._send(send, chunk)
                await asyncio.sleep(0)  # `send` does not yield to other streams, nor fail once the trainer has gone.
        self._quiet_since = None
        await send({"type": "http.response.body"})

    async def _beat(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._heartbeat / 2)
            if self._quiet_since is not None and time.monotonic() - self._quiet_since >= self._heartbeat / 2:
                await self._send(send, HEARTBEAT)

    async def _send(self, send: Send, chunk: Chunk) -> None:
        self._quiet_since = None
        if self._direct is not None and len(chunk) >= _DIRECT_BYTES:
            await self._direct(chunk)
        else:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        self._quiet_since = time.monotonic()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
