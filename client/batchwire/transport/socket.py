"""The socket of one request, whose response offers `readinto`.

Each request has a connection of its own, so there is no idle socket to go stale and none to share across a fork.
Proxy variables are not read: batches are too large to send through one by accident.
"""

import os
import socket
import ssl
import threading
from contextlib import suppress

import httpx

from batchwire.transport import relay
from batchwire.transport.response import Body

_CONNECT_SECONDS = 10.0


class Interrupt:
    """A handle by which another thread ends a request at any stage. Closing a socket would not wake its reader."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._socket: socket.socket | None = None
        self._owner = 0  # The process that opened the socket. A forked child shares it, and must leave it open.
        self.is_set, self.wait = self._event.is_set, self._event.wait

    def watch(self, connection: socket.socket) -> None:
        self._owner, self._socket = os.getpid(), connection
        if self.is_set():
            raise ConnectionAbortedError("the request was cancelled")

    def set(self) -> None:
        self._event.set()
        if self._socket is not None and self._owner == os.getpid():
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # Beneath TLS, which the reader is using.


def send(request: httpx.Request, tls: ssl.SSLContext | None, timeout: float) -> httpx.Response:
    """The request's extensions may hold an `interrupt`, and `bulk` where the response will be large."""
    url, interrupt = request.url, request.extensions.get("interrupt") or Interrupt()
    relayed = tls is not None and request.extensions.get("bulk")
    connection = (_connect_relayed if relayed else _connect)(url, tls, timeout, interrupt)
    try:
        lines = [b"%s %s HTTP/1.1" % (request.method.encode(), url.raw_path)]
        lines += [b"%s: %s" % header for header in request.headers.raw]
        unsent = memoryview(b"\r\n".join([*lines, b"", request.read()]))
        with suppress(BrokenPipeError, ConnectionResetError):  # A refusal can come before the request is out.
            while unsent:
                unsent = unsent[connection.send(unsent[: 2**20]) :]
            if relayed and not isinstance(connection, ssl.SSLSocket):
                connection.shutdown(socket.SHUT_WR)  # Tells the decryptor that the request is whole.
        body = Body(connection, timeout)
        status, headers = body.read_head()
    except BaseException:
        connection.close()
        raise
    return httpx.Response(status, headers=headers, stream=body, extensions={"readinto": body.readinto})


def _connect(url: httpx.URL, tls: ssl.SSLContext | None, timeout: float, interrupt: Interrupt) -> socket.socket:
    host = url.raw_host.decode()
    address = host, url.port or (443 if tls else 80)
    connection = socket.create_connection(address, min(timeout, _CONNECT_SECONDS))
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        interrupt.watch(connection)
        if tls is not None:
            connection = tls.wrap_socket(connection, server_hostname=host)
            interrupt.watch(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def _connect_relayed(url: httpx.URL, tls: ssl.SSLContext | None, timeout: float, interrupt: Interrupt) -> socket.socket:
    """Through the decryptor, or else directly. So every failure to connect is raised by a direct connection."""
    connection = _connect(url, tls, timeout, interrupt)
    assert isinstance(connection, ssl.SSLSocket)
    if not (reason := relay.obstacle()):
        try:
            pair = relay.reconnect(connection, min(timeout, _CONNECT_SECONDS), interrupt.watch)
        except OSError as error:
            if interrupt.is_set():
                raise
            reason = error.strerror or str(error)
        else:
            pair.settimeout(timeout)
            return pair
        connection = _connect(url, tls, timeout, interrupt)
    relay.warn(reason)
    return connection
