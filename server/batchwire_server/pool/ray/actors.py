"""Ray actors as the pool's workers, seen from the HTTP process.

A lost actor is replaced by a new one, not restarted in place, so that its data is checked before it gets work.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from batchwire.errors import SettingsError
from batchwire_server.config.server import ServerSettings
from batchwire_server.faults import NodeLost, WorkerLost
from batchwire_server.ipc.code import code_root
from batchwire_server.ipc.jobs import Job
from batchwire_server.ipc.lane_jobs import LaneJob
from batchwire_server.ipc.loading import LoadSpec, TakeStock
from batchwire_server.ipc.ray_actor import ActorAddress, BatchwireWorker, read_stack
from batchwire_server.pool.backend import Reply

logger = logging.getLogger("batchwire")

_PING_SECONDS = 2  # Ray reports a death only to a caller, so an idle actor is called this often.
_PLACEMENT_SECONDS = 30  # After this long without room for an actor, the log says so.
_STACK_SECONDS = 15  # For a task on a hung actor's node to fetch its stack.


class _ActorWorker:
    """The handle of one actor."""

    load: Hashable = None

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._where: ActorAddress | None = None
        self._calls: deque[tuple[Any, Any]] = deque()  # For each job: a ping before it if the actor was idle, and it.
        self._sent = asyncio.Event()
        self._ending = "was stopped."
        self.name, self.is_stopped = "a Ray actor", False

    async def start(self, *launch: Any) -> None:
        notice = "A worker is waiting for a free CPU in the Ray cluster."
        reminder = asyncio.get_running_loop().call_later(_PLACEMENT_SECONDS, logger.info, notice)
        try:
            self._where = where = await self._actor.locate.remote()
        finally:
            reminder.cancel()
        self.name = f"Ray actor {where.pid} on {where.host}"
        if (error := await self._actor.load.remote(*launch)) is not None:
            raise SettingsError(f"On the Ray node {where.host}: {error}")

    def send(self, job: Job | LaneJob | TakeStock, expected_bytes: int) -> None:
        self._calls.append((None if self._calls else self._actor.ping.remote(), self._actor.run.remote(job)))
        self._sent.set()

    async def receive(self) -> Reply:
        began = False
        try:
            while not self._calls:
                self._sent.clear()
                try:
                    async with asyncio.timeout(_PING_SECONDS):
                        await self._sent.wait()
                except TimeoutError:
                    await self._actor.ping.remote()
            ping, call = self._calls[0]
            try:
                result, payload = await call
            except RayError:
                await (ping or asyncio.sleep(0))
                began = True
                raise
        except RayError as error:
            self._ending = f"was lost. Ray says: {_last_line(error)}"
            raise (EOFError if began and _is_own_death(error) else NodeLost) from None
        self._calls.popleft()
        return Reply(result, payload.data)

    async def stop(self, *, hung: bool = False) -> str:
        stack, self.is_stopped = "", True
        try:
            if hung and self._where is not None:
                there = NodeAffinitySchedulingStrategy(self._where.node, soft=False)
                task = ray.remote(read_stack).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
                with suppress(RayError, OSError, TimeoutError):
                    stack = await asyncio.wait_for(task.remote(self._where), _STACK_SECONDS)
        finally:
            ray.kill(self._actor)
        if hung:
            return f"Its stack:\n{stack}" if stack else "It gave no stack."
        return self._ending


def _is_own_death(error: RayError) -> bool:
    """Ray tells the loss of a process from the loss of its node only in words."""
    if isinstance(error, ActorDiedError):
        return "worker process has died" in str(error)
    return isinstance(error, OutOfMemoryError | RayTaskError)


def _last_line(error: RayError) -> str:
    return str(error).strip().rpartition("\n")[2]


class Actors:
    """The backend whose workers are Ray actors."""

    def __init__(self, spec: LoadSpec, settings: ServerSettings, is_first: bool) -> None:
        roots = dict.fromkeys(filter(None, (code_root(target, Path.cwd()) for target in spec.targets.values())))
        self._launch = spec, settings.model_copy(update={"token": None}), Path.cwd(), list(roots)
        self._is_first = is_first
        self._guest: _ActorWorker | None = None
        self._kind = ray.remote(BatchwireWorker)

    async def start_worker(self, lane: bool = False) -> _ActorWorker:
        # A stream needs all its lanes at once, so lanes that waited for CPUs could wait for ever.
        # So could a later pool, whose CPUs the first may hold: one of its workers takes none.
        is_guest = not (lane or self._is_first) and (self._guest is None or self._guest.is_stopped)
        cpus = 0 if lane or is_guest else 1
        worker = _ActorWorker(self._kind.options(num_cpus=cpus, scheduling_strategy="SPREAD").remote())
        self._guest = worker if is_guest else self._guest
        try:
            await worker.start(*self._launch)
        except BaseException as error:
            await worker.stop()
            if isinstance(error, RayError):
                raise WorkerLost(f"could not start on Ray, where every node needs batchwire[ray]: {error}") from None
            raise
        return worker

    async def close(self) -> None:
        """Each actor has been stopped by its owner."""
