"""The dispatcher, which hands the queue's jobs to live workers, and their replies to whoever asked."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from batchwire.errors import BatchwireError, UnavailableError
from batchwire_server.pool.backend import Reply, Worker
from batchwire_server.pool.fair_queue import Account, FairQueue, Request


@dataclass(eq=False)
class LiveWorker:
    """A worker that takes jobs, and those that it has. They are all of one account."""

    worker: Worker
    is_extra: bool  # It is beyond the pool's size.
    deadline: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))
    running: deque[Request] = field(default_factory=deque)
    account: Account | None = None
    since: float = field(default_factory=time.monotonic)  # When the first of `running` began, or the last job ended.
    is_leaving: bool = False  # It gets no further job.


class Dispatcher:
    """One pool's queue and live workers."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.queue = FairQueue()
        self.live: list[LiveWorker] = []
        self.regular = self.busy = 0  # Live workers that are no extras; live workers that have a job.
        self.busy_seconds = 0.0
        self.empty_since = time.monotonic()  # When a worker last left.
        self._is_closed = False

    @property
    def share(self) -> int:
        """The workers that are due to each owner."""
        return max(1, self.regular // max(1, self.queue.owners))

    def join(self, live: LiveWorker) -> None:
        self.live.append(live)
        self.regular += not live.is_extra

    def leave(self, live: LiveWorker) -> list[Request]:
        """The jobs that it had."""
        self.live.remove(live)
        self.regular -= not live.is_extra
        self.empty_since = time.monotonic()
        if live.account is not None:
            self.queue.charge(live.account, self.empty_since - live.since)
            self._vacate(live, live.account)
        return list(live.running)

    def put_back(self, requests: list[Request]) -> None:
        """Ahead of their owners' later jobs."""
        for request in reversed(requests):
            self.queue.add(request, first=True)
        self.dispatch()

    def dispatch(self) -> None:
        if self._is_closed:
            self.fail_queue("The server is shutting down, or has dropped this variant.")
        while (account := self.queue.turn()) is not None:
            if (live := self._idle_for(account)) is not None:
                self.queue.occupy(account)
                live.account = account
                self.busy += 1
            elif (live := self._with_room(account.workers)) is None:
                return
            assert live.account is not None
            live.running.append(request := live.account.waiting.popleft())
            live.worker.send(request.job, request.expected_bytes)
            if len(live.running) == 1:
                self._start_clock(live)

    def settle(self, live: LiveWorker, reply: Reply) -> None:
        assert live.account is not None
        request, seconds = live.running.popleft(), time.monotonic() - live.since
        self.busy_seconds += seconds
        self.queue.charge(live.account, seconds)
        if not live.running:
            self._vacate(live, live.account)
        self._start_clock(live)
        if request.future.done() or isinstance(reply.result, BatchwireError):
            reply.release()
            if not request.future.done():
                request.future.set_exception(reply.result)
        else:
            request.future.set_result(reply)

    def fail_queue(self, reason: str) -> None:
        for request in self.queue.drain():
            request.future.set_exception(UnavailableError(reason))

    def close(self) -> None:
        self._is_closed = True
        self.dispatch()

    def _idle_for(self, account: Account) -> LiveWorker | None:
        """The first, so that the last ones stay idle when there are too many.

        More than the pool's size work at once only for owners who are short of their share.
        """
        if self.busy == len(self.live) or (self.busy >= self.regular and account.workers >= self.share):
            return None
        for live in self.live:
            if not (live.running or live.is_leaving or live.deadline.expired()):
                return live
        return None

    def _with_room(self, fewest: int) -> LiveWorker | None:
        """A busy worker in which a job may wait behind one of its own stream, which hides the round trip.

        That keeps the worker for its owner, so nobody who waits may have fewer.
        """
        best = None
        for live in self.live if fewest else ():
            if len(live.running) != 1 or live.is_leaving or live.deadline.expired():
                continue
            first, account = live.running[0], live.account
            # A suspect runs alone. On Ray, its reply may be lost when the job behind it kills the worker.
            if first.affinity is None or first.deaths or account is None or account.workers > fewest:
                continue
            request = account.head()
            if request and request.affinity is first.affinity and (best is None or live.since < best.since):
                best = live
        return best

    def _vacate(self, live: LiveWorker, account: Account) -> None:
        self.queue.vacate(account)
        live.account = None
        self.busy -= 1

    def _start_clock(self, live: LiveWorker) -> None:
        live.since = time.monotonic()
        if not live.deadline.expired():
            live.deadline.reschedule(asyncio.get_running_loop().time() + self.timeout if live.running else None)
