"""Ray actors as the pool's workers, seen from the HTTP process.

A lost actor is replaced by a new one, not restarted in place, so that its data is checked before it gets work.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from batchwire.errors import SettingsError
from batchwire_server.config.server import ServerSettings
from batchwire_server.faults import LoadHung, NodeLost, WorkerLost
from batchwire_server.ipc.code import code_root
from batchwire_server.ipc.jobs import Job
from batchwire_server.ipc.lane_jobs import LaneJob
from batchwire_server.ipc.loading import LoadSpec, TakeStock
from batchwire_server.ipc.ray_actor import (
    ActorAddress,
    BatchwireWorker,
    actor_progress,
    hung_stack,
    loading_activity,
    recall_job,
)
from batchwire_server.ipc.worker_file import Activity
from batchwire_server.pool.backend import Reply
from batchwire_server.pool.loading import LoadWatch

logger = logging.getLogger("batchwire")

_PING_SECONDS = 2  # Ray reports a death only to a caller, so an idle actor is called this often.
_PLACEMENT_SECONDS = 30  # After this long without room for an actor, the log says so.
_LAUNCH_SECONDS = 120  # For Ray to start an actor that needs no CPU, and so has nothing to wait for.
_STACK_SECONDS = 15  # For a task on a hung actor's node to fetch its stack.
_WAITING = "A worker is waiting for a free CPU in the Ray cluster."


class _ActorWorker:
    """The handle of one actor."""

    load: Hashable = None

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._where: ActorAddress | None = None
        self._calls: deque[tuple[Any, Any]] = deque()  # For each job: a ping before it if the actor was idle, and it.
        self._answered = 0
        self._sent = asyncio.Event()
        self._ending = "was stopped."
        self.name, self.is_stopped = "a Ray actor", False

    async def start(self, launch: tuple[Any, ...], watch: LoadWatch, needs_cpu: bool) -> None:
        self._where = where = await (self._await_cpu(watch) if needs_cpu else self._await_launch())
        self.name = f"Ray actor {where.pid} on {where.host}"
        error = await watch.bound(self._actor.load.remote(*launch), self._inspect)
        if error is not None:
            raise SettingsError(f"On the Ray node {where.host}: {error}")

    async def _await_cpu(self, watch: LoadWatch) -> ActorAddress:
        """For as long as it takes, since the request is what makes Ray's autoscaler add a node. Jobs do not wait so."""
        placed = asyncio.ensure_future(self._actor.locate.remote())
        watch.delay = watch.delay or _WAITING
        try:
            if not (await asyncio.wait([placed], timeout=_PLACEMENT_SECONDS))[0]:
                logger.info(_WAITING)
            where: ActorAddress = await placed
        finally:
            placed.cancel()
            watch.delay = "" if watch.delay is _WAITING else watch.delay
        return where

    async def _await_launch(self) -> ActorAddress:
        try:
            where: ActorAddress = await asyncio.wait_for(self._actor.locate.remote(), _LAUNCH_SECONDS)
        except TimeoutError:
            raise LoadHung(f"Ray has not started an actor within {_LAUNCH_SECONDS} seconds.") from None
        return where

    async def _inspect(self) -> Activity:
        found = Activity(cpu_seconds=None)
        with suppress(RayError, OSError, TimeoutError):
            found = await asyncio.wait_for(self._on_its_node(loading_activity), _STACK_SECONDS)
        return found

    def _on_its_node(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A task beside the actor, which itself takes no call while it is busy."""
        assert self._where is not None
        there = NodeAffinitySchedulingStrategy(self._where.node, soft=False)
        task = _as_task(function).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        return task.remote(self._where, *arguments)

    def recall(self) -> None:
        self._on_its_node(recall_job, self._answered + 1)

    def interrupt(self) -> None:
        """Actors are not forked from one process, so they inherit no lock that this one could leave held."""

    async def seconds_since_progress(self) -> float:
        with suppress(RayError, OSError, TimeoutError):
            return float(await asyncio.wait_for(self._on_its_node(actor_progress), _STACK_SECONDS))
        return math.inf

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
                result, payload, outgrown = await call
            except RayError:
                await (ping or asyncio.sleep(0))
                began = True
                raise
        except RayError as error:
            self._ending = f"was lost. Ray says: {_last_line(error)}"
            raise (EOFError if began and _is_own_death(error) else NodeLost) from None
        self._calls.popleft()
        self._answered += 1
        return Reply(result, payload.data, outgrown=outgrown)

    async def stop(self, *, hung: bool = False, refused: bool = False) -> str:
        stack, self.is_stopped = "", True
        try:
            if hung and self._where is not None:
                with suppress(RayError, OSError, TimeoutError):
                    stack = await asyncio.wait_for(self._on_its_node(hung_stack), _STACK_SECONDS)
        finally:
            ray.kill(self._actor)
        if hung:
            return f"Its stack:\n{stack}" if stack else "It gave no stack."
        return self._ending


@cache
def _as_task(function: Callable[..., Any]) -> Any:
    return ray.remote(function)


def _is_own_death(error: RayError) -> bool:
    """Ray tells the loss of a process from the loss of its node only in words."""
    if isinstance(error, ActorDiedError):
        return "worker process has died" in str(error)
    return isinstance(error, OutOfMemoryError | RayTaskError)


def _last_line(error: RayError) -> str:
    return str(error).strip().rpartition("\n")[2]


class Actors:
    """The backend whose workers are Ray actors."""

    def __init__(self, spec: LoadSpec, settings: ServerSettings, is_first: bool, watch: LoadWatch) -> None:
        roots = dict.fromkeys(filter(None, (code_root(target, Path.cwd()) for target in spec.targets.values())))
        self._launch = spec, settings.model_copy(update={"token": None}), Path.cwd(), list(roots)
        self._is_first, self._watch = is_first, watch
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
            await worker.start(self._launch, self._watch, needs_cpu=bool(cpus))
        except BaseException as error:
            await worker.stop()
            if isinstance(error, RayError):
                raise WorkerLost(f"could not start on Ray, where every node needs batchwire[ray]: {error}") from None
            raise
        return worker

    async def close(self) -> None:
        """Each actor has been stopped by its owner."""
