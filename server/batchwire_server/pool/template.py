"""The template process, from which local workers fork, seen from the HTTP process."""

import asyncio
import io
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from batchwire_server.faults import WorkerLost
from batchwire_server.ipc.channel import ServerEnd
from batchwire_server.ipc.process_setup import WORKER_ENVIRONMENT
from batchwire_server.ipc.worker_file import activity_of, new_worker_file
from batchwire_server.pool.loading import LoadWatch

_ANSWER_SECONDS = 30  # For the template to fork or reap; a fork copies the page tables of all the data.
_EXIT_SECONDS = 2  # For the template to run the user's exit handlers.


class Template:
    """The handle of the template process."""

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

    async def launch(self, message: Any, watch: LoadWatch, preloads: bool) -> None:
        """Tells it what to load, and waits until it has."""
        with io.FileIO(new_worker_file()) as file:
            inspect = partial(asyncio.to_thread, activity_of, self._process.pid, file.fileno())
            await watch.bound(self.ask(message, [file.fileno()], timeout=None), inspect, is_load=preloads)

    async def ask(self, message: Any, fds: Sequence[int] = (), timeout: float | None = _ANSWER_SECONDS) -> Any:
        with ExitStack() as opened:
            copies = [opened.enter_context(io.FileIO(os.dup(fd))).fileno() for fd in fds]
            asking = self._ask(message, copies, opened.pop_all(), timeout)
        answer = await asyncio.shield(asking)  # An answer left unread would be taken for the next one.
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _ask(self, message: Any, fds: Sequence[int], closer: ExitStack, timeout: float | None) -> Any:
        with closer:
            async with self._turn:
                if self.alive:
                    self._process.send_signal(signal.SIGCONT)  # Were it stopped, no worker could be replaced.
                    self._channel.send(message, fds)
                    try:
                        return (await asyncio.wait_for(self._channel.receive(), timeout))[0]
                    except (EOFError, TimeoutError) as error:
                        await self.close()
                        if isinstance(error, TimeoutError):
                            return WorkerLost(f"lost its parent process, which gave no answer for {timeout:g} seconds.")
                return WorkerLost(f"lost its parent process, which {name_ending(self._process.returncode or 0)}.")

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


def name_ending(code: int) -> str:
    """How a process with this exit code ended."""
    if code >= 0:
        return f"exited with code {code}"
    hint = " (out of memory?)" if -code == signal.SIGKILL else ""
    return f"was killed by {next((known.name for known in signal.Signals if known == -code), -code)}{hint}"
