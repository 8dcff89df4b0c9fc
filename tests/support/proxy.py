"""A TCP proxy between two loopback ports. It cuts, stalls or slows what the server sends, or answers in its place."""

import fcntl
import select
import socket
import struct
import termios
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

_REPORT = b"POST /v1/jobs "  # Reports come at any moment, so they pass uncounted, and take no fault meant for a stream.


@dataclass
class Fault:
    # "cut" closes in good order, "reset" as a crash would, and "stall" goes silent. "outage" is a cut that also sets
    # the proxy's `limit` to 0, so that nothing more gets through.
    kind: str
    after: int  # Bytes still to pass before it happens.
    happened: bool = False


def http_answer(status, body="", **headers):
    """The bytes of a whole answer. An underscore in a header's name stands for a hyphen."""
    headers = {"Content_Type": "text/plain", "Content_Length": len(body), **headers}
    lines = [f"HTTP/1.1 {status} Words", *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", body]).encode()


def _drain(connection, seconds=30):
    deadline = time.monotonic() + seconds
    while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))) and time.monotonic() < deadline:
        time.sleep(0.005)


class Proxy:
    """A context manager. Trainers use `url`; `port` is the server's, and may be changed at any time."""

    def __init__(self, port):
        self.port = port
        self.limit = None  # Cuts every connection once it has passed this many bytes.
        self.delay = 0  # Seconds before each piece from the server is passed on.
        self.answers = deque()  # Each is given once, to the next request, in the server's place.
        self.fallback = None  # The answer while the server is not listening. Without one, the connection closes.
        self.preface = b""  # Sent before the server's answer.
        self.drains = False  # A reset first waits for what was passed on to arrive. Otherwise it may discard that.
        self.connections = 0
        self.passed = 0  # Bytes from the server, over all connections.
        self._faults = deque()
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._wake, self._closing = socket.socketpair()
        self._threads = []
        self._sockets = set()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def cut(self, after=0):
        """Happens once, to the connection that carries the byte `after` bytes from now or from the fault before."""
        return self.arm("cut", after)

    def stall(self, after=0):
        return self.arm("stall", after)

    def arm(self, kind, after):
        self._faults.append(fault := Fault(kind, after))
        return fault

    def drop(self):
        """Ends every connection that is open now."""
        for one in list(self._sockets):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._wake.close()
        self._acceptor.join()
        self.drop()
        for thread in self._threads:
            thread.join()
        self._listener.close()
        self._closing.close()

    def _accept(self):
        while self._closing not in select.select([self._listener, self._closing], [], [])[0]:
            trainer, server = self._listener.accept()[0], socket.socket()
            self._sockets |= {trainer, server}
            thread = threading.Thread(target=self._serve, args=(trainer, server, self.limit), daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def _serve(self, trainer, server, limit):
        with trainer, server, suppress(OSError):
            is_report = trainer.recv(len(_REPORT), socket.MSG_PEEK) == _REPORT
            with self._lock:
                self.connections += not is_report
            if is_report:
                server.connect(("127.0.0.1", self.port))
                kind = self._relay(trainer, server, None, lambda count: (count, None))
            elif (answer := self._connect(server)) is not None:
                trainer.sendall(answer)
                trainer.shutdown(socket.SHUT_WR)
                kind = "stall"  # Closing with the request unread would reset the connection.
            else:
                for one in (trainer, server):
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                trainer.sendall(self.preface)
                kind = self._relay(trainer, server, limit, self._admit)
            if kind == "reset":
                if self.drains:
                    _drain(trainer)
                trainer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            while kind == "stall" and trainer.recv(65_536):
                pass
        self._sockets -= {trainer, server}

    def _connect(self, server):
        """Returns the proxy's own answer, if it is to give one."""
        with suppress(IndexError):
            return self.answers.popleft()
        try:
            server.connect(("127.0.0.1", self.port))
        except ConnectionRefusedError:
            return self.fallback or b""
        return None

    def _relay(self, trainer, server, limit, admit):
        """Until either side closes or a fault is due. Returns the fault's kind."""
        while True:
            ready = select.select([trainer, server], [], [])[0]
            if trainer in ready:
                if not (data := trainer.recv(2**20)):
                    return None
                server.sendall(data)
            if server in ready:
                if not (data := server.recv(2**20)):
                    return None
                if self.delay:
                    time.sleep(self.delay)
                count, kind = admit(len(data[:limit]))
                trainer.sendall(data[:count])
                if kind or count == limit:
                    return kind
                limit = None if limit is None else limit - count

    def _admit(self, count):
        kind = None
        with self._lock:
            if self._faults:
                fault = self._faults[0]
                if fault.after < count:
                    count, kind, fault.happened = fault.after, fault.kind, True
                    self._faults.popleft()
                    self.limit = 0 if kind == "outage" else self.limit
                fault.after -= count
            self.passed += count
        return count, kind
