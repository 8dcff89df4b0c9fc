"""The running of users' samplers. One that is slow, as when it loads every sample, gets a worker of its own.

There it has no time limit while it goes on loading samples or yielding indices, and its progress can be shown.
"""

import asyncio
import logging
import time
from typing import Any

from batchwire.errors import BatchwireError, SettingsError, UnavailableError
from batchwire.wire.fingerprints import differ
from batchwire_server.config.server import ServerSettings
from batchwire_server.faults import KilledWorkers, WorkerLost
from batchwire_server.ipc.jobs import Describe, Description, FollowSampler, RunSampler, SamplerProgress, name_job
from batchwire_server.pool.admission import receive_description
from batchwire_server.pool.backend import Reply, Worker
from batchwire_server.pool.scheduler import ATTEMPTS, Pool
from batchwire_server.sessions.once import showing

logger = logging.getLogger("batchwire")

_SLOW_SECONDS = 10.0  # Where workers are forked. Otherwise a new one loads the data, which only a time-out is worth.
_ASK_SECONDS = 0.5
_MOST_WORKERS = 8


class Samplers:
    """The runner of one pool's samplers."""

    def __init__(self, pool: Pool, settings: ServerSettings) -> None:
        self._pool, self._timeout = pool, settings.batch_timeout
        is_dear = settings.ray is not None or not settings.forks
        self._patience = self._timeout / 2 if is_dear else min(self._timeout / 2, _SLOW_SECONDS)
        self._slow: set[tuple[str, str | None]] = set()
        self._room = asyncio.Semaphore(_MOST_WORKERS)

    async def run(self, dataset: Description, job: RunSampler) -> Any:
        """The job's result."""
        if (name := (job.dataset, job.served_as)) not in self._slow:
            try:
                async with asyncio.timeout(self._patience):
                    return (await self._pool.run(job, owner=("sampler", *name, job.seed)))[0]
            except TimeoutError:
                logger.info("%s: its sampler is slow, and runs again in a worker of its own", job.dataset)
                self._slow.add(name)
        async with self._room:
            for _ in range(ATTEMPTS):
                try:
                    return await self._alone(dataset, FollowSampler(**vars(job), seconds=_ASK_SECONDS))
                except WorkerLost as lost:
                    ending = str(lost)
                    logger.warning("Replacing a worker (on %s), which %s", name_job(job), ending)
        raise KilledWorkers(name_job(job), ATTEMPTS, ending)

    async def _alone(self, dataset: Description, job: FollowSampler) -> Any:
        try:
            worker, is_checked = await self._pool.new_lane()
        except OSError as error:
            raise UnavailableError(f"No worker could be started for {name_job(job)}: {error}") from None
        try:
            if not is_checked:
                await self._check(worker, dataset)
            result = await self._follow(worker, job)
        except (EOFError, TimeoutError) as error:
            hung = isinstance(error, TimeoutError)
            still = f"was still at it after batch_timeout={self._timeout:g} seconds. " * hung
            raise WorkerLost(still + await asyncio.shield(worker.stop(hung=hung))) from None
        except BaseException:
            await asyncio.shield(worker.stop())
            raise
        await asyncio.shield(worker.stop())
        return result

    async def _check(self, worker: Worker, dataset: Description) -> None:
        worker.send(Describe(dataset.name, bool(dataset.probe)), 0)
        found = _result(await receive_description(worker, self._timeout))
        if found.fingerprint != dataset.fingerprint or differ(found.content, dataset.content):
            raise SettingsError(
                f"A new worker ({worker.name}) has other data for {dataset.name!r} than the server began with. "
                "Restore the data and the code, or restart the server."
            )

    async def _follow(self, worker: Worker, job: FollowSampler) -> Any:
        seen, since, began = SamplerProgress(), time.monotonic(), time.monotonic()
        with showing(lambda: f"Running the sampler: {seen.loads:,} samples loaded, {seen.draws:,} indices drawn."):
            while isinstance(answer := await self._ask(worker, job), SamplerProgress):
                if answer != seen:
                    seen, since = answer, time.monotonic()
                elif time.monotonic() - since > self._timeout:
                    raise TimeoutError
        if time.monotonic() - began < self._patience / 2:  # It had only waited for its turn.
            self._slow.discard((job.dataset, job.served_as))
        return answer

    async def _ask(self, worker: Worker, job: FollowSampler) -> Any:
        worker.send(job, 0)
        async with asyncio.timeout(self._timeout + _ASK_SECONDS):
            return _result(await worker.receive())


def _result(reply: Reply) -> Any:
    reply.release()
    if isinstance(reply.result, BatchwireError):
        raise reply.result
    return reply.result
