"""The batches that one stream is yet to ask for, as its read-ahead sees them."""

from dataclasses import replace
from itertools import islice
from typing import Protocol

from batchwire_server.ipc.jobs import MAX_BAD_RUN, MakeBatches
from batchwire_server.sampling.plan import Draws, Plan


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
