"""Messages between the server's own processes: a pickled object, raw bytes after it, and file descriptors."""

import asyncio
import mmap
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

_HEAD = struct.Struct("<QQ")  # Bytes of the pickle, and of the payload.
_MAX_FDS = 2
_MAPPED_BYTES = 2**20  # From this size a message has pages of its own. The heap would keep them once they are freed.


def _pack(message: Any, payload_size: int = 0) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _HEAD.pack(len(body), payload_size) + body


class _Pieces(list[bytes]):
    """A file for a pickle, which holds large byte strings, such as the images in a job's rows, without a copy."""

    def write(self, piece: Any) -> None:
        self.append(bytes(piece))


def _pack_in_pieces(message: Any) -> list[bytes]:
    pickle.dump(message, pieces := _Pieces(), pickle.HIGHEST_PROTOCOL)
    return [_HEAD.pack(sum(map(len, pieces)), 0) + pieces[0], *pieces[1:]]


class ChildEnd:
    """The blocking end of a channel, for the template and the workers.

    Raises `EOFError` or `OSError` once the server is gone.
    """

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)

    def send(self, message: Any, payload: bytes | bytearray = b"") -> None:
        self._socket.sendall(_pack(message, len(payload)))
        if payload:
            self._socket.sendall(payload)

    def receive(self) -> tuple[Any, list[int]]:
        head, fds, _, _ = socket.recv_fds(self._socket, _HEAD.size, _MAX_FDS)
        size, _ = _HEAD.unpack(head + self._read(_HEAD.size - len(head)))
        return pickle.loads(self._read(size)), fds

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += part
        return data

    def close(self) -> None:
        self._socket.close()


class ServerEnd:
    """The HTTP process's end of a channel. It never blocks the event loop, even when the other process is stopped."""

    def __init__(self, own: socket.socket) -> None:
        own.setblocking(False)
        self._socket = own
        self._loop = asyncio.get_running_loop()
        self._outbox: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._ready = asyncio.Event()

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        """`fds` must stay open until the answer comes. A dead peer shows in `receive`."""
        was_idle = not self._outbox
        self._outbox += [(memoryview(piece), () if at else fds) for at, piece in enumerate(_pack_in_pieces(message))]
        if was_idle and not self._flush():
            self._loop.add_writer(self._socket.fileno(), self._on_writable)

    def _on_writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._socket.fileno())

    def _flush(self) -> bool:
        while self._outbox:
            data, fds = self._outbox[0]
            try:
                sent = socket.send_fds(self._socket, [data], fds) if fds else self._socket.send(data)
            except BlockingIOError:
                return False
            except OSError:
                self._outbox.clear()
                break
            if sent < len(data):
                self._outbox[0] = data[sent:], ()
            else:
                self._outbox.popleft()
        return True

    async def receive(self) -> tuple[Any, memoryview]:
        """Raises `EOFError` once the other process is gone."""
        size, payload_size = _HEAD.unpack(await self._read(_HEAD.size))
        data = await self._read(size + payload_size)
        return pickle.loads(data[:size]), data[size:]

    async def _read(self, size: int) -> memoryview:
        is_large = size >= _MAPPED_BYTES
        view = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE)) if is_large else np.empty(size, np.uint8).data
        held = 0
        while held < size:
            try:
                count = self._socket.recv_into(view[held:])
            except BlockingIOError:
                await self._readable()
                continue
            except OSError:
                count = 0
            if not count:
                raise EOFError
            held += count
        return view

    async def _readable(self) -> None:
        fd = self._socket.fileno()
        self._ready.clear()
        self._loop.add_reader(fd, self._ready.set)
        try:
            await self._ready.wait()
        finally:
            if self._socket.fileno() >= 0:
                self._loop.remove_reader(fd)

    def close(self) -> None:
        if (fd := self._socket.fileno()) >= 0:
            self._loop.remove_reader(fd)
            self._loop.remove_writer(fd)
            self._outbox.clear()
            self._socket.close()
            self._ready.set()  # Whoever waits to receive finds the end.
