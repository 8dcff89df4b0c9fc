"""Workers as processes on this machine, seen from the HTTP process."""

import asyncio
import os
import signal
import socket
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from batchwire_server.config.server import ServerSettings
from batchwire_server.faults import WorkerLost
from batchwire_server.ipc.channel import ServerEnd
from batchwire_server.ipc.jobs import Job
from batchwire_server.ipc.lane_jobs import LaneJob
from batchwire_server.ipc.loading import LoadSpec, TakeStock
from batchwire_server.ipc.slots import Slot, Slots
from batchwire_server.ipc.worker_file import activity_of, new_worker_file, read_stack, recall, seconds_since_progress
from batchwire_server.pool.backend import Reply
from batchwire_server.pool.loading import LoadWatch
from batchwire_server.pool.template import Template, name_ending

_SLOT_BYTES = 128 * 1024  # A smaller result fits the socket's buffer, and needs no slot.
_DISMISS_SECONDS = 1  # For the template to reap a worker whose ending nobody needs, so that shutting down is quick.


class _ProcessWorker:
    """The handle of one worker process."""

    def __init__(self, template: Template, slots: Slots, own: socket.socket, preloaded: bool) -> None:
        self._template, self._slots = template, slots
        self._channel = ServerEnd(own)
        self._file = new_worker_file()
        self._assigned: deque[Slot | None] = deque()
        self._pid = self._jobs = 0
        self._died = False
        template.workers += 1
        self.name = ""
        self.load: Hashable = template if preloaded else object()

    async def start(self, other: socket.socket, watch: LoadWatch) -> None:
        with other:
            self._pid = await self._template.ask(("fork",), [other.fileno(), self._file])
        self.name = f"process {self._pid}"
        inspect = partial(asyncio.to_thread, activity_of, self._pid, self._file)
        error, _ = await watch.bound(self._receive(), inspect, is_load=self.load is not self._template)
        if error is not None:
            raise error

    def send(self, job: Job | LaneJob | TakeStock, expected_bytes: int) -> None:
        self._jobs += 1
        slot = None
        with suppress(OSError):  # Out of descriptors. The socket will do.
            slot = self._slots.take(expected_bytes) if expected_bytes >= _SLOT_BYTES else None
        self._assigned.append(slot)
        self._channel.send(job, () if slot is None else [slot.fd])

    def recall(self) -> None:
        recall(self._file, self._jobs - len(self._assigned) + 1)

    def interrupt(self) -> None:
        if self._template.alive:  # Which keeps the process id from passing to another.
            with suppress(OSError):
                os.kill(self._pid, signal.SIGINT)

    async def seconds_since_progress(self) -> float:
        return seconds_since_progress(self._file)

    async def receive(self) -> Reply:
        (result, start, end, outgrown), payload = await self._receive()
        reply = self._reply(result, start, end, payload)
        reply.outgrown = outgrown
        return reply

    def _reply(self, result: Any, start: int, end: int, payload: memoryview) -> Reply:
        slot = self._assigned.popleft()
        if slot is None:
            return Reply(result, payload, is_own=True)
        # A worker that has run out of descriptors never gets the slot, and answers through the socket.
        slot.fit(end)
        view = slot.view(start, end) if end else payload
        return Reply(result, view, partial(self._slots.release, slot), slot_bytes=slot.bytes)

    async def _receive(self) -> tuple[Any, memoryview]:
        try:
            return await self._channel.receive()
        except EOFError:
            self._died = True
            raise

    async def stop(self, *, hung: bool = False, refused: bool = False) -> str:
        dismissed = not (hung or self._died)
        ending = "was dismissed."
        try:
            if self._pid:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DISMISS_SECONDS if dismissed else None):
                        ending = f"{name_ending(await self._template.ask(('reap', self._pid, hung)))}."
        except WorkerLost as error:
            ending = str(error)
        finally:
            self._template.workers -= 1
            stack = read_stack(self._file)
            os.close(self._file)
            self._channel.close()
            for slot in filter(None, self._assigned):
                slot.close()
        if refused and not self._template.workers:
            await self._template.close()  # The next worker loads anew, and so finds data that has been restored.
        if hung:
            return f"Its stack:\n{stack}" if stack else "It gave no stack, so it was probably stopped."
        return f"{ending} Its stack:\n{stack}" if stack else ending


class Processes:
    """The backend whose workers are local processes."""

    def __init__(self, spec: LoadSpec, settings: ServerSettings, slots: Slots, watch: LoadWatch) -> None:
        self._preload, self._watch = settings.forks, watch
        self._launch = (spec, settings.model_copy(update={"token": None}), self._preload)
        self._slots = slots
        self._template: Template | None = None
        self._launching: asyncio.Task[Template] | None = None

    async def start_worker(self, lane: bool = False) -> _ProcessWorker:
        if (template := self._template) is None or not template.alive:
            # All who wait share one try and its outcome, or a load that hangs would hold them up one after another.
            if self._launching is None or self._launching.done():
                self._launching = asyncio.create_task(self._new_template())
                self._launching.add_done_callback(lambda task: task.cancelled() or task.exception())
            template = await asyncio.shield(self._launching)
        own, other = socket.socketpair()
        worker = _ProcessWorker(template, self._slots, own, self._preload)
        try:
            await worker.start(other, self._watch)
        except BaseException as error:
            ending = await worker.stop()
            if isinstance(error, EOFError):
                raise WorkerLost(ending) from None
            raise
        return worker

    async def _new_template(self) -> Template:
        template = Template()
        try:
            await template.launch(self._launch, self._watch, self._preload)
        except BaseException:
            await template.close()
            raise
        self._template = template
        return template

    async def close(self) -> None:
        self._slots.close()
        if self._launching is not None:
            self._launching.cancel()
            await asyncio.wait([self._launching])
        if self._template is not None:
            await self._template.close()
