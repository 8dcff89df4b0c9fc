"""Handing jobs to workers, first come first served, and replacing any worker that dies or hangs.

A seat is a place for one worker, and its keeper fills it again and again. Between its bounds, the pool adds seats while
jobs wait, and gives up those that stay idle.
"""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from batchwire.errors import BatchwireError, DataError, SettingsError, UnavailableError
from batchwire_server.ipc.jobs import Job, name_job
from batchwire_server.pool.admission import Admission
from batchwire_server.pool.backend import Bystander, Reply, Worker, WorkerLost

logger = logging.getLogger("batchwire")

ATTEMPTS = 3  # Workers that one job may cost. One or two deaths can be chance; three are the job's doing.
_RESTART_SECONDS = (0.1, 10)  # The first and the longest pause after a worker fails to start.
_LOOK_SECONDS = 0.1  # Between looks at the queue.
_BACKLOG_LOOKS = 5  # Jobs must wait at this many looks in a row for the pool to grow.


class KilledWorkers(DataError):
    """A job used up its attempts."""


@dataclass(eq=False)
class _Ticket:
    job: Job
    future: asyncio.Future[Reply]
    expected_bytes: int
    attempts: int
    convoy: object
    deaths: int = 0


@dataclass(eq=False)
class _Seat:
    worker: Worker
    deadline: asyncio.Timeout
    running: deque[_Ticket] = field(default_factory=deque)
    since: float = field(default_factory=time.monotonic)  # When the first of `running` began, or the last job ended.
    keeper: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)


class Pool:
    def __init__(
        self, admission: Admission, most: int, timeout: float, least: int | None = None, idle_timeout: float = 60
    ) -> None:
        self._admission, self._timeout, self._idle_timeout = admission, timeout, idle_timeout
        self.least, self.most = least or most, most
        self.size = self.least  # Seats, filled or not.
        self._sizer: asyncio.Task[None] | None = None
        self._queue: deque[_Ticket] = deque()
        self._seats: list[_Seat] = []
        self._keepers: set[asyncio.Task[None]] = set()
        self.datasets = admission.datasets
        self.started = False
        self.restarts = 0
        self.busy_seconds = 0.0

    @property
    def alive(self) -> int:
        return len(self._seats)

    @property
    def busy(self) -> int:
        return sum(bool(seat.running) for seat in self._seats)

    @property
    def queued(self) -> int:
        return sum(not ticket.future.done() for ticket in self._queue)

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
        self._add_seats([first, *[None] * (self.least - 1)])
        if self.least < self.most:
            self._sizer = asyncio.create_task(self._follow_demand())
        await asyncio.sleep(0)
        self.started = True

    async def close(self) -> None:
        tasks = [*self._keepers, *filter(None, [self._sizer])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._fail_queue("The server is shutting down.")

    def submit(
        self, job: Job, *, expected_bytes: int = 0, attempts: int = ATTEMPTS, convoy: object = None
    ) -> asyncio.Future[Reply]:
        """Cancel the future to drop the job. A job may wait in a busy worker behind one of the same `convoy`."""
        ticket = _Ticket(job, asyncio.get_running_loop().create_future(), expected_bytes, attempts, convoy)
        self._queue.append(ticket)
        self._dispatch()
        return ticket.future

    async def run(self, job: Job) -> tuple[Any, bytes]:
        """A job's result and payload. Raises the error that it ended in."""
        reply = await self.submit(job)
        payload = bytes(reply.payload)
        reply.release()
        return reply.result, payload

    def _add_seats(self, workers: list[Worker | None]) -> None:
        for worker in workers:
            self._keepers.add(keeper := asyncio.create_task(self._keep_seat(worker)))
            keeper.add_done_callback(self._keepers.discard)

    async def _follow_demand(self) -> None:
        looks, last_backlog = 0, time.monotonic()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            now, size = time.monotonic(), self.size
            looks, last_backlog = (looks + 1, now) if self.queued else (0, last_backlog)
            # Doubling waits for the seats before to fill, so a full cluster is not asked for ever more.
            if looks >= _BACKLOG_LOOKS and self.alive == size < self.most:
                looks, self.size = 0, min(2 * size, self.most)
                self._add_seats([None] * (self.size - size))
            else:
                self._give_up_seats(now - self._idle_timeout, last_backlog)
            if self.size != size:
                logger.info("The pool goes from %d to %d workers.", size, self.size)

    def _give_up_seats(self, idle_before: float, last_backlog: float) -> None:
        """Jobs go to the first idle seat, so the last ones stay idle when there are too many."""
        empty = self._keepers - {seat.keeper for seat in self._seats} if last_backlog < idle_before else ()
        idle = [seat.keeper for seat in reversed(self._seats) if not seat.running and seat.since < idle_before]
        for keeper in [*empty, *idle]:
            if keeper is not None and not keeper.cancelling() and self.size > self.least:
                self.size -= 1
                keeper.cancel()

    def _dispatch(self) -> None:
        while self._queue:
            ticket = self._queue[0]
            if not ticket.future.done():
                seat = self._seat_for(ticket)
                if seat is None:
                    return
                seat.running.append(ticket)
                seat.worker.send(ticket.job, ticket.expected_bytes)
                if len(seat.running) == 1:
                    self._start_clock(seat)
            self._queue.popleft()

    def _seat_for(self, ticket: _Ticket) -> _Seat | None:
        behind = None
        for seat in self._seats:
            if seat.deadline.expired() or (seat.keeper is not None and seat.keeper.cancelling()):
                continue
            if not seat.running:
                return seat
            if ticket.convoy is not None and len(seat.running) == 1 and seat.running[0].convoy is ticket.convoy:
                behind = seat if behind is None or seat.since < behind.since else behind
        return behind

    def _start_clock(self, seat: _Seat) -> None:
        seat.since = time.monotonic()
        if not seat.deadline.expired():
            seat.deadline.reschedule(asyncio.get_running_loop().time() + self._timeout if seat.running else None)

    async def _keep_seat(self, worker: Worker | None) -> None:
        pause = _RESTART_SECONDS[0]
        while True:
            try:
                worker = worker or await self._admission.new_worker()
            except (BatchwireError, WorkerLost, OSError) as error:
                reason = f"A new worker {error}" if isinstance(error, WorkerLost) else str(error)
                logger.error("%s", reason)
                if not self._seats:
                    self._fail_queue(f"The server has no workers. {reason}")
                await asyncio.sleep(pause)
                pause = min(2 * pause, _RESTART_SECONDS[1])
                continue
            await self._use(worker)
            worker, pause = None, _RESTART_SECONDS[0]

    async def _use(self, worker: Worker) -> None:
        """Until it is lost."""
        seat = _Seat(worker, asyncio.timeout(None))
        try:
            async with seat.deadline:
                self._seats.append(seat)
                try:
                    while True:
                        self._dispatch()
                        self._settle(seat, await worker.receive())
                finally:
                    self._seats.remove(seat)
        except Exception as error:
            if not isinstance(error, EOFError | TimeoutError):  # Its jobs must not be left waiting for ever.
                logger.exception("Cannot deal with a worker (%s).", worker.name)
            await self._replace(seat, hung=isinstance(error, TimeoutError), blame=not isinstance(error, Bystander))
        except asyncio.CancelledError:
            self._queue.extend(seat.running)
            await worker.stop()
            raise

    def _settle(self, seat: _Seat, reply: Reply) -> None:
        ticket = seat.running.popleft()
        self.busy_seconds += time.monotonic() - seat.since
        self._start_clock(seat)
        if ticket.future.done() or isinstance(reply.result, BatchwireError):
            reply.release()
            if not ticket.future.done():
                ticket.future.set_exception(reply.result)
        else:
            ticket.future.set_result(reply)

    async def _replace(self, seat: _Seat, hung: bool, blame: bool) -> None:
        self.restarts += 1
        suspect = seat.running.popleft() if seat.running and blame else None
        self._queue.extendleft(reversed(seat.running))
        self._dispatch()
        try:
            ending = await seat.worker.stop(hung=hung)
        except asyncio.CancelledError:  # The seat was given up meanwhile, and its job must not go with it.
            self._queue.extendleft(filter(None, [suspect]))
            self._dispatch()
            raise
        if hung:
            ending = f"was still at it after batch_timeout={self._timeout:g} seconds. {ending}"
        doing = f", on {name_job(suspect.job)}" if suspect else ""
        logger.warning("Replacing a worker (%s%s), which %s", seat.worker.name, doing, ending)
        if suspect is None or suspect.future.done():
            return
        suspect.deaths += 1
        if suspect.deaths < suspect.attempts:
            self._queue.appendleft(suspect)
            self._dispatch()
        else:
            message = f"{suspect.deaths} workers in a row were lost on {name_job(suspect.job)}. The last one {ending}"
            suspect.future.set_exception(KilledWorkers(message))

    def _fail_queue(self, reason: str) -> None:
        while self._queue:
            if not (future := self._queue.popleft().future).done():
                future.set_exception(UnavailableError(reason))
