"""The worker pool: its jobs, its size, and the patrol that keeps any one of them from holding up the others.

Between its bounds, the pool grows while jobs wait, and shrinks when workers stay idle. A job cannot be paused, so while
long ones occupy the workers that are due to another owner, extra workers stand in for those.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Hashable
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.faults import WorkerLost
from batchwire_server.ipc.jobs import Job
from batchwire_server.ipc.loading import Stock
from batchwire_server.pool.admission import Admission
from batchwire_server.pool.backend import Reply, Worker
from batchwire_server.pool.dispatch import Dispatcher
from batchwire_server.pool.fair_queue import Request
from batchwire_server.pool.pace import Pace
from batchwire_server.pool.supervisor import Supervisor, Tally

logger = logging.getLogger("batchwire")

ATTEMPTS = 3  # Workers that one job may cost. One or two deaths can be chance; three are the job's doing.
_CHECK_SECONDS = 0.1  # Between patrols.
_BACKLOG_CHECKS = 5  # Jobs must wait at this many patrols in a row for the pool to grow.
_FAR_LONGER = 4  # Times the quickest owner's job. Owners whose jobs are about as long simply take turns.


class Pool:
    """A queue of jobs, and from `least` to `most` workers."""

    def __init__(
        self,
        admission: Admission,
        most: int,
        timeout: float,
        least: int | None = None,
        idle_timeout: float = 60,
        pace: Pace | None = None,
    ) -> None:
        self._admission, self._idle_timeout, self._pace = admission, idle_timeout, pace or Pace()
        self.least, self.most = least or most, most
        self.size = self.least  # Supervisors, with or without a worker. Extras do not count.
        self._dispatcher, self._tally = Dispatcher(timeout), Tally()
        self._queue = self._dispatcher.queue
        self._supervisors: list[Supervisor] = []
        self._extras: list[Supervisor] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_work = asyncio.Event()
        self._backlog_checks, self._last_backlog = 0, time.monotonic()
        self.datasets = admission.datasets
        self.started = False

    @property
    def stock(self) -> Stock:
        return self._admission.stock

    @property
    def alive(self) -> int:
        return len(self._dispatcher.live)

    @property
    def busy(self) -> int:
        return self._dispatcher.busy

    @property
    def busy_seconds(self) -> float:
        return self._dispatcher.busy_seconds

    @property
    def restarts(self) -> int:
        return self._tally.restarts

    @restarts.setter
    def restarts(self, count: int) -> None:
        self._tally.restarts = count

    @property
    def outgrown(self) -> int:
        return self._tally.outgrown

    @property
    def queued(self) -> int:
        return sum(1 for _ in self._queue)

    @property
    def depth(self) -> int:
        """Jobs that keep it busy: two a worker while its last result travels, and two more for uneven batches."""
        return 2 * self.size + 2

    def is_crowded_for(self, owner: Hashable) -> bool:
        """Whether this owner has more jobs waiting than its share of the workers needs."""
        return self._queue.length(owner) >= max(2, self.depth // max(1, self._queue.owners))

    async def start(self) -> None:
        """Returns once the first worker has loaded and described every dataset."""
        began = time.monotonic()
        try:
            first = await self._admission.new_worker()
        except WorkerLost as error:
            raise SettingsError(f"While it loaded the data, the first worker {error}") from None
        self._pace = self._pace.after_start(time.monotonic() - began)
        self._supervisors += [self._supervise(first), *(self._supervise() for _ in range(self.least - 1))]
        self._keep(asyncio.create_task(self._patrol()))
        await asyncio.sleep(0)
        self.started = True

    async def close(self) -> None:
        self._dispatcher.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def make_room(self) -> None:
        """Ends the spare workers that are idle now, so that another pool can have their CPUs."""
        if self._queue.turn() is None:
            self._shrink(time.monotonic(), 0)

    def submit(
        self,
        job: Job,
        *,
        expected_bytes: int = 0,
        attempts: int = ATTEMPTS,
        affinity: object = None,
        owner: Hashable = None,
    ) -> asyncio.Future[Reply]:
        """Cancel the future to drop the job, or to stop it. It may wait in a worker behind one of its `affinity`.

        The `owner` is the training job that it is for: all ranks of one pass the same value.
        """
        request = Request(job, asyncio.get_running_loop().create_future(), expected_bytes, attempts, affinity, owner)
        self._queue.add(request)
        self._dispatcher.dispatch()
        self._has_work.set()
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

    def _supervise(self, worker: Worker | None = None, is_extra: bool = False) -> Supervisor:
        supervisor = Supervisor(self._admission, self._dispatcher, self._tally, worker, is_extra)
        self._keep(supervisor.task)
        return supervisor

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _patrol(self) -> None:
        while True:
            # A job whose worker is being stopped is in no queue, and comes back with no `submit`.
            if not (self._queue.owners or self._extras or self.size > self.least or self.alive < self.size):
                self._has_work.clear()
                await self._has_work.wait()
            await asyncio.sleep(_CHECK_SECONDS)
            now = time.monotonic()
            for supervisor in (*self._supervisors, *self._extras):
                supervisor.stop_unwanted(now, self._pace.grace)
            self._resize(now)
            self._staff_extras(now)
            self._end_hopeless_waits(now)
            self._queue.forget_idle()

    def _resize(self, now: float) -> None:
        size, is_backlog = self.size, self._queue.turn() is not None
        self._backlog_checks, self._last_backlog = (
            (self._backlog_checks + 1, now) if is_backlog else (0, self._last_backlog)
        )
        # Doubling waits for the workers before to start, so a full cluster is not asked for ever more.
        if self._backlog_checks >= _BACKLOG_CHECKS and self._dispatcher.regular == size < self.most:
            self._backlog_checks, self.size = 0, min(2 * size, self.most)
            self._supervisors += [self._supervise() for _ in range(self.size - size)]
        elif size > self.least:
            self._shrink(now - self._idle_timeout, self._last_backlog)
        if self.size != size:
            logger.info("The pool goes from %d to %d workers.", size, self.size)

    def _shrink(self, idle_before: float, last_backlog: float) -> None:
        empty = [one for one in self._supervisors if one.live is None and last_backlog < idle_before]
        idle = [one for one in self._supervisors if one.live and not one.is_busy and one.live.since < idle_before]
        for supervisor in [*empty, *reversed(idle)][: self.size - self.least]:
            self.size -= 1
            self._supervisors.remove(supervisor)
            supervisor.end()

    def _staff_extras(self, now: float) -> None:
        needed = min(self._extras_needed(now), self._pace.most_extras(self.size))
        self._extras += [self._supervise(is_extra=True) for _ in range(needed - len(self._extras))]
        for extra in self._extras[:needed]:
            extra.needed_at = now
        for extra in list(self._extras):
            extra.wind_down(is_over := now - extra.needed_at > self._pace.linger)
            if is_over and not extra.is_busy:
                self._extras.remove(extra)
                extra.end()
        if self._extras:
            self._dispatcher.dispatch()

    def _extras_needed(self, now: float) -> int:
        """The workers that the other owners lack, beside those that long jobs hold."""
        dispatcher, accounts = self._dispatcher, self._queue.active
        if len(accounts) < 2:
            return 0
        long = max(self._pace.long_job, _FAR_LONGER * min(account.cost for account in accounts))
        held = Counter(live.account for live in dispatcher.live if live.running and now - live.since > long)
        share = dispatcher.share
        due = sum(min(share, one.workers + len(one.waiting)) for one in accounts if one not in held)
        return max(0, held.total() + min(due, dispatcher.regular) - dispatcher.regular) if held and due else 0

    def _end_hopeless_waits(self, now: float) -> None:
        """A trainer that is told tries again for as long as it likes, so a start that is merely slow loses nobody."""
        seconds = now - self._dispatcher.empty_since
        if not self.alive and (self._tally.failure or seconds > self._pace.patience):
            reason = self._admission.delay or self._tally.failure or "A new one has yet to start."
            self._dispatcher.fail_queue(f"The server has had no workers for {seconds:.0f} seconds. {reason}")
