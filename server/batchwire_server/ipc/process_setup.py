"""The set-up that lets a process run user code beside its siblings."""

import ctypes
import signal
import sys

from batchwire.offloading.marks import WORKER_VARIABLE

# Forking hangs after threaded work, so these must be set before torch or tokenizers are imported.
# A fixed hash seed makes `list(set(words))` the same vocabulary after every restart.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONHASHSEED": "0",
    WORKER_VARIABLE: "1",
}

STACK_SIGNAL = signal.SIGUSR2
STACK_SECONDS = 2.0  # The most that a hung worker gets to write its stack before it is killed.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """glibc hands large freed blocks back at once, and faulting them in again for each batch costs more than a copy."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
