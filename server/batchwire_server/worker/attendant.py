"""What a worker does around each job, whether it is a local process or a Ray actor."""

import ctypes
import gc
import sys
import time
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.ipc.worker_file import Progress, Recalls

if TYPE_CHECKING:
    from batchwire_server.worker.runner import Runner

_LOOK_SECONDS = 0.05  # Between looks, each of which costs some tens of microseconds.
_COUNTED = (b"RssAnon:", b"VmSwap:")


class Attendant:
    """A runner that drops recalled jobs, and notices when its process has grown too large."""

    def __init__(self, runner: "Runner", settings: ServerSettings, worker_file: int) -> None:
        self._runner, self.recalls = runner, Recalls(worker_file)
        self._growth = Growth(settings.worker_growth_mb * MB)
        runner.between_samples, runner.on_progress = self.recalls.check, Progress(worker_file).note

    def run(self, job: Any, *output: Any) -> Any:
        """As `Runner.run`."""
        self.recalls.begin_job()
        return self._runner.run(job, *output)

    def outgrown(self, job: Any, held: int = 0) -> int:
        """As `Growth.excess`."""
        return self._growth.excess((type(job).__name__, getattr(job, "dataset", None)), held)


class Growth:
    """A worker's anonymous memory, against what it began with.

    That leaves out mapped files and slots. Pages from the template are in both figures, copied since or not. What the
    first job of each kind keeps, such as a model that is loaded on first use, is no growth: the next worker would keep
    it too.
    """

    def __init__(self, most_bytes: float) -> None:
        self._most = most_bytes
        self._seen: set[Hashable] = set()
        self._base = self._last = _anonymous_bytes()
        self._next_look = 0.0

    def excess(self, kind: Hashable, held: int) -> int:
        """After a job whose output has `held` bytes: the growth if it is past the limit, or else 0."""
        is_first, now = kind not in self._seen, time.monotonic()
        if not self._most or (now < self._next_look and not is_first):
            return 0
        self._next_look = now + _LOOK_SECONDS
        size = _anonymous_bytes() - held
        if is_first:
            self._seen.add(kind)
            self._base += max(0, size - self._last)
        elif size - self._base > self._most:
            _give_back_garbage()
            size = _anonymous_bytes() - held
        self._last = size
        return size - self._base if size - self._base > self._most else 0


def _anonymous_bytes() -> int:
    """0 where the system does not tell."""
    try:
        lines = Path("/proc/self/status").read_bytes().splitlines()
    except OSError:
        return 0
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(_COUNTED))


def _give_back_garbage() -> None:
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
