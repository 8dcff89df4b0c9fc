"""The steps of a plan whose indices take so long to compute that the event loop must not wait for them."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import islice
from weakref import WeakMethod

from batchwire_server.sampling.plan import Draws, Plan
from batchwire_server.sessions.planning.threads import in_thread
from batchwire_server.sessions.steps import PlannedSteps

_LARGE_BATCH = 4096  # Samples. The costliest orders take a microsecond a draw, and a stream asks for many at once.
_READ_DRAWS = 2**17  # Read at once, unless one batch has more. Twice that may wait for its job, at 8 bytes each.
_READ_STEPS = 256
_MANY_RANKS = 16  # A mix takes up to a millisecond a part to read at all, and its ranks all read at the same moment.


def is_large(plan: Plan) -> bool:
    sampler, ranks = plan.settings.sampler, plan.settings.cut.world_size
    return plan.largest_batch > _LARGE_BATCH or (sampler.kind == "mix" and ranks >= _MANY_RANKS)


class LargeSteps(PlannedSteps):
    """Steps that become known as a thread reads them."""

    def __init__(self, plan: Plan, start: int, stop: int) -> None:
        super().__init__(plan, start, stop)
        self._source, self._unread, self.left = plan.batches(start, stop, packed=True), self.left, 0
        self._at_once = min(max(1, _READ_DRAWS // max(1, plan.largest_batch)), _READ_STEPS)
        self._ready: deque[Draws] = deque()
        self._reading: asyncio.Task[None] | None = None
        self._listener: WeakMethod[Callable[[], None]] | None = None

    def tell(self, method: Callable[[], None]) -> None:
        """Has it called whenever more are known. A cycle would hold the plan's memory after its stream."""
        self._listener = WeakMethod(method)

    def take(self, count: int) -> list[Draws]:
        self.left -= count
        self._read_on()
        return [self._ready.popleft() for _ in range(count)]

    async def more(self) -> bool:
        self._read_on()
        if self.left or self._reading is None:
            return self.left > 0
        await asyncio.shield(self._reading)
        return True

    def _read_on(self) -> None:
        if self._unread and self.left < self._at_once and self._reading is None:
            self._reading = asyncio.create_task(self._read(min(self._at_once, self._unread)))

    async def _read(self, count: int) -> None:
        """After a failure `_reading` stays, so that `more` raises it."""
        self._ready += await in_thread(0, list, islice(self._source, count))
        self._unread, self.left, self._reading = self._unread - count, self.left + count, None
        if self._listener is not None and (method := self._listener()) is not None:
            method()
