"""Bounds on request bodies: on the size of each, on all that are held at once, and on the wait for the rest of one."""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Send

from batchwire_server.api.bodies import slimmed
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.sampling.samplers import Decoded

_SMALL_BYTES = 64 * 1024  # Always let in, so that trainers with no sampler to send are never held up by those with one.
_COPIES = 4  # A body is held as text and as numbers, which may take several times as much as a list of digits.
_LINGER_SECONDS = 30


class Uploads:
    """The account of the request bodies that are held in memory."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.held = 0

    def hold(self, before: int, size: int) -> None:
        """Grows one body's share from `before` to `size`, or raises."""
        settings, others = self.settings, self.held - before
        if size > settings.max_request_mb * MB:
            raise HTTPException(
                413, f"The request is larger than the server's max_request_mb={settings.max_request_mb:g}."
            )
        if size > _SMALL_BYTES and others > _SMALL_BYTES and (others + size) * _COPIES > settings.memory_mb * MB:
            raise HTTPException(
                503, f"The requests being read are at their limit, 1/{_COPIES} of memory_mb={settings.memory_mb:g}."
            )
        self.held = others + size


class Upload:
    """One request's body, on its way to the application. Its share of the account ends when the answer begins."""

    def __init__(self, uploads: Uploads, headers: Headers, receive: Receive, send: Send) -> None:
        self._uploads, self._receive, self._send = uploads, receive, send
        self._declared = int(headers.get("content-length", 0))  # The HTTP parser has checked it.
        self._held = self._received = 0
        self._whole = self._answered = False
        self._numbers: list[Decoded] = []

    async def receive(self) -> Message:
        """The whole body in one message, less a large sampler's numbers."""
        if self._whole or self._answered:
            return await self._next()
        body = bytearray()
        while not self._whole:
            if (message := await self._next_in_limits())["type"] != "http.request":
                return message
            body += message.get("body", b"")
        rest, self._numbers = await slimmed(body)
        return {"type": "http.request", "body": rest}

    async def _next_in_limits(self) -> Message:
        self._hold(self._declared)  # All at once, or many large bodies could each stall half read.
        patience = self._uploads.settings.session_timeout
        try:
            async with asyncio.timeout(patience):
                message = await self._next()
        except TimeoutError:
            raise HTTPException(408, f"The request's body stopped for session_timeout={patience:g} seconds.") from None
        self._received += len(message.get("body", b""))
        self._hold(self._received)
        return message

    async def send(self, message: Message) -> None:
        if not self._answered:
            self._answered = True
            self.release()
        if not self._whole and message["type"] == "http.response.body" and not message.get("more_body"):
            # Closing on unread bytes resets the connection, and a client that is still sending would lose the answer.
            await self._send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_LINGER_SECONDS, self._uploads.settings.session_timeout)):
                    while not self._whole:
                        await self._next()
            message = {"type": "http.response.body"}
        await self._send(message)

    def release(self) -> None:
        self._uploads.held -= self._held
        self._held, self._numbers = 0, []

    def _hold(self, size: int) -> None:
        if size > self._held:
            self._uploads.hold(self._held, size)
            self._held = size

    async def _next(self) -> Message:
        message = await self._receive()
        self._whole = not message.get("more_body")
        return message
