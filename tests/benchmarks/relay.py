"""A loopback relay that delays, paces and counts what passes.

It ends TCP on both sides, so it shows what waiting for answers costs a protocol, but not how TCP's window grows.
"""

import queue
import socket
import threading
import time
from contextlib import contextmanager, suppress

from tests.benchmarks.child import Child

LOOPBACK = "127.0.0.1"
GIGABIT = 125e6  # Bytes a second.

_CHUNK_BYTES = 2**18
_CHUNKS = 128  # In flight each way: 10 ms at over 3 GB/s.
_PACED_CHUNKS = 16  # Under a rate limit, so that the relay's queue hides no more than a socket's buffer would.


class Listener:
    """Calls `handle` on a thread for each connection."""

    def __init__(self):
        self._socket = socket.create_server((LOOPBACK, 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def port(self):
        return self._socket.getsockname()[1]

    def close(self):
        self._socket.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._handle, args=(self._socket.accept()[0],), daemon=True).start()

    def _handle(self, connection):
        with connection, suppress(OSError):
            self.handle(connection)


class _Direction:
    """One way of the link. All connections share its rate."""

    def __init__(self, delay, bytes_per_second):
        self.delay, self.rate = delay, bytes_per_second
        self.bytes, self._free_at, self._lock = 0, 0.0, threading.Lock()

    def _arrival(self, size):
        with self._lock:
            self.bytes += size
            self._free_at = max(self._free_at, time.perf_counter()) + (size / self.rate if self.rate else 0)
            return self._free_at + self.delay

    def carry(self, source, sink):
        flying = queue.Queue(_PACED_CHUNKS if self.rate else _CHUNKS)
        writer = threading.Thread(target=self._deliver, args=(flying, source, sink), daemon=True)
        writer.start()
        with suppress(OSError):
            while chunk := source.recv(_CHUNK_BYTES):
                flying.put((self._arrival(len(chunk)), chunk))
        flying.put(None)
        writer.join()

    @staticmethod
    def _deliver(flying, source, sink):
        items = iter(flying.get, None)
        with suppress(OSError):
            for due, chunk in items:
                if (early := due - time.perf_counter()) > 0:
                    time.sleep(early)
                sink.sendall(chunk)
        for connection in (source, sink):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for _ in items:  # The reader may be waiting for room.
            pass


class Relay(Listener):
    def __init__(self, to, round_trip=0, bytes_per_second=None):
        self.to = to
        self.up, self.down = (_Direction(round_trip / 2, bytes_per_second) for _ in range(2))
        super().__init__()

    def bytes(self):
        return self.up.bytes + self.down.bytes

    def handle(self, client):
        with socket.create_connection((LOOPBACK, self.to)) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            time.sleep(2 * self.up.delay)  # The handshake's round trip.
            upward = threading.Thread(target=self.up.carry, args=(client, server), daemon=True)
            upward.start()
            self.down.carry(server, client)
            upward.join()


@contextmanager
def relayed(port, link):
    """The port that leads to `port` over `link`, which holds a `Relay`'s options. With no link, `port` itself."""
    if link is None:
        yield port
    else:
        with Child("relay:Relay", to=port, **link) as relay:
            yield relay.call("port")
