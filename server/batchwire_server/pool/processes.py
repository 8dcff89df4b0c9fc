"""Workers as processes on this machine, seen from the HTTP process."""

import asyncio
import io
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from batchwire_server.config.server import ServerSettings
from batchwire_server.faults import WorkerLost
from batchwire_server.ipc.channel import ServerEnd
from batchwire_server.ipc.jobs import Job
from batchwire_server.ipc.lane_jobs import LaneJob
from batchwire_server.ipc.loading import LoadSpec, TakeStock
from batchwire_server.ipc.process_setup import WORKER_ENVIRONMENT
from batchwire_server.ipc.slots import Slot, Slots, nameless_file
from batchwire_server.pool.backend import Reply

_SLOT_BYTES = 128 * 1024  # A smaller result fits the socket's buffer, and needs no slot.
_ANSWER_SECONDS = 30  # For the template to fork or reap; a fork copies the page tables of all the data.
_DISMISS_SECONDS = 1  # For it to reap a worker whose ending nobody needs to know, so that shutting down is quick.
_EXIT_SECONDS = 2  # For the template to run the user's exit handlers.
_STACK_BYTES = 16_384


class _Template:
    """The handle of the template process, from which workers fork."""

    def __init__(self) -> None:
        own, other = socket.socketpair()
        command = [sys.executable, "-P", "-m", "batchwire_server.worker.main"]
        environment = {**os.environ, **WORKER_ENVIRONMENT, "PYTHONUNBUFFERED": "1"}
        environment.pop("BATCHWIRE_TOKEN", None)
        lifeline, self._lifeline = map(io.FileIO, os.pipe(), "rw")
        with other, lifeline:
            # In a session of its own, Ctrl-C reaches the server alone, which then ends the rest in order.
            self._process = subprocess.Popen(
                [*command, str(other.fileno()), str(os.getpid()), str(lifeline.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[other.fileno(), lifeline.fileno()],
                env=environment,
                start_new_session=True,
            )
        self._channel = ServerEnd(own)
        self._turn = asyncio.Lock()
        self.alive = True
        self.workers = 0

    async def ask(self, message: Any, fds: Sequence[int] = (), timeout: float | None = _ANSWER_SECONDS) -> Any:
        # Shielded, as an answer left unread would be taken for the next one.
        answer = await asyncio.shield(self._ask(message, [os.dup(fd) for fd in fds], timeout))
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _ask(self, message: Any, fds: Sequence[int], timeout: float | None) -> Any:
        try:
            async with self._turn:
                if self.alive:
                    self._process.send_signal(signal.SIGCONT)  # Were it stopped, no worker could be replaced.
                    self._channel.send(message, fds)
                    with suppress(EOFError, TimeoutError):
                        return (await asyncio.wait_for(self._channel.receive(), timeout))[0]
                    await self.close()
                return WorkerLost(f"lost its parent process, which {_ending(self._process.returncode or 0)}.")
        finally:
            for fd in fds:
                os.close(fd)

    async def close(self) -> None:
        if not self.alive:
            return
        self.alive = False
        self._channel.close()
        try:
            await self._wait()
        finally:
            with self._lifeline, suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # Also whatever user code started.
        await self._wait()

    async def _wait(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


class _ProcessWorker:
    """The handle of one worker process."""

    def __init__(self, template: _Template, slots: Slots, own: socket.socket, preloaded: bool) -> None:
        self._template, self._slots = template, slots
        self._channel = ServerEnd(own)
        self._stack_file = nameless_file()
        self._assigned: deque[Slot | None] = deque()
        self._pid = 0
        self._died = False
        template.workers += 1
        self.name = ""
        self.load: Hashable = template if preloaded else object()

    async def start(self, other: socket.socket) -> None:
        with other:
            self._pid = await self._template.ask(("fork",), [other.fileno(), self._stack_file])
        self.name = f"process {self._pid}"
        error, _ = await self._receive()
        if error is not None:
            raise error

    def send(self, job: Job | LaneJob | TakeStock, expected_bytes: int) -> None:
        slot = None
        with suppress(OSError):  # Out of descriptors. The socket will do.
            slot = self._slots.take() if expected_bytes >= _SLOT_BYTES else None
        self._assigned.append(slot)
        self._channel.send(job, () if slot is None else [slot.fd])

    async def receive(self) -> Reply:
        (result, start, end), payload = await self._receive()
        slot = self._assigned.popleft()
        if slot is None:
            return Reply(result, payload, is_own=True)
        # A worker that has run out of descriptors never gets the slot, and answers through the socket.
        return Reply(result, slot.view(start, end) if end else payload, partial(self._slots.release, slot))

    async def _receive(self) -> tuple[Any, memoryview]:
        try:
            return await self._channel.receive()
        except EOFError:
            self._died = True
            raise

    async def stop(self, *, hung: bool = False) -> str:
        dismissed = not (hung or self._died)  # Its data was refused, or the server is shutting down.
        ending = "was dismissed."
        try:
            if self._pid:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DISMISS_SECONDS if dismissed else None):
                        ending = f"{_ending(await self._template.ask(('reap', self._pid, hung)))}."
        except WorkerLost as error:
            ending = str(error)
        finally:
            self._template.workers -= 1
            stack = _readable(os.pread(self._stack_file, _STACK_BYTES, 0))
            os.close(self._stack_file)
            self._channel.close()
            for slot in filter(None, self._assigned):
                slot.close()
        if dismissed and self._pid and not self._template.workers:
            await self._template.close()  # The next worker loads anew, and so finds data that has been restored.
        if hung:
            return f"Its stack:\n{stack}" if stack else "It gave no stack, so it was probably stopped."
        return f"{ending} Its stack:\n{stack}" if stack else ending


def _readable(dump: bytes) -> str:
    """Without the long list of modules that faulthandler adds to a crash."""
    return dump.decode(errors="replace").partition("\nExtension modules:")[0].strip()


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = " (out of memory?)" if -code == signal.SIGKILL else ""
    return f"was killed by {next((known.name for known in signal.Signals if known == -code), -code)}{hint}"


class Processes:
    """The backend whose workers are local processes."""

    def __init__(self, spec: LoadSpec, settings: ServerSettings, workers: int) -> None:
        method = settings.start_method or ("fork" if sys.platform == "linux" else "spawn")
        self._preload = method == "fork"
        self._launch = (spec, settings.model_copy(update={"token": None}), self._preload)
        self._slots = Slots(most_spare=2 * workers + 4)
        self._template: _Template | None = None
        self._starting = asyncio.Lock()

    async def start_worker(self, lane: bool = False) -> _ProcessWorker:
        async with self._starting:
            if self._template is None or not self._template.alive:
                self._template = _Template()
                try:
                    await self._template.ask(self._launch, timeout=None)
                except Exception:
                    await self._template.close()
                    raise
        own, other = socket.socketpair()
        worker = _ProcessWorker(self._template, self._slots, own, self._preload)
        try:
            await worker.start(other)
        except BaseException as error:
            ending = await worker.stop()
            if isinstance(error, EOFError):
                raise WorkerLost(ending) from None
            raise
        return worker

    async def close(self) -> None:
        self._slots.close()
        if self._template is not None:
            await self._template.close()
