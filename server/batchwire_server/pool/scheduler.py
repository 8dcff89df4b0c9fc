"""The worker pool: a first-come, first-served queue of jobs, and the workers that take them.

Each worker has a supervisor, a task that starts it and replaces it whenever it dies or hangs. Between its bounds, the
pool adds supervisors while jobs wait, and ends those whose workers stay idle.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from batchwire.errors import BatchwireError, SettingsError, UnavailableError
from batchwire_server.faults import KilledWorkers, NodeLost, WorkerLost
from batchwire_server.ipc.jobs import Job, name_job
from batchwire_server.ipc.loading import Stock
from batchwire_server.pool.admission import Admission
from batchwire_server.pool.backend import Reply, Worker

logger = logging.getLogger("batchwire")

ATTEMPTS = 3  # Workers that one job may cost. One or two deaths can be chance; three are the job's doing.
_RESTART_SECONDS = (0.1, 10)  # The first and the longest pause after a worker fails to start.
_CHECK_SECONDS = 0.1  # Between checks of the queue.
_BACKLOG_CHECKS = 5  # Jobs must wait at this many checks in a row for the pool to grow.


@dataclass(eq=False)
class _Request:
    """A job that is queued or running, and the future of its reply."""

    job: Job
    future: asyncio.Future[Reply]
    expected_bytes: int
    attempts: int
    affinity: object
    deaths: int = 0


@dataclass(eq=False)
class _LiveWorker:
    """A worker that takes jobs, and those that it has."""

    worker: Worker
    deadline: asyncio.Timeout
    running: deque[_Request] = field(default_factory=deque)
    since: float = field(default_factory=time.monotonic)  # When the first of `running` began, or the last job ended.
    supervisor: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)


class Pool:
    """A queue of jobs, and from `least` to `most` workers."""

    def __init__(
        self, admission: Admission, most: int, timeout: float, least: int | None = None, idle_timeout: float = 60
    ) -> None:
        self._admission, self._timeout, self._idle_timeout = admission, timeout, idle_timeout
        self.least, self.most = least or most, most
        self.size = self.least  # Supervisors, with or without a worker.
        self._autoscaler: asyncio.Task[None] | None = None
        self._queue: deque[_Request] = deque()
        self._live: list[_LiveWorker] = []
        self._supervisors: set[asyncio.Task[None]] = set()
        self.datasets = admission.datasets
        self.started = self._is_closed = False
        self.restarts = 0
        self.busy_seconds = 0.0

    @property
    def stock(self) -> Stock:
        return self._admission.stock

    @property
    def alive(self) -> int:
        return len(self._live)

    @property
    def busy(self) -> int:
        return sum(bool(live.running) for live in self._live)

    @property
    def queued(self) -> int:
        return sum(not request.future.done() for request in self._queue)

    @property
    def depth(self) -> int:
        """Jobs that keep it busy: two a worker while its last result travels, and two more for uneven batches."""
        return 2 * self.size + 2

    @property
    def is_crowded(self) -> bool:
        return len(self._queue) >= self.depth

    async def start(self) -> None:
        """Returns once the first worker has loaded and described every dataset."""
        try:
            first = await self._admission.new_worker()
        except WorkerLost as error:
            raise SettingsError(f"While it loaded the data, the first worker {error}") from None
        self._add_supervisors([first, *[None] * (self.least - 1)])
        if self.least < self.most:
            self._autoscaler = asyncio.create_task(self._autoscale())
        await asyncio.sleep(0)
        self.started = True

    async def close(self) -> None:
        tasks = [*self._supervisors, *filter(None, [self._autoscaler])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._is_closed = True
        self._dispatch()

    def make_room(self) -> None:
        """Ends the spare workers that are idle now, so that another pool can have their CPUs."""
        if not self.queued:
            self._scale_down(time.monotonic(), 0)

    def submit(
        self,
        job: Job,
        *,
        expected_bytes: int = 0,
        attempts: int = ATTEMPTS,
        affinity: object = None,
        owner: Hashable = None,
    ) -> asyncio.Future[Reply]:
        """Cancel the future to drop the job. A job may wait in a busy worker behind one of the same `affinity`.

        The `owner` is the training job that it is for: all ranks of one pass the same value.
        """
        request = _Request(job, asyncio.get_running_loop().create_future(), expected_bytes, attempts, affinity)
        self._queue.append(request)
        self._dispatch()
        return request.future

    async def run(self, job: Job, attempts: int = ATTEMPTS, *, owner: Hashable = None) -> tuple[Any, bytes]:
        """A job's result and payload. Raises the error that it ended in."""
        reply = await self.submit(job, attempts=attempts, owner=owner)
        payload = bytes(reply.payload)
        reply.release()
        return reply.result, payload

    async def new_lane(self) -> tuple[Worker, bool]:
        """As `Admission.new_lane`. The worker is outside the pool's size, and is the caller's to stop."""
        return await self._admission.new_lane()

    def _add_supervisors(self, workers: list[Worker | None]) -> None:
        for worker in workers:
            self._supervisors.add(supervisor := asyncio.create_task(self._supervise(worker)))
            supervisor.add_done_callback(self._supervisors.discard)

    async def _autoscale(self) -> None:
        checks, last_backlog = 0, time.monotonic()
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            now, size = time.monotonic(), self.size
            checks, last_backlog = (checks + 1, now) if self.queued else (0, last_backlog)
            # Doubling waits for the workers before to start, so a full cluster is not asked for ever more.
            if checks >= _BACKLOG_CHECKS and self.alive == size < self.most:
                checks, self.size = 0, min(2 * size, self.most)
                self._add_supervisors([None] * (self.size - size))
            else:
                self._scale_down(now - self._idle_timeout, last_backlog)
            if self.size != size:
                logger.info("The pool goes from %d to %d workers.", size, self.size)

    def _scale_down(self, idle_before: float, last_backlog: float) -> None:
        """Jobs go to the first idle worker, so the last ones stay idle when there are too many."""
        empty = self._supervisors - {live.supervisor for live in self._live} if last_backlog < idle_before else ()
        idle = [live.supervisor for live in reversed(self._live) if not live.running and live.since < idle_before]
        for supervisor in [*empty, *idle]:
            if supervisor is not None and not supervisor.cancelling() and self.size > self.least:
                self.size -= 1
                supervisor.cancel()

    def _dispatch(self) -> None:
        if self._is_closed:
            self._fail_queue("The server is shutting down, or has dropped this variant.")
        while self._queue:
            request = self._queue[0]
            if not request.future.done():
                live = self._worker_for(request)
                if live is None:
                    return
                live.running.append(request)
                live.worker.send(request.job, request.expected_bytes)
                if len(live.running) == 1:
                    self._start_clock(live)
            self._queue.popleft()

    def _worker_for(self, request: _Request) -> _LiveWorker | None:
        behind = None
        for live in self._live:
            if live.deadline.expired() or (live.supervisor is not None and live.supervisor.cancelling()):
                continue
            if not live.running:
                return live
            first, *others = live.running
            # A suspect runs alone. On Ray, its reply may be lost when the job behind it kills the worker.
            if request.affinity is not None and first.affinity is request.affinity and not (others or first.deaths):
                behind = live if behind is None or live.since < behind.since else behind
        return behind

    def _start_clock(self, live: _LiveWorker) -> None:
        live.since = time.monotonic()
        if not live.deadline.expired():
            live.deadline.reschedule(asyncio.get_running_loop().time() + self._timeout if live.running else None)

    async def _supervise(self, worker: Worker | None) -> None:
        pause = _RESTART_SECONDS[0]
        while True:
            try:
                worker = worker or await self._admission.new_worker()
            except (BatchwireError, WorkerLost, OSError) as error:
                reason = f"A new worker {error}" if isinstance(error, WorkerLost) else str(error)
                logger.error("%s", reason)
                if not self._live:
                    self._fail_queue(f"The server has no workers. {reason}")
                await asyncio.sleep(pause)
                pause = min(2 * pause, _RESTART_SECONDS[1])
                continue
            await self._use(worker)
            worker, pause = None, _RESTART_SECONDS[0]

    async def _use(self, worker: Worker) -> None:
        """Until it is lost."""
        live = _LiveWorker(worker, asyncio.timeout(None))
        try:
            async with live.deadline:
                self._live.append(live)
                try:
                    while True:
                        self._dispatch()
                        self._settle(live, await worker.receive())
                finally:
                    self._live.remove(live)
        except Exception as error:
            if not isinstance(error, EOFError | TimeoutError):  # Its jobs must not be left waiting for ever.
                logger.exception("Cannot deal with a worker (%s).", worker.name)
            await self._replace(live, hung=isinstance(error, TimeoutError), blame=not isinstance(error, NodeLost))
        except asyncio.CancelledError:
            self._queue.extend(live.running)
            await worker.stop()
            raise

    def _settle(self, live: _LiveWorker, reply: Reply) -> None:
        request = live.running.popleft()
        self.busy_seconds += time.monotonic() - live.since
        self._start_clock(live)
        if request.future.done() or isinstance(reply.result, BatchwireError):
            reply.release()
            if not request.future.done():
                request.future.set_exception(reply.result)
        else:
            request.future.set_result(reply)

    async def _replace(self, live: _LiveWorker, hung: bool, blame: bool) -> None:
        self.restarts += 1
        suspect = live.running.popleft() if live.running and blame else None
        self._queue.extendleft(reversed(live.running))
        self._dispatch()
        try:
            ending = await live.worker.stop(hung=hung)
        except asyncio.CancelledError:  # The pool shrank meanwhile, and its job must not go with it.
            self._queue.extendleft(filter(None, [suspect]))
            self._dispatch()
            raise
        if hung:
            ending = f"was still at it after batch_timeout={self._timeout:g} seconds. {ending}"
        doing = f", on {name_job(suspect.job)}" if suspect else ""
        logger.warning("Replacing a worker (%s%s), which %s", live.worker.name, doing, ending)
        if suspect is None or suspect.future.done():
            return
        suspect.deaths += 1
        if suspect.deaths < suspect.attempts:
            self._queue.appendleft(suspect)
            self._dispatch()
        else:
            suspect.future.set_exception(KilledWorkers(name_job(suspect.job), suspect.deaths, ending))

    def _fail_queue(self, reason: str) -> None:
        while self._queue:
            if not (future := self._queue.popleft().future).done():
                future.set_exception(UnavailableError(reason))
