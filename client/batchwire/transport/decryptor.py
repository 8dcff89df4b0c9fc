"""The program that decrypts a trainer's TLS streams, in a process with a GIL of its own. `relay` starts it.

It runs as a script, with only the standard library. Its standard input is a socket on which each message is one
stream: the server's name, a socket that is connected to the server, and one end of a socket pair. On that pair:

1. It sends the SHA-256 of the certificate whose key the server proved to hold. The trainer judges that.
2. The trainer sends its request, and shuts down its sending side.
3. It sends the response. Any failure just ends it, and the frames within say whether it is whole.

It keeps no time: the trainer does, and hangs up.
"""

import hashlib
import os
import select
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

READY = b"ready"
_BLOCK_BYTES = 2**18  # Passed on at once: enough to save system calls, and little enough to stay in the cache.
_ORPHAN_SECONDS = 0.5  # Between looks at the parent, for when its forked child keeps the control socket open.


class _Stream:
    """One request and its response."""

    def __init__(self, server: ssl.SSLSocket, trainer: socket.socket) -> None:
        self._server, self._trainer = server, trainer
        self._view = memoryview(bytearray(_BLOCK_BYTES))

    def run(self) -> None:
        self._patiently(self._server.do_handshake)
        self._trainer.sendall(hashlib.sha256(self._server.getpeercert(binary_form=True) or b"").digest())
        self._pass_request()
        self._pass_response()

    def _pass_request(self) -> None:
        refused = False
        while unsent := self._view[: self._trainer.recv_into(self._view)]:
            try:
                while unsent and not refused:
                    unsent = unsent[self._patiently(self._server.send, unsent) :]
            except OSError:  # A refusal can come before the request is out, and is still there to be read.
                refused = True

    def _pass_response(self) -> None:
        view, read = self._view, self._server.read
        while held := self._patiently(read, _BLOCK_BYTES, view):
            try:
                with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
                    while held < _BLOCK_BYTES and (count := read(_BLOCK_BYTES - held, view[held:])):
                        held += count
            finally:  # Records that came before a failure are sound.
                self._trainer.sendall(view[:held])

    def _patiently(self, step: Callable[..., Any], *arguments: object) -> Any:
        """Repeats a step of TLS until the server has let it finish, or the trainer has hung up."""
        while True:
            try:
                return step(*arguments)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                wanted = select.POLLIN if isinstance(error, ssl.SSLWantReadError) else select.POLLOUT
            poll = select.poll()
            poll.register(self._server, wanted)
            poll.register(self._trainer, select.POLLHUP)
            if self._trainer.fileno() in dict(poll.poll()):
                raise ConnectionAbortedError


def _serve(context: ssl.SSLContext, host: str, server: socket.socket, trainer: socket.socket) -> None:
    with suppress(OSError), server, trainer:
        server.setblocking(False)
        trainer.setblocking(True)
        try:
            with context.wrap_socket(server, server_hostname=host, do_handshake_on_connect=False) as tls:
                _Stream(tls, trainer).run()
        finally:
            trainer.shutdown(socket.SHUT_RDWR)  # Closing would go unseen if the trainer forked while it held this end.


def _main(parent: int) -> None:
    for name in os.listdir("/proc/self/fd"):  # Whatever the trainer's native libraries left inheritable.
        if int(name) > 2:
            with suppress(OSError):
                os.close(int(name))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The trainer sends nothing unless the certificate is the very one that it has just verified itself.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    control = socket.socket(fileno=0)
    control.settimeout(_ORPHAN_SECONDS)
    if os.getppid() == parent:
        control.send(READY)
    while os.getppid() == parent:
        try:
            host, descriptors, _, _ = socket.recv_fds(control, 1024, 2)
        except TimeoutError:
            continue
        if not host:
            return
        sockets = [socket.socket(fileno=one) for one in descriptors]
        threading.Thread(target=_serve, args=(context, host.decode(), *sockets), daemon=True).start()


if __name__ == "__main__":
    _main(int(sys.argv[1]))
    os._exit(0)  # OpenSSL's clean-up is not safe beside threads that are still using it.
