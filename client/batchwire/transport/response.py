"""An HTTP/1.1 response read straight off its socket, into the caller's memory.

A reader thread waits up to 5 ms for the GIL after every read, so what counts is the number of reads. Where the
platform allows, one call fills a whole buffer, and a few bytes that have already arrived are taken without letting go.
"""

import ctypes
import socket
import ssl
import struct
import sys
from collections.abc import Iterator

import httpx

_LINE_BYTES = 65_536  # The longest status line, header or chunk head.
_HEADERS = 200
_INTERIM_ANSWERS = 32  # Each begins the time-out anew, so they must end.
_QUICK_BYTES = 2**20  # The most that is read with the GIL held: about a tenth of a millisecond.

if sys.platform == "linux":
    _recv_with_gil = ctypes.PyDLL(None).recv
    _recv_with_gil.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    _recv_with_gil.restype = ctypes.c_ssize_t


class Body(httpx.SyncByteStream):
    """The body of a response.

    Failures are `OSError`s. A body that just stops reads as ended: the frames within say whether it is whole.
    """

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self._socket = connection
        self._timeout = timeout
        self._flags = 0
        connection.settimeout(timeout)
        if sys.platform == "linux" and not isinstance(connection, ssl.SSLSocket):
            # MSG_WAITALL needs a blocking socket, so the kernel keeps the time instead of Python.
            connection.settimeout(None)
            limit = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            self._flags = socket.MSG_WAITALL
        self._buffer = bytearray(_LINE_BYTES)
        self._view = memoryview(self._buffer)
        self._start = self._end = 0
        self._chunked = False
        self._left: int | None = None  # In this chunk or body; None where only closing ends it.

    def read_head(self) -> tuple[int, list[tuple[bytes, bytes]]]:
        """The status and the headers of the final answer, after any interim ones such as 103 Early Hints."""
        for _ in range(_INTERIM_ANSWERS):
            status, headers = self._next_head()
            if status == 101 or not 100 <= status < 200:
                break
        else:
            raise ConnectionError(f"{_INTERIM_ANSWERS} interim answers came, and no final one")
        found = dict(headers)
        self._chunked = b"chunked" in found.get(b"transfer-encoding", b"").lower()
        if self._chunked or status == 204:
            self._left = 0
        elif found.get(b"content-length", b"").isdigit():
            self._left = int(found[b"content-length"][:20])
        return status, headers

    def _next_head(self) -> tuple[int, list[tuple[bytes, bytes]]]:
        line = self._line()
        if line is None:
            raise ConnectionError("the connection closed before any answer")
        version, _, rest = line.partition(b" ")
        if not version.startswith(b"HTTP/1.") or not rest[:3].isdigit():
            raise ConnectionError(f"the answer is not HTTP: {line[:40]!r}")
        headers: list[tuple[bytes, bytes]] = []
        while line := self._line():
            name, _, value = line.partition(b":")
            headers.append((name.lower(), value.strip()))
            if len(headers) > _HEADERS:
                break
        if line != b"":
            raise ConnectionError("the answer's headers did not end")
        return int(rest[:3]), headers

    def readinto(self, view: memoryview) -> int:
        if self._left == 0 and not (self._chunked and self._next_chunk()):
            return 0
        if self._left is not None:
            view = view[: self._left]
        count = min(len(view), self._end - self._start)
        if count:
            view[:count] = self._view[self._start : self._start + count]
            self._start += count
        else:
            # The server writes a chunk at once, so waiting for the rest of one never waits for a later batch.
            count = self._receive(view, self._flags if self._chunked else 0)
        if self._left is not None:
            self._left -= count
        return count

    def _next_chunk(self) -> bool:
        line = self._line()
        if line == b"":  # The end of the chunk before.
            line = self._line()
        try:
            self._left = 0 if line is None else int(line.partition(b";")[0], 16)
        except ValueError:
            self._left = -1
        if self._left < 0:
            raise ConnectionError("a chunk of the answer has no length")
        self._chunked = self._left > 0
        return self._chunked

    def _line(self) -> bytes | None:
        while (end := self._buffer.find(b"\n", self._start, self._end)) < 0:
            held = self._end - self._start
            if held == _LINE_BYTES:
                raise ConnectionError("a line of the answer is too long")
            self._buffer[:held] = self._buffer[self._start : self._end]
            count = self._receive(self._view[held:], 0)
            self._start, self._end = 0, held + count
            if not count:
                return None
        line, self._start = bytes(self._view[self._start : end]), end + 1
        return line.rstrip(b"\r")

    def _receive(self, view: memoryview, flags: int) -> int:
        if self._flags and 0 < len(view) <= _QUICK_BYTES:
            memory = ctypes.byref(ctypes.c_char.from_buffer(view))
            count: int = _recv_with_gil(self._socket.fileno(), memory, len(view), socket.MSG_DONTWAIT)
            if count > 0:
                return count
        try:
            return self._socket.recv_into(view, 0, flags)
        except (BlockingIOError, TimeoutError):
            raise TimeoutError(f"nothing came for {self._timeout:g} seconds") from None

    def __iter__(self) -> Iterator[bytes]:
        view = memoryview(bytearray(_LINE_BYTES))
        while count := self.readinto(view):
            yield bytes(view[:count])

    def close(self) -> None:
        self._socket.close()
