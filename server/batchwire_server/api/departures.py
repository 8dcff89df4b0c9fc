"""The end of work for a client that has left before its answer began. After that, a stream watches by itself."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Departures:
    """The ASGI middleware that cancels a route when its client disconnects."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            async with asyncio.timeout(None) as ending:
                watch = _Watch(Headers(scope=scope), receive, send, ending)
                try:
                    await self._app(scope, watch.receive, watch.send)
                finally:
                    watch.stop()
        except TimeoutError:
            if not ending.expired():
                raise


class _Watch:
    """One request's watch, which takes over `receive` from the end of the body until the answer begins."""

    def __init__(self, headers: Headers, receive: Receive, send: Send, ending: asyncio.Timeout) -> None:
        self._receive, self._send, self._ending = receive, send, ending
        self._is_empty = not int(headers.get("content-length", 0)) and "transfer-encoding" not in headers
        self._is_over = False
        self._task = asyncio.create_task(self._watch()) if self._is_empty else None

    async def receive(self) -> Message:
        if self._is_empty:  # The watch may have taken this message.
            self._is_empty = False
            return {"type": "http.request"}
        message = await self._receive()
        if not (message.get("more_body") or self._is_over or self._task):
            self._task = asyncio.create_task(self._watch())
        return message

    async def send(self, message: Message) -> None:
        self.stop()
        await self._send(message)

    def stop(self) -> None:
        task, self._task, self._is_over = self._task, None, True  # Kept, its traceback would close a cycle.
        if task is not None:
            task.cancel()

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._ending.reschedule(0)
