"""Read-ahead, which keeps workers busy on one stream's next batches, and hands the results over in order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from batchwire.errors import BatchwireError
from batchwire_server.faults import KilledWorkers
from batchwire_server.ipc.jobs import BatchResult, MakeBatches
from batchwire_server.pool.backend import Reply
from batchwire_server.pool.scheduler import ATTEMPTS, Pool
from batchwire_server.sampling.plan import Draws
from batchwire_server.sessions.cost import Cost
from batchwire_server.sessions.encodings import WantsPalette, never
from batchwire_server.sessions.memory.accounts import Account, Charge
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.memory.payload import Changed, Payload
from batchwire_server.sessions.sharing import SharedWork
from batchwire_server.sessions.steps import Steps

_FIRST_JOB_PARTS = 8  # A stream's first job is this much smaller than the others, since a trainer is waiting for it.
# A trainer that has read nothing for as long as a batch takes to make counts as stalled, within these limits.
_STALL_SECONDS = (0.25, 2.0)


@dataclass(eq=False)
class _Pending:
    """Some batches that are yet to be sent. They have no `future` before they are asked for, or once taken back."""

    batches: list[Draws]
    substitutes: list[int] | None = None
    palette: bool = False
    exactly: int | None = None  # The count that they were first made with, once their payload has been handed out.
    size: int = 0  # Of their result, where they have been made before.
    future: asyncio.Future[Reply] | None = None
    charge: Charge = field(default_factory=Charge)


class ReadAhead:
    """The outstanding jobs of one stream. Each is a copy of `prototype`, with batches of its own."""

    _account: Account

    def __init__(
        self,
        pool: Pool,
        shared: SharedWork | None,
        budget: Budget,
        cost: Cost,
        steps: Steps,
        prototype: MakeBatches,
        palette: WantsPalette = never,
        owner: Hashable = None,
    ) -> None:
        self._shared, self._palette, self._owner = shared, palette, owner
        self._pool, self._budget, self._cost, self._steps, self._prototype = pool, budget, cost, steps, prototype
        self._window: deque[_Pending] = deque()
        self._offered: Payload | None = None  # The result before the window's, while it is being sent.
        self._is_first = True
        self._is_filling = False

    @property
    def appetite(self) -> int:
        """The steps that give every worker one job."""
        return self._pool.size * self._batches_per_job()

    async def results(self) -> AsyncGenerator[tuple[BatchResult, Payload]]:
        """Each payload is good until the next is asked for. Close the generator to drop the outstanding work."""
        with self._budget.account(self, self._owner) as self._account:
            try:
                while self._window or await self._steps.more():
                    if not (self._window or self._steps.left):
                        continue
                    try:
                        head, reply = await self._next()
                    except KilledWorkers:
                        if len(self._window[0].batches) == 1:
                            raise
                        # Any of them may have done it, so each now goes alone.
                        self._release(head := self._window.popleft())
                        self._redo(head.batches, 1)
                        continue
                    result: BatchResult = reply.result
                    head.exactly = result.count
                    remake = partial(self._remake, head)
                    self._offered = payload = Payload(reply.payload, partial(self._release, head), remake)
                    self._redo_rest(head.batches[result.count :], result)
                    try:
                        if result.count:
                            if result.error is None:
                                self.fill()
                            yield result, payload
                    finally:
                        self._offered = None
                        payload.drop()
                    if result.error is not None:
                        raise result.error
            finally:
                self._is_filling = False
                while self._window:
                    self._release(self._window.popleft())

    def fill(self) -> None:
        """Starts what the pool can use and the budget allows."""
        # In a crowded pool each stream has one job, so that they take turns instead of being served in bursts.
        at, before = 0, self._offered is not None
        while self._is_filling and at + before < (1 if self._pool.is_crowded_for(self._owner) else self._pool.depth):
            if at == len(self._window) or self._window[at].future is None:
                is_head = not (at or before)
                if at == len(self._window) and not self._steps.left:
                    return
                if not ((is_head or self._cost.bytes) and self._budget.allows(self._account, self._need(at), is_head)):
                    return
                self._start(at)
            at += 1

    def head_bytes(self) -> int:
        return self._need(0)

    def start_head(self) -> None:
        self._start(0)

    def is_stalled(self, now: float) -> bool:
        least, most = _STALL_SECONDS
        return self._offered is not None and self._offered.idle_seconds(now) > min(max(least, self._cost.seconds), most)

    def give_back_ahead(self) -> None:
        for pending in islice(self._window, self._offered is None, None):
            self._take_back(pending)

    def give_back_head(self) -> None:
        if self._offered is not None and self._offered.is_held:
            self._is_filling = False
            self._budget.taken_back += 1
            self._offered.take_back()
        elif self._offered is None and self._window and self._window[0].charge.made is not None:
            self._take_back(self._window[0])

    async def _next(self, is_urgent: bool = False) -> tuple[_Pending, Reply]:
        """Takes the first of the window out of it, once that has a result which fits."""
        while True:
            self._is_filling = True
            self.fill()
            if not self._window or (future := self._window[0].future) is None:
                self._is_filling = False
                await self._budget.wait(self._account, is_urgent)
                continue
            reply = await future
            if self._window[0].charge.made is None:
                await asyncio.sleep(0)  # It may have ended this instant, and have yet to be shared and charged.
            if self._window[0].future is future:
                return self._window.popleft(), reply
            is_urgent = True

    async def _remake(self, head: _Pending) -> memoryview:
        payload, self._offered = self._offered, None
        self._window.appendleft(head)
        with suppress(BatchwireError):  # The trainer meets it in its place, on the next connection.
            if (reply := (await self._next(is_urgent=True))[1]).result.count == head.exactly:
                self._offered = payload
                return reply.payload
            self._release(head)
        raise Changed("making it again has failed")

    def _redo_rest(self, rest: list[Draws], result: BatchResult) -> None:
        if result.needs_substitutes:
            self._window.appendleft(_Pending(rest, self._steps.substitutes(rest[0])))
        elif rest:
            self._redo(rest, self._batches_per_job())  # They proved slow or large, so other workers share them.

    def _redo(self, batches: list[Draws], count: int) -> None:
        starts = range(0, len(batches), count)
        self._window.extendleft(_Pending(batches[start : start + count]) for start in reversed(starts))

    def _batches_per_job(self) -> int:
        return self._cost.batches_per_job(self._budget.share(self._account))

    def _next_count(self) -> int:
        count = min(self._batches_per_job(), -(-self._steps.left // self._pool.size))
        return -(-count // _FIRST_JOB_PARTS) if self._is_first else count

    def _need(self, at: int) -> int:
        """The bytes to promise to the job at this place in the window, or to a new one after its end."""
        if at < len(self._window) and self._window[at].size:
            return self._window[at].size
        if not self._cost.bytes:  # A guess that lets as many streams begin as keep the pool busy.
            return int(min(self._budget.per_stream, self._budget.room / (2 * self._pool.depth)))
        count = len(self._window[at].batches) if at < len(self._window) else self._next_count()
        return int(min(count, self._batches_per_job()) * self._cost.bytes)

    def _start(self, at: int) -> None:
        if at == len(self._window):
            self._window.append(_Pending(self._steps.take(self._next_count())))
            self._is_first = False
        pending = self._window[at]
        if pending.exactly is None:
            pending.palette = self._palette()
        job = self._steps.job(self._prototype_of(pending), pending.batches)
        submit = partial(self._submit, self._need(at))
        if self._shared is None or pending.substitutes is not None or pending.exactly is not None:
            self._track(at, submit(job))
            return
        if len(parts := self._shared.request(job, submit)) > 1:
            del self._window[at]
            for part, _ in reversed(parts):
                self._window.insert(at, _Pending(part.batches, palette=pending.palette))
        for place, (_, future) in enumerate(parts, at):
            self._track(place, future)

    def _prototype_of(self, pending: _Pending) -> MakeBatches:
        if pending.palette != self._prototype.palette:
            self._prototype = replace(self._prototype, palette=pending.palette)
        if pending.substitutes is None and pending.exactly is None:
            return self._prototype
        return replace(self._prototype, substitutes=pending.substitutes, exactly=pending.exactly)

    def _submit(self, size: int, job: MakeBatches) -> asyncio.Future[Reply]:
        return self._pool.submit(
            job,
            expected_bytes=size,
            attempts=ATTEMPTS if len(job.batches) == 1 else 1,
            affinity=self if self._cost.quick else None,
            owner=self._owner,
        )

    def _track(self, at: int, future: asyncio.Future[Reply]) -> None:
        pending = self._window[at]
        pending.future = future
        self._budget.promise(self._account, pending.charge, self._need(at))
        future.add_done_callback(partial(self._arrive, pending))

    def _arrive(self, pending: _Pending, future: asyncio.Future[Reply]) -> None:
        if (reply := _reply(future)) is None or pending.future is not future or pending.charge.made is not None:
            return
        if reply.result.count:
            self._cost.learn(reply.result.count, reply.result.seconds, len(reply.payload))
        pending.size = reply.bytes
        is_head = self._offered is None and pending is self._window[0]
        if not self._budget.accept(self._account, pending.charge, pending.size, is_head):
            self._take_back(pending)

    def _take_back(self, pending: _Pending) -> None:
        if pending.future is not None:
            self._budget.taken_back += pending.future.done()
            self._release(pending)

    def _release(self, pending: _Pending) -> None:
        future, pending.future = pending.future, None
        self._budget.release(self._account, pending.charge)
        if future is not None and not future.cancel() and (reply := _reply(future)) is not None:
            reply.release()


def _reply(future: asyncio.Future[Reply]) -> Reply | None:
    return None if future.cancelled() or future.exception() is not None else future.result()
