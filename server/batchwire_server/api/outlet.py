"""The sending of a chunked response's body, in such a way that a trainer who stops reading holds little memory."""

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import Awaitable, Callable
from contextlib import suppress

from batchwire_server.sessions.memory.payload import Payload

# The most of a payload that the transport is given at a time, as a copy. Over TLS all of it goes that way.
_PLAIN_BYTES, _TLS_BYTES = 64 * 1024, 256 * 1024
_END = b"\r\n"


class Outlet:
    """One connection, for the length of a response.

    A payload goes to the kernel from the memory where it lies, and the transport never refers to that. So the memory
    can be used again, or taken back, whenever this waits.
    """

    def __init__(self, transport: asyncio.Transport, drain: Callable[[], Awaitable[None]], is_plain: bool) -> None:
        self._transport, self._drain, self._is_plain = transport, drain, is_plain
        self._fd = -1 if transport.is_closing() else transport.get_extra_info("socket").fileno()
        self._written = 0
        if not transport.is_closing():
            transport.set_write_buffer_limits(0 if is_plain else _TLS_BYTES)

    async def send(self, chunk: bytes | Payload) -> None:
        """As one HTTP chunk, so that the trainer can receive each array in one call. Raises `Changed`."""
        if isinstance(chunk, bytes):
            chunk = Payload.of(chunk)
        chunk.delivered = self._delivered
        try:
            await self._wait()
            await chunk.restore()
            head = b"%x\r\n" % len(chunk)
            while not (chunk.is_sent or self._transport.is_closing()):
                await chunk.restore()
                chunk.advance(self._write(head, chunk.rest))
                head = b""
                await self._wait()
        except BaseException:
            if not chunk.is_sent:
                self._transport.abort()
            raise

    def send_if_idle(self, data: bytes) -> None:
        """A small chunk, between two others."""
        if not (self._transport.is_closing() or self._transport.get_write_buffer_size()):
            self._transport.write(b"%x\r\n%s\r\n" % (len(data), data))

    async def _wait(self) -> None:
        await self._drain()
        if not self._is_plain:
            # Encrypting holds up other streams. And a lost TLS connection drops writes before it shows as closing.
            await asyncio.sleep(0)
        while self._is_plain and not self._transport.is_closing() and self._transport.get_write_buffer_size():
            await asyncio.sleep(0.001)  # Written before the limit was set.
            await self._drain()

    def _write(self, head: bytes, rest: memoryview) -> int:
        """Writes all of `head`, and the chunk's end if it gets there. Returns the count of bytes from `rest`."""
        if self._transport.is_closing():
            return 0
        done = 0
        if self._is_plain and not self._transport.get_write_buffer_size():
            with suppress(OSError):  # The kernel has no room, or the transport will meet the same fault.
                done = os.writev(self._fd, [head, rest, _END])
        start = min(max(0, done - len(head)), len(rest))
        stop = min(start + (_PLAIN_BYTES if self._is_plain else _TLS_BYTES), len(rest))
        end = _END[max(0, done - len(head) - len(rest)) :] if stop == len(rest) else b""
        if copy := b"".join([head[done:], rest[start:stop], end]):
            self._transport.write(copy)
        self._written += stop
        return stop

    def _delivered(self) -> int:
        """The kernel wakes a sender only after a megabyte or so. Its queue shows a slow link's progress sooner."""
        queued = 0
        if not self._transport.is_closing():
            with suppress(OSError):
                (queued,) = struct.unpack("i", fcntl.ioctl(self._fd, termios.TIOCOUTQ, bytes(4)))
        return self._written - int(queued)
