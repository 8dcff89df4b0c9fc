"""An object in a forked process, which may use up that process's copy of a dataset and leave this one's as it is."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from batchwire_server.ipc.process_setup import die_with_parent, reopen_inherited_files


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
