"""The response that carries frames. It stops the work the moment the trainer goes, and shows life while it waits."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchwire.wire.frames import MEDIA_TYPE
from batchwire.wire.messages import HEARTBEAT
from batchwire_server.api.outlet import Outlet
from batchwire_server.api.uvicorn_internals import open_outlet
from batchwire_server.sessions.memory.payload import Changed
from batchwire_server.sessions.service import Chunk

logger = logging.getLogger("batchwire")

_HEADERS = [(b"content-type", MEDIA_TYPE.encode()), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]


class FrameResponse(Response):
    """A chunked response of frames, with heartbeats between them."""

    media_type = MEDIA_TYPE

    def __init__(self, chunks: AsyncGenerator[Chunk], heartbeat: float) -> None:
        super().__init__()
        self._chunks, self._heartbeat = chunks, heartbeat
        self._quiet_since: float | None = None  # None while a chunk is on its way.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        self._quiet_since, outlet = time.monotonic(), open_outlet(scope)
        work = self._pump(outlet, send), self._beat(outlet), _disconnect(receive)
        tasks = list(map(asyncio.create_task, work))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in done:
            task.result()

    async def _pump(self, outlet: Outlet, send: Send) -> None:
        try:
            async with aclosing(self._chunks):
                async for chunk in self._chunks:
                    self._quiet_since = None
                    await outlet.send(chunk)
                    self._quiet_since = time.monotonic()
                    await asyncio.sleep(0)  # A send that the kernel takes whole does not yield to other streams.
        except Changed as reason:
            logger.info("A trainer must reconnect: its half-sent batch was taken back for room, and %s.", reason)
            await asyncio.Event().wait()  # For uvicorn to see that the connection is gone.
        self._quiet_since = None
        await send({"type": "http.response.body"})

    async def _beat(self, outlet: Outlet) -> None:
        while True:
            await asyncio.sleep(self._heartbeat / 2)
            if self._quiet_since is not None and time.monotonic() - self._quiet_since >= self._heartbeat / 2:
                self._quiet_since = time.monotonic()
                outlet.send_if_idle(HEARTBEAT)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
