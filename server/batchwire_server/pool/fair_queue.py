"""The queue of jobs, which shares the workers evenly between owners.

An owner is a training job, however many ranks it has. The turn goes to the one that occupies the fewest workers, and
among those to the one that has had the least of their time. Each owner's own jobs go in the order that they came.
"""

import asyncio
import heapq
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count

from batchwire_server.ipc.jobs import Job
from batchwire_server.pool.backend import Reply

_MOST_LEAD_SECONDS = 10  # Of worker time. One batch that hung must not shut its owner out for as long again.


@dataclass(eq=False)
class Request:
    """A job that is queued or running, and the future of its reply."""

    job: Job
    future: asyncio.Future[Reply]
    expected_bytes: int
    attempts: int
    affinity: object
    owner: Hashable
    deaths: int = 0  # Of workers that it may have caused.
    losses: int = 0  # Of workers for any reason.


@dataclass(eq=False)
class Account:
    """One owner's waiting jobs, and its use of the workers."""

    waiting: deque[Request] = field(default_factory=deque)
    workers: int = 0  # That it occupies.
    spent: float = 0.0  # Seconds of worker time. Only the differences between accounts mean anything.
    cost: float = 0.0  # Seconds of its last job.

    def head(self) -> Request | None:
        """Its next job that is still wanted."""
        while self.waiting and self.waiting[0].future.done():
            self.waiting.popleft()
        return self.waiting[0] if self.waiting else None


class FairQueue:
    """The accounts of all owners. A turn costs time by the number of workers, whatever the number of owners."""

    def __init__(self) -> None:
        self._accounts: dict[Hashable, Account] = {}
        self._served: list[Account] = []  # Those that occupy a worker.
        self._unserved: list[tuple[float, int, Account]] = []  # A heap of those that only wait.
        self._arrivals = count()
        self._clock = 0.0  # What the neediest of those that wait has spent. Nobody saves up time by being away.

    def __iter__(self) -> Iterator[Request]:
        """The jobs that wait and are still wanted."""
        return (request for account in self.active for request in account.waiting if not request.future.done())

    @property
    def active(self) -> list[Account]:
        """The accounts with a job that waits or runs."""
        return [*self._served, *(account for *_, account in self._unserved)]

    @property
    def owners(self) -> int:
        return len(self._served) + len(self._unserved)

    def length(self, owner: Hashable) -> int:
        return len(account.waiting) if (account := self._accounts.get(owner)) else 0

    def add(self, request: Request, *, first: bool = False) -> None:
        if (account := self._accounts.get(request.owner)) is None:
            account = self._accounts[request.owner] = Account()
        if not account.waiting:
            self._advance_clock()
            account.spent = max(account.spent, self._clock)
            if not account.workers:
                self._line_up(account)
        (account.waiting.appendleft if first else account.waiting.append)(request)

    def turn(self) -> Account | None:
        """The account whose job should go next."""
        while self._unserved:
            if (account := self._unserved[0][-1]).head():
                return account
            heapq.heappop(self._unserved)
        best = None
        for account in self._served:
            if account.head() and (best is None or (account.workers, account.spent) < (best.workers, best.spent)):
                best = account
        return best

    def occupy(self, account: Account) -> None:
        """Gives one more worker to the account whose turn it is."""
        self._advance_clock()
        if not account.workers:
            heapq.heappop(self._unserved)
            self._served.append(account)
        account.workers += 1

    def charge(self, account: Account, seconds: float) -> None:
        """For a job that has ended, in a worker that the account has yet to vacate."""
        account.cost = seconds
        account.spent = min(account.spent + seconds, self._clock + _MOST_LEAD_SECONDS)

    def vacate(self, account: Account) -> None:
        account.workers -= 1
        if not account.workers:
            self._served.remove(account)
            if account.waiting:
                self._line_up(account)

    def drain(self) -> list[Request]:
        """Takes out all that wait."""
        requests = list(self)
        for account in self.active:
            account.waiting.clear()
        self._unserved.clear()
        return requests

    def forget_idle(self) -> None:
        """An account that is ahead of the others is kept, since its owner may be between two jobs."""
        clock = self._clock if self.owners else float("inf")
        self._accounts = {
            owner: account
            for owner, account in self._accounts.items()
            if account.workers or account.waiting or account.spent > clock
        }

    def _line_up(self, account: Account) -> None:
        heapq.heappush(self._unserved, (account.spent, next(self._arrivals), account))

    def _advance_clock(self) -> None:
        spent = [account.spent for account in self._served if account.waiting]
        if self._unserved:
            spent.append(self._unserved[0][0])
        self._clock = max(self._clock, min(spent or (account.spent for account in self._served), default=0))
