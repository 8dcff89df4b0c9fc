"""Forked processes, which may use up their copy of a dataset and leave the parent's as it is."""

import ctypes
import fcntl
import os
import signal
import stat
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

_PR_SET_PDEATHSIG = 1


class Forked:
    """The handle of what `make` returns in a child process. Calls are answered in order."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._pipe, other = Pipe()
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid:
            other.close()
            return
        try:
            self._pipe.close()
            os.register_at_fork(after_in_child=other.close)
            die_with_parent(parent)
            reopen_inherited_files(keep=())
            held = make()
            while True:
                method, arguments = other.recv()
                other.send(getattr(held, method)(*arguments))
        finally:
            os._exit(1)

    def call(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):  # Its death shows in `answer`.
            self._pipe.send((method, arguments))

    def answer(self, seconds: float | None = None) -> Any:
        """`None` where the process has died, or takes longer. It is then ended."""
        with suppress(EOFError, OSError):
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        self.close()
        return None

    def close(self) -> None:
        if not self._pipe.closed:
            self._pipe.close()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


def die_with_parent(parent: int, lifeline: int | None = None) -> None:
    """`lifeline`, for the leader of a process group, is the read end of a pipe whose write end only the parent holds.

    Linux does it even to a stopped or hung process. Elsewhere a process ends when it finds its socket closed.
    """
    if lifeline is not None:
        os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.platform == "linux" and lifeline is not None:
        # When the pipe closes, the kernel kills the whole group, and so whatever user code has started.
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if os.getppid() != parent:
        os._exit(1)


def reopen_inherited_files(keep: Collection[int]) -> None:
    """Forked processes share each open file's offset, so one's seek would silently move another's read."""
    with suppress(FileNotFoundError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            if fd > 2 and fd not in keep:
                with suppress(OSError):  # The listing's own descriptor, or a file that cannot be opened again.
                    _reopen(fd)


def _reopen(fd: int) -> None:
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    mode = flags & os.O_ACCMODE
    # Logs, which are only written, need the shared offset.
    if stat.S_ISREG(os.fstat(fd).st_mode) and mode != os.O_WRONLY:
        own = os.open(f"/proc/self/fd/{fd}", mode | (flags & os.O_APPEND))
        try:
            os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, fd, os.get_inheritable(fd))
        finally:
            os.close(own)
