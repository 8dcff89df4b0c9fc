"""The set-up that lets a process run user code beside its siblings, and leave nothing behind."""

import ctypes
import fcntl
import os
import signal
import stat
import sys
from collections.abc import Collection
from contextlib import suppress

# Forking hangs after threaded work, so these must be set before torch or tokenizers are imported.
# A fixed hash seed makes `list(set(words))` the same vocabulary after every restart.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONHASHSEED": "0",
}

STACK_SIGNAL = signal.SIGUSR2
STACK_SECONDS = 2.0  # The most that a hung worker gets to write its stack before it is killed.

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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


def reuse_freed_memory() -> None:
    """glibc hands large freed blocks back at once, and faulting them in again for each batch costs more than a copy."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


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
