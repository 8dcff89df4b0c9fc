"""The process that workers fork from, and the workers' own loop.

With the `fork` start method the template loads the targets once, so workers share that memory and a new one takes
milliseconds. With `spawn` it loads nothing, and each worker loads its own. The template never loads a sample: a handle
that a dataset opens lazily must not be shared.
"""

import faulthandler
import gc
import os
import select
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from batchwire.errors import BatchwireError
from batchwire_server import forking
from batchwire_server.config.logs import configure_logs
from batchwire_server.config.server import ServerSettings
from batchwire_server.faults import WorkerLost
from batchwire_server.imports import lasting_imports
from batchwire_server.ipc import process_setup
from batchwire_server.ipc.channel import ChildEnd
from batchwire_server.ipc.loading import LoadSpec
from batchwire_server.ipc.process_setup import STACK_SECONDS, STACK_SIGNAL
from batchwire_server.ipc.slots import Inline, SlotWriter
from batchwire_server.ipc.worker_file import clear_stack
from batchwire_server.worker.attendant import Attendant

if TYPE_CHECKING:
    from batchwire_server.worker.runner import Runner

_IDLE_SECONDS = 5  # After this long without work, a worker lets go of the slots it has mapped, and their descriptors.
_DEATH_SECONDS = 2.0  # A killed worker that takes longer is stuck in the kernel, and must not hold up its replacement.


def load_runner(spec: LoadSpec, settings: ServerSettings) -> "Runner":
    with lasting_imports():
        from batchwire_server.sources.python.pinning import pin
        from batchwire_server.worker.runner import Runner
        from batchwire_server.worker.targets import load_targets

    pin(spec.code)
    loaded = load_targets(spec.targets, Path(settings.cache_dir).expanduser(), settings.cache_mb, spec.params)
    return Runner(loaded, settings, loaded.offers)


def limit_threads() -> None:
    """Again, since user code may have raised the limits while it was imported."""
    import torch

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)


def _show_stack_on_signal(file: int, then_end: bool) -> None:
    """A load is looked at while it goes on. A hung worker ends, which shows that its stack is complete."""
    faulthandler.unregister(STACK_SIGNAL)
    signal.signal(STACK_SIGNAL, signal.SIG_DFL)
    faulthandler.register(STACK_SIGNAL, file, chain=then_end)


def _connect(channel: int) -> ChildEnd:
    """A forked process that kept the socket open would hide this one's death from the server."""
    server = ChildEnd(channel)
    os.register_at_fork(after_in_child=server.close)
    return server


class _Template:
    """The template process, which forks and reaps workers when the server asks."""

    def __init__(self, server: ChildEnd) -> None:
        self._server = server
        (self._spec, self._settings, self._preload), (self._file,) = server.receive()
        os.set_inheritable(self._file, False)
        _show_stack_on_signal(self._file, then_end=False)
        self._runner: Runner | None = None
        self._lifelines: dict[int, int] = {}  # By each worker's process id.
        self._dying: list[int] = []

    def run(self) -> None:
        configure_logs(self._settings)
        try:
            if self._preload:
                self._runner = load_runner(self._spec, self._settings)
        except BatchwireError as error:
            self._server.send(error)
            return
        gc.freeze()  # A collection in a worker would write to, and so copy, every shared page.
        self._server.send(None)
        try:
            while True:
                (command, *arguments), fds = self._server.receive()
                self._dying = [pid for pid in self._dying if _wait(pid, 0) is None]
                self._server.send(self._fork(*fds) if command == "fork" else self._reap(*arguments))
        finally:
            for pid in self._lifelines:
                _kill_group(pid)

    def _fork(self, channel: int, stack_file: int) -> int | WorkerLost:
        template, unneeded = os.getpid(), [channel, stack_file]
        try:
            lifeline, held = os.pipe()
            unneeded += lifeline, held
            if not (pid := os.fork()):
                self._be_worker(template, lifeline, held, channel, stack_file)
            self._lifelines[pid] = unneeded.pop()
            with suppress(OSError):
                os.setpgid(pid, pid)  # As the worker does, since either may run first.
            return pid
        except OSError as error:  # A limit on processes or memory. The workers that there are can go on.
            return WorkerLost(f"could not be started: {error.strerror}.")
        finally:
            for fd in unneeded:
                os.close(fd)

    def _reap(self, pid: int, hung: bool) -> int:
        """Only the parent can kill a worker with no risk that its id has passed to another process."""
        status = None
        if hung:
            with suppress(ProcessLookupError):
                os.kill(pid, STACK_SIGNAL)
            status = _wait(pid, STACK_SECONDS, os.WUNTRACED)
        _kill_group(pid)
        os.close(self._lifelines.pop(pid))
        if status is None or os.WIFSTOPPED(status):
            status = _wait(pid, _DEATH_SECONDS)
        if status is None:
            self._dying.append(pid)
            return -signal.SIGKILL
        return os.waitstatus_to_exitcode(status)

    def _be_worker(self, template: int, lifeline: int, held: int, channel: int, stack_file: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            _show_stack_on_signal(stack_file, then_end=False)
            for fd in (held, self._file, *self._lifelines.values()):
                os.close(fd)
            forking.die_with_parent(template, lifeline)
            forking.reopen_inherited_files(keep=[stack_file])
            faulthandler.enable(stack_file)
            server = _connect(channel)
            try:
                runner = self._runner or load_runner(self._spec, self._settings)
            except BatchwireError as error:
                server.send(error)
            else:
                limit_threads()
                _show_stack_on_signal(stack_file, then_end=True)
                clear_stack(stack_file)
                server.send(None)
                _work(server, channel, Attendant(runner, self._settings, stack_file))
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            os.write(stack_file, traceback.format_exc().encode(errors="replace"))
        finally:
            os._exit(1)  # The template's exit handlers are not this process's to run.


def _kill_group(pid: int) -> None:
    """A worker, and whatever user code started in it."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _wait(pid: int, seconds: float, options: int = 0) -> int | None:
    """A child's wait status, or `None` if it has none in that time."""
    deadline = time.monotonic() + seconds
    try:
        while not (found := os.waitpid(pid, os.WNOHANG | options))[0]:
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.002)
    except ChildProcessError:  # User code has taken it, or ignores SIGCHLD.
        return 0
    return found[1]


def _work(server: ChildEnd, channel: int, attendant: Attendant) -> None:
    slot, mapped, incoming = SlotWriter(), False, select.poll()
    incoming.register(channel, select.POLLIN)
    signal.signal(signal.SIGINT, attendant.recalls.interrupt)
    while True:
        if mapped and not incoming.poll(_IDLE_SECONDS * 1000):
            slot, mapped = SlotWriter(), False
        job, fds = server.receive()
        if fds:
            slot.open(fds[0])
            mapped = True
            result = attendant.run(job, slot.write, slot.reserve)
            slot.close()
            server.send((result, slot.start, slot.end, attendant.outgrown(job)))
        else:
            inline = Inline()
            result = attendant.run(job, inline.write)
            server.send((result, 0, 0, attendant.outgrown(job, len(inline.data))), inline.data)


if __name__ == "__main__":
    _channel, _parent, _lifeline = map(int, sys.argv[1:])
    forking.die_with_parent(_parent, _lifeline)
    process_setup.reuse_freed_memory()
    with suppress(EOFError, ConnectionError):
        _Template(_connect(_channel)).run()
