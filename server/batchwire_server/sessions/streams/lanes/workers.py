"""The workers that lanes run in. Each pass needs a copy of the dataset that has never been used."""

import asyncio
from dataclasses import dataclass, field

from batchwire_server.config.server import ServerSettings
from batchwire_server.pool.backend import Worker
from batchwire_server.pool.scheduler import Pool


@dataclass(eq=False)
class LaneWorker:
    """A worker outside the pool's size."""

    worker: Worker
    is_checked: bool  # Its data is the pool's. Or else each dataset is compared as it is first used.
    compared: set[str] = field(default_factory=set)
    is_busy: bool = False  # A job's reply has yet to come.


class LaneWorkers:
    """A local worker is a quick fork, and makes one pass. A Ray actor is slow to start, so it forks for each pass."""

    def __init__(self, pool: Pool, settings: ServerSettings) -> None:
        self.pool, self._idle_timeout = pool, settings.idle_timeout
        self.forks = settings.ray is not None and settings.start_method != "spawn"
        self._spare: dict[LaneWorker, asyncio.TimerHandle] = {}
        self._stopping: set[asyncio.Task[str]] = set()

    async def take(self) -> LaneWorker:
        if not self._spare:
            return LaneWorker(*await self.pool.new_lane())
        one, timer = self._spare.popitem()
        timer.cancel()
        return one

    def give_back(self, one: LaneWorker) -> None:
        if self.forks and not one.is_busy:
            self._spare[one] = asyncio.get_running_loop().call_later(self._idle_timeout, self.stop, one)
        else:
            self.stop(one)

    def stop(self, one: LaneWorker, hung: bool = False) -> asyncio.Future[str]:
        """How it ended. It ends even if nobody waits."""
        if timer := self._spare.pop(one, None):
            timer.cancel()
        self._stopping.add(task := asyncio.create_task(one.worker.stop(hung=hung)))
        task.add_done_callback(self._stopping.discard)
        return asyncio.shield(task)

    async def close(self) -> None:
        for one in list(self._spare):
            self.stop(one)
        await asyncio.gather(*self._stopping, return_exceptions=True)
