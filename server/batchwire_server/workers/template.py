"""The process that workers fork from, and the workers' own loop.

With the `fork` start method the template loads the targets once, so workers share that memory and a new one takes
milliseconds. With `spawn` it loads nothing, and each worker loads its own. The template never loads a sample: a handle
that a dataset opens lazily must not be shared.
"""

import faulthandler
import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from batchwire.errors import BatchwireError
from batchwire_server.config.logs import configure_logs
from batchwire_server.config.server import ServerSettings
from batchwire_server.config.targets import Target
from batchwire_server.workers import hygiene
from batchwire_server.workers.channel import ChildEnd
from batchwire_server.workers.slots import Inline, SlotWriter

if TYPE_CHECKING:
    from batchwire_server.workers.runner import Runner

_STACK_SIGNAL = signal.SIGUSR2
_STACK_SECONDS = 0.2  # For a hung worker to write its stack before it is killed.


def load_runner(targets: Mapping[str, Target], settings: ServerSettings) -> "Runner":
    from batchwire_server.pipeline.targets import load_targets
    from batchwire_server.workers.runner import Runner

    return Runner(load_targets(targets, Path(settings.cache_dir).expanduser()), settings)


def limit_threads() -> None:
    """Again, since user code may have raised the limits while it was imported."""
    import torch

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)


class _Template:
    def __init__(self, server: ChildEnd) -> None:
        self._server = server
        (self._targets, self._settings, self._preload), _ = server.receive()
        self._runner: Runner | None = None
        self._workers: set[int] = set()

    def run(self) -> None:
        configure_logs(self._settings)
        try:
            if self._preload:
                self._runner = load_runner(self._targets, self._settings)
        except BatchwireError as error:
            self._server.send(error)
            return
        gc.freeze()  # A collection in a worker would write to, and so copy, every shared page.
        self._server.send(None)
        try:
            while True:
                (command, *arguments), fds = self._server.receive()
                self._server.send(self._fork(*fds) if command == "fork" else self._reap(*arguments))
        finally:
            for pid in list(self._workers):
                self._reap(pid, hung=False)

    def _fork(self, channel: int, stack_file: int) -> int:
        sys.stdout.flush()
        sys.stderr.flush()
        template = os.getpid()
        if not (pid := os.fork()):
            self._be_worker(template, channel, stack_file)
        os.close(channel)
        os.close(stack_file)
        self._workers.add(pid)
        return pid

    def _reap(self, pid: int, hung: bool) -> int:
        """Only the parent can kill a worker with no risk that its id has passed to another process."""
        self._workers.discard(pid)
        with suppress(ProcessLookupError, ChildProcessError):
            if hung:
                os.kill(pid, _STACK_SIGNAL)
                time.sleep(_STACK_SECONDS)
            os.kill(pid, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return 0

    def _be_worker(self, template: int, channel: int, stack_file: int) -> NoReturn:
        try:
            hygiene.die_with_parent(template)
            self._server.close()
            hygiene.reopen_inherited_files(keep=[stack_file])
            faulthandler.enable(stack_file)
            faulthandler.register(_STACK_SIGNAL, stack_file)
            server = ChildEnd(channel)
            try:
                runner = self._runner or load_runner(self._targets, self._settings)
            except BatchwireError as error:
                server.send(error)
            else:
                limit_threads()
                server.send(None)
                _work(server, runner)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # The template's exit handlers are not this process's to run.


def _work(server: ChildEnd, runner: "Runner") -> None:
    slot = SlotWriter()
    while True:
        job, fds = server.receive()
        if fds:
            slot.open(fds[0])
            result = runner.run(job, slot.write)
            slot.close()
            server.send((result, slot.size))
        else:
            inline = Inline()
            server.send((runner.run(job, inline.write), 0), inline.data)


if __name__ == "__main__":
    hygiene.die_with_parent(int(sys.argv[2]))
    hygiene.reuse_freed_memory()
    with suppress(EOFError, ConnectionError):
        _Template(ChildEnd(int(sys.argv[1]))).run()
