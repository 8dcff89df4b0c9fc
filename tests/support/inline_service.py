"""A real service whose one worker is this process, so that a test can restart it on other data in milliseconds."""

import asyncio
from dataclasses import replace

from batchwire.checkpoint import from_state, to_state
from batchwire.errors import BatchwireError
from batchwire.wire import fingerprints
from batchwire.wire.settings import Sampling
from batchwire_server import Pipeline
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc.jobs import Describe
from batchwire_server.sessions.service import Service
from batchwire_server.worker.runner import Runner


class InlineService:
    size, started = 1, True

    def __init__(self, served, **sampling):
        self.pipeline, self._sampling = served if isinstance(served, Pipeline) else Pipeline(served), sampling
        self._settings = ServerSettings()
        self._runner = Runner({"data": self.pipeline}, self._settings)
        self.dataset = self._run(Describe("data", True))

    def _run(self, job):
        if isinstance(result := self._runner.run(job, None), BatchwireError):
            raise result
        return result

    async def run(self, job, owner=None):
        return self._run(job), b""

    async def _plans(self, cursor, ranks):
        service, plans = Service(self, self._settings), []
        for rank in range(ranks):
            sampling = Sampling(**self._sampling | {"rank": rank, "even_batches": False})
            settings = await service.resolve(self.dataset, sampling, cursor)
            plans.append(await service.planner.plan(self.dataset, settings, cursor))
        return plans

    def adapt(self, cursor):
        """As `strict=False` does: the cursor in this data, and what has changed as one text."""
        adapting = Service(self, self._settings).adapt(self.dataset, Sampling(**self._sampling), cursor)
        cursor, changes = asyncio.run(adapting)
        return self._saved(asyncio.run(self._plans(cursor, 1))[0].cursor), "\n".join(changes)

    def take(self, cursor, steps=None):
        """The indices of all ranks in that many steps, or else to the end of an epoch, and the cursor after them."""
        indices = []
        while steps != 0:
            cursor = cursor.at_epoch(cursor.epoch + 1) if cursor.finished else cursor
            plans = asyncio.run(self._plans(cursor, self._sampling.get("world_size", 1)))
            stop = plans[0].steps if steps is None else min(plans[0].steps, cursor.step + steps)
            batches = [batch for plan in plans for batch in plan.batches(cursor.step, stop)]
            batches.sort(key=lambda batch: batch.position)
            indices += [index for batch in batches for index in batch.indices]
            steps = 0 if steps is None else steps - (stop - cursor.step)
            cursor = self._saved(replace(plans[0].cursor, step=stop, consumed=batches[-1].consumed))
        return indices, cursor

    def samples(self, cursor, steps=None):
        indices, cursor = self.take(cursor, steps)
        return [self.pipeline.dataset[index] for index in indices], cursor

    def _saved(self, cursor):
        state = to_state(replace(cursor, fingerprint=fingerprints.join(cursor.fingerprint, self.dataset.content)))
        assert state["version"] == 1
        return from_state(state)
