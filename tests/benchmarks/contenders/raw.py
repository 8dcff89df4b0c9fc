"""The limit: one process sends the same buffer for ever, and a thread receives each copy with one call."""

import queue
import socket
import ssl
import threading
from contextlib import suppress

import numpy as np

from tests.benchmarks.child import Child
from tests.benchmarks.contenders.base import Contender
from tests.benchmarks.relay import LOOPBACK, Listener, relayed
from tests.benchmarks.workloads import workload

_AHEAD = 6  # Batches: about the 64 MB that a RemoteLoader reads ahead.


class Sender(Listener):
    def __init__(self, tls):
        self.payload, self.context = workload("ready").batch.data.cast("B"), None
        if tls:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.context.load_cert_chain(f"{tls}/server.pem")
        super().__init__()

    def handle(self, connection):
        with self.context.wrap_socket(connection, server_side=True) if self.context else connection as connection:
            while True:
                connection.sendall(self.payload)


class Raw(Contender):
    def __init__(self, name, workers, tls=None):
        super().__init__(name, workers)
        self.port = self.owned.enter_context(Child("contenders.raw:Sender", tls=tls)).call("port")
        self.context = tls and ssl.create_default_context(cafile=f"{tls}/ca.pem")
        # One is being filled and one is in the trainer's hands.
        self.buffers = [np.ones_like(self.data.batch) for _ in range(_AHEAD + 2)]

    def batches(self, link=None):
        with relayed(self.port, link) as port, self._connect(port) as connection:
            received, free = queue.Queue(_AHEAD), list(self.buffers)  # The last freed is the likeliest to be cached.
            reader = threading.Thread(target=self._read, args=(connection, received, free), daemon=True)
            reader.start()
            try:
                while (batch := received.get()) is not None:
                    yield (batch,)
                    free.append(batch)
            finally:
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)
                while reader.is_alive():
                    with suppress(queue.Empty):
                        free.append(received.get(timeout=0.01))

    def _connect(self, port):
        connection = socket.create_connection((LOOPBACK, port))
        return self.context.wrap_socket(connection, server_hostname=LOOPBACK) if self.context else connection

    def _read(self, connection, received, free):
        flags = 0 if self.context else socket.MSG_WAITALL
        with suppress(OSError):
            while True:
                buffer = free.pop()
                view = buffer.data.cast("B")
                while view:
                    if not (count := connection.recv_into(view, len(view), flags)):
                        raise ConnectionError
                    view = view[count:]
                received.put(buffer)
        received.put(None)
