"""The trainer's side of the process that decrypts its TLS streams.

`ssl` gives up the GIL for every 16 KB record, and a thread waits up to 5 ms to get it back from a busy trainer. So
`decryptor` reads the records, and the trainer reads their plaintext from a socket pair, a whole array at a time.

Trust is decided in the trainer alone. It verifies the server as for any request, and then accepts the decryptor's
connection to the same address only if that shows the same certificate.
"""

import hashlib
import logging
import os
import signal
import socket
import ssl
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from batchwire.transport import decryptor

logger = logging.getLogger("batchwire")

_START_SECONDS = 20.0  # It takes a few hundredths of that, unless Python lies on a slow network disk.
_PAIR_BYTES = 2**22  # What can gather while the reader waits for the GIL. The kernel may allow less.


class _Process:
    """This process's decryptor. It is started on first use, and again after it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[int, socket.socket] | None = None  # Its process id and its control socket.
        self.obstacle = _obstacle()  # Why there can be none.

    def hand_over(self, host: str, server: socket.socket, pair: socket.socket) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("ii", server.fileno(), pair.fileno()))]
        with self._lock:
            if self._running is not None:
                with suppress(OSError):
                    self._running[1].sendmsg([host.encode()], rights, socket.MSG_NOSIGNAL)
                    return
                self.stop()
            self._start().sendmsg([host.encode()], rights, socket.MSG_NOSIGNAL)

    def _start(self) -> socket.socket:
        if self.obstacle:
            raise OSError(self.obstacle)
        control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            with theirs:
                self._running = _spawn(theirs), control
            control.settimeout(_START_SECONDS)
            if control.recv(len(decryptor.READY)) != decryptor.READY:
                raise OSError("it ended at once")
        except BaseException as error:
            control.close()
            self.stop()
            if not isinstance(error, OSError):
                raise
            self.obstacle = f"{sys.executable} did not start: {error.strerror or error}"
            raise OSError(self.obstacle) from None
        return control

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            pid, control = running
            control.close()
            with suppress(ChildProcessError, ProcessLookupError):  # The trainer may reap children by itself.
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)

    def disown(self) -> None:
        """For a forked child, which starts its own if it needs one."""
        running, self._running, self._lock = self._running, None, threading.Lock()
        if running is not None:
            running[1].close()


def _obstacle() -> str:
    if sys.platform != "linux":
        return "that takes Linux"
    if getattr(sys, "frozen", False) or not sys.executable:
        return "this program has no Python interpreter to start"
    if not os.path.isfile(getattr(decryptor, "__file__", "")):
        return "batchwire is not installed as plain files"
    return ""


def _spawn(control: socket.socket) -> int:
    """Without a fork, and in a process group of its own, which the terminal's Ctrl-C does not reach."""
    command = [sys.executable, "-I", "-S", decryptor.__file__, str(os.getpid())]
    files = [
        (os.POSIX_SPAWN_DUP2, control.fileno(), 0),
        (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    # A scheduler sends these to every process of a job, and the trainer may want more batches before it stops.
    blocked = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
    return os.posix_spawn(sys.executable, command, os.environ, file_actions=files, setpgroup=0, setsigmask=blocked)


_process = _Process()
# Finalizers run at exit from the newest to the oldest, so every loader has closed its streams before this one.
weakref.finalize(_process, _process.stop)
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_process.disown)


def obstacle() -> str:
    """Why this process cannot have a decryptor, as far as is known."""
    return _process.obstacle


@cache
def warn(reason: str) -> None:
    """Logs, once for each reason, that a stream does without the decryptor."""
    logger.warning(
        "TLS is decrypted in the trainer's process and not in one of its own (%s). "
        "The stream will be slow while another thread is busy in Python.",
        reason,
    )


def reconnect(verified: ssl.SSLSocket, timeout: float, watch: Callable[[socket.socket], None]) -> socket.socket:
    """Closes `verified`, and returns a plain socket that leads through the decryptor to the same server."""
    with verified:
        family, address, host = verified.family, verified.getpeername(), verified.server_hostname
        certificate = verified.getpeercert(binary_form=True)
    assert host and certificate
    pair, theirs = socket.socketpair()
    try:
        with theirs, socket.socket(family) as server:
            pair.settimeout(timeout)
            watch(pair)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _PAIR_BYTES)
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.settimeout(timeout)
            server.connect(address)
            _process.hand_over(host, server, theirs)
        due = hashlib.sha256(certificate).digest()
        if (shown := pair.recv(len(due))) != due:
            raise ConnectionError("the server showed it another certificate" if shown else "its handshake failed")
    except BaseException:
        with pair, suppress(OSError):
            pair.shutdown(socket.SHUT_RDWR)
        raise
    return pair
