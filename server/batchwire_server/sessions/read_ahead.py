"""Read-ahead, which keeps workers busy on one stream's next batches, and hands the results over in order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

from batchwire_server.faults import KilledWorkers
from batchwire_server.ipc.jobs import MAX_BAD_RUN, BatchResult, MakeBatches
from batchwire_server.pool.backend import Reply
from batchwire_server.pool.scheduler import ATTEMPTS, Pool
from batchwire_server.sampling.plan import Draws, Plan
from batchwire_server.sessions.budget import Budget, Cost
from batchwire_server.sessions.encodings import WantsPalette, never
from batchwire_server.sessions.sharing import SharedWork

_FIRST_JOB_PARTS = 8  # A stream's first job is this much smaller than the others, since a trainer is waiting for it.


class Steps(Protocol):
    """The batches that one stream is yet to ask for."""

    @property
    def left(self) -> int:
        """Those that are known by now."""
        ...

    def take(self, count: int) -> list[Draws]: ...

    def job(self, prototype: MakeBatches, batches: list[Draws]) -> MakeBatches: ...

    def substitutes(self, draws: Draws) -> list[int]: ...

    async def more(self) -> bool:
        """Waits for a change, unless some are known. False once there will be none."""
        ...


class PlannedSteps:
    """A plan's steps from `start` to `stop`."""

    def __init__(self, plan: Plan, start: int, stop: int) -> None:
        self._plan, self._source = plan, plan.batches(start, stop)
        self.left = max(0, min(stop, plan.rank_steps) - start)

    def take(self, count: int) -> list[Draws]:
        self.left -= count
        return list(islice(self._source, count))

    def job(self, prototype: MakeBatches, batches: list[Draws]) -> MakeBatches:
        return replace(prototype, batches=batches)

    def substitutes(self, draws: Draws) -> list[int]:
        return self._plan.following(draws, MAX_BAD_RUN)

    async def more(self) -> bool:
        return self.left > 0


@dataclass(eq=False)
class _Pending:
    """A job whose batches are yet to be sent, and the bytes charged for it."""

    job: MakeBatches
    future: asyncio.Future[Reply]
    bytes: int  # Expected at first, and exact once the job is done.


class ReadAhead:
    """The outstanding jobs of one stream. Each is a copy of `prototype`, with batches of its own."""

    def __init__(
        self,
        pool: Pool,
        shared: SharedWork | None,
        budget: Budget,
        cost: Cost,
        steps: Steps,
        prototype: MakeBatches,
        palette: WantsPalette = never,
    ) -> None:
        self._shared, self._palette = shared, palette
        self._pool, self._budget, self._cost, self._steps, self._prototype = pool, budget, cost, steps, prototype
        self._window: deque[_Pending] = deque()
        self._held = 0
        self._is_first = True
        self._is_closed = False

    @property
    def appetite(self) -> int:
        """The steps that give every worker one job."""
        return self._pool.size * self._cost.batches_per_job(self._budget.share)

    async def results(self) -> AsyncGenerator[tuple[BatchResult, memoryview]]:
        """Each payload is good until the next is asked for. Close the generator to drop the outstanding work."""
        try:
            self.fill()
            while self._window or await self._steps.more():
                if not self._window:
                    self.fill()
                    continue
                head = self._window[0]
                try:
                    reply = await head.future
                except KilledWorkers:
                    if len(head.job.batches) == 1:
                        raise
                    # Any of them may have done it, so each now goes alone.
                    self._drop_head()
                    self._redo([[draws] for draws in head.job.batches])
                    continue
                result: BatchResult = reply.result
                if result.count:
                    self._cost.learn(result.count, result.seconds, len(reply.payload))
                    self.fill()
                    yield result, reply.payload
                self._drop_head()
                if result.error is not None:
                    raise result.error
                self._redo_rest(head.job.batches[result.count :], result)
                self.fill()
        finally:
            self._is_closed = True
            while self._window:
                self._drop_head()

    def fill(self) -> None:
        # In a crowded pool each stream has one job, so that they take turns instead of being served in bursts.
        while (
            self._steps.left
            and not self._is_closed
            and len(self._window) < (1 if self._pool.is_crowded else self._pool.depth)
        ):
            count = min(self._cost.batches_per_job(self._budget.share), -(-self._steps.left // self._pool.size))
            if self._window and not (self._cost.bytes and self._budget.allows(self._held, self._expected(count))):
                return
            if self._is_first:
                count, self._is_first = -(-count // _FIRST_JOB_PARTS), False
            self._window.extend(self._request(self._steps.take(count)))

    def _expected(self, count: int) -> int:
        return int(count * self._cost.bytes)

    def _redo_rest(self, rest: list[Draws], result: BatchResult) -> None:
        if result.needs_substitutes:
            job = replace(self._steps.job(self._prototype, rest), substitutes=self._steps.substitutes(rest[0]))
            self._window.appendleft(self._track(job, self._submit(job)))
        elif rest:
            # Where the batches proved slow, the other workers share them; where large, memory comes first.
            count = self._cost.batches_per_job(self._budget.share)
            parts = [rest[start : start + count] for start in range(0, len(rest), count)]
            self._redo(parts if self._budget.allows(self._held, self._expected(len(rest))) else [rest])

    def _redo(self, parts: list[list[Draws]]) -> None:
        self._window.extendleft(reversed([pending for part in parts for pending in self._request(part)]))

    def _request(self, batches: list[Draws]) -> list[_Pending]:
        if self._palette() != self._prototype.palette:
            self._prototype = replace(self._prototype, palette=not self._prototype.palette)
        job = self._steps.job(self._prototype, batches)
        parts = [(job, self._submit(job))] if self._shared is None else self._shared.request(job, self._submit)
        return [self._track(*part) for part in parts]

    def _submit(self, job: MakeBatches) -> asyncio.Future[Reply]:
        return self._pool.submit(
            job,
            expected_bytes=self._expected_of(job),
            attempts=ATTEMPTS if len(job.batches) == 1 else 1,
            affinity=self if self._cost.quick else None,
        )

    def _expected_of(self, job: MakeBatches) -> int:
        return self._expected(min(len(job.batches), self._cost.batches_per_job(self._budget.share)))

    def _track(self, job: MakeBatches, future: asyncio.Future[Reply]) -> _Pending:
        pending = _Pending(job, future, 0)
        self._charge(pending, self._expected_of(job))
        future.add_done_callback(lambda _: self._charge_exactly(pending))
        return pending

    def _charge_exactly(self, pending: _Pending) -> None:
        if (reply := _reply(pending.future)) is not None and pending in self._window:
            self._charge(pending, len(reply.payload))

    def _charge(self, pending: _Pending, size: int) -> None:
        self._held += size - pending.bytes
        self._budget.used += size - pending.bytes
        pending.bytes = size

    def _drop_head(self) -> None:
        pending = self._window.popleft()
        self._charge(pending, 0)
        if not pending.future.cancel() and (reply := _reply(pending.future)) is not None:
            reply.release()


def _reply(future: asyncio.Future[Reply]) -> Reply | None:
    return None if future.cancelled() or future.exception() is not None else future.result()
