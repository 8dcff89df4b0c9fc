"""One lane, seen from the HTTP process: a worker of its own, which is replaced and replayed when it is lost."""

import asyncio
import logging
from collections import deque
from typing import Protocol

from batchwire.errors import BatchwireError, DataError
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.faults import KilledWorkers, NodeLost, WorkerLost
from batchwire_server.ipc.lane_jobs import LaneJob, LaneResult, Made, OpenLane, PassSpec, ReadLane, Replay
from batchwire_server.pool.scheduler import ATTEMPTS
from batchwire_server.sessions.streams.lanes.shortcuts import Shortcuts
from batchwire_server.sessions.streams.lanes.workers import LaneWorker, LaneWorkers

logger = logging.getLogger("batchwire")

_JOB_BATCHES = 256
_AHEAD_SECONDS = 1.0  # Of work that a lane keeps in hand, to cover another's opening of a file.
_AHEAD_BATCHES = 1024


class Owner(Protocol):
    """What a lane needs of its hub."""

    spec: PassSpec

    def wanted(self) -> tuple[int, int]:
        """Of each lane's coming batches: how many nobody will read, and the most that anybody may."""
        ...

    def wants_palette(self) -> bool: ...

    def notify(self) -> None: ...

    def watch(self, lane: int, marks: list[str]) -> None: ...

    def took_shortcut(self) -> None: ...

    def cannot_replay(self, reason: str) -> None:
        """Raises `StateError`, unless a fresh pass is allowed."""


class _Lost(Exception):
    """The death or the hang of a lane's worker, which is yet to be made good."""


class Lane:
    """The batches that one lane has made and its hub has yet to take."""

    def __init__(self, workers: LaneWorkers, settings: ServerSettings, owner: Owner, number: int) -> None:
        self._workers, self._timeout, self._owner, self.number = workers, settings.batch_timeout, owner, number
        self._most_bytes = min(settings.read_ahead_mb, settings.memory_mb / 4) * MB / 2 / owner.spec.facts.lanes
        self._shortcuts = Shortcuts(settings.cache_dir, owner.spec, number)
        self.queue: deque[tuple[Made, bytes]] = deque()
        self.bytes = 0
        self.taken = self.digest = 0  # After the last batch that it has made.
        self.replay: tuple[int, int] | None = None  # The samples that it has passed over, and must.
        self.warnings: list[str] = []
        self.is_done = False  # Nothing will be added to the queue.
        self.error: BatchwireError | None = None
        self.room = asyncio.Event()
        self._worker: LaneWorker | None = None
        self._seconds, self._size = 0.0, 0.0  # Of one batch.
        self._deaths = self._careful = 0

    def pop(self) -> tuple[Made, bytes]:
        made, data = self.queue.popleft()
        self.bytes -= len(data)
        self.room.set()
        return made, data

    async def seek(self, count: int, may_skip: bool = False) -> bool:
        """In a new pass. Afterwards `taken` and `digest` say where it has arrived. True if that was by a shortcut."""
        shortcut = await asyncio.to_thread(self._shortcuts.before, count) if may_skip and count else None
        while True:
            try:
                await self._replay(count, shortcut)
                return shortcut is not None
            except _Lost:
                shortcut = None
            except DataError as error:
                if shortcut is None:
                    raise
                logger.info("Replaying all of %s, since its state_dict is no way back. %s", self._doing(), error)
                shortcut = None
            finally:
                self.replay = None

    async def fill(self) -> None:
        """Until the lane ends or fails."""
        try:
            while not self.is_done:
                try:
                    await self._read()
                except _Lost:
                    await self._recover()
        except BatchwireError as error:
            self.error, self.is_done = error, True
            self._owner.notify()
        self.stop()

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            self._workers.give_back(worker)

    async def _replay(self, count: int, shortcut: bytes | None) -> None:
        self.stop()
        self.replay = 0, count
        await self._start()
        while True:
            result, _ = await self._ask(Replay(count, shortcut))
            if result.error is not None:
                raise result.error
            self.replay, shortcut = (result.taken, count), None
            if result.is_ready:
                self.taken, self.digest = result.taken, result.digest
                return

    async def _read(self) -> None:
        while True:
            held = len(self.queue)
            dry, most = (count - held for count in self._owner.wanted())
            is_full = self.bytes > self._most_bytes or held * self._seconds > _AHEAD_SECONDS or held > _AHEAD_BATCHES
            if most > 0 and (held < 2 or not is_full):
                break
            self.room.clear()
            await self.room.wait()
        # After a death each batch goes alone, so that those before a deadly one are delivered.
        most = 1 if self._careful > 0 or not self._seconds else min(most, _JOB_BATCHES)
        result, payload = await self._ask(ReadLane(most, max(0, dry), self._owner.wants_palette()))
        start = 0
        for made in result.made:
            self.queue.append((made, payload[start : made.end]))
            self.taken, self.digest, start = made.taken, made.digest, made.end
        if count := len(result.made):
            self.bytes += start
            self._seconds, self._size = result.seconds / count, start
            self._deaths, self._careful = 0, self._careful - count
        self.warnings += result.warnings
        if result.error is not None:
            raise result.error
        self.is_done = result.ended
        self._owner.watch(self.number, result.marks)
        self._owner.notify()
        if result.shortcut is not None:
            await asyncio.to_thread(self._shortcuts.keep, result.shortcut)

    async def _recover(self) -> None:
        self._careful, (taken, digest) = _JOB_BATCHES, (self.taken, self.digest)
        if self._owner.spec.facts.repeats or not taken:
            if await self.seek(taken, may_skip=True):
                if self.digest == digest:
                    self._owner.took_shortcut()
                else:
                    await self.seek(taken)
            if self.digest == digest:
                return
        self._owner.cannot_replay(f"Lane {self.number} was lost after {taken:,} samples, and does not repeat them")
        await self.seek(0)

    async def _start(self) -> None:
        try:
            self._worker = worker = await self._workers.take()
        except (WorkerLost, OSError) as error:
            self._count_death(str(error))
            await asyncio.sleep(self._deaths)
            raise _Lost from None
        spec = self._owner.spec
        is_checked = worker.is_checked or spec.name in worker.compared
        result, _ = await self._ask(OpenLane(spec, self.number, is_checked, self._workers.forks))
        if result.error is not None:
            worker.is_busy = True  # So that no other lane gets it.
            raise result.error
        worker.compared.add(spec.name)

    async def _ask(self, job: LaneJob) -> tuple[LaneResult, bytes]:
        assert self._worker is not None
        own, worker = self._worker, self._worker.worker
        own.is_busy = True
        worker.send(job, int(self._size) if isinstance(job, ReadLane) else 0)
        try:
            async with asyncio.timeout(self._timeout):
                reply = await worker.receive()
        except (EOFError, TimeoutError) as error:
            self._worker, hung = None, isinstance(error, TimeoutError)
            ending = await self._workers.stop(own, hung)
            if hung:
                ending = f"was still at it after batch_timeout={self._timeout:g} seconds. {ending}"
            self._workers.pool.restarts += 1
            logger.warning("Replacing a worker (%s, on %s), which %s", worker.name, self._doing(), ending)
            if not isinstance(error, NodeLost):
                self._count_death(ending)
            raise _Lost from None
        payload, own.is_busy = bytes(reply.payload), False
        reply.release()
        return reply.result, payload

    def _count_death(self, ending: str) -> None:
        self._deaths += 1
        if self._deaths >= ATTEMPTS:
            raise KilledWorkers(self._doing(), self._deaths, ending)

    def _doing(self) -> str:
        spec, taken = self._owner.spec, self.taken if self.replay is None else self.replay[0]
        return f"lane {self.number} of epoch {spec.epoch} of {spec.name!r}, after {taken:,} samples"
