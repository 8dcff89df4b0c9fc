"""The planner, which turns settings and a cursor into a plan."""

import asyncio
import logging
import random
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from batchwire.errors import LimitError, SettingsError
from batchwire.wire.settings import Batching, Cursor
from batchwire_server.caching.folder import trim
from batchwire_server.ipc import jobs
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.keys import Indices, digest
from batchwire_server.sampling.plan import Epoch, Plan, arrange_by_length, listed_epoch, origin_of
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.samplers import build_order
from batchwire_server.sessions.once import once
from batchwire_server.sessions.stored_lengths import StoredLengths

logger = logging.getLogger("batchwire")

_KEPT_EPOCHS = 32  # Enough for the ranks of several jobs to find each other's order.
_KEPT_DRAWS = 2**25  # 256 MB of indices, over all the epochs kept besides the newest.
_MEASURED_AT_ONCE = 256  # Samples in one job. Few enough that slow ones stay within batch_timeout.
_RECHECKED = 256  # Stored lengths measured again on each start: enough to notice a change in a few samples in 100.


class Planner:
    """The maker of plans. What is costly is worked out once, off the event loop, and shared."""

    def __init__(self, pool: Pool, max_draws: int, cache_dir: str, cache_mb: float | None = None) -> None:
        self._pool, self._max_draws = pool, max_draws
        self._cache_dir, self._cache_mb = Path(cache_dir).expanduser(), cache_mb
        self._columns: dict[Hashable, asyncio.Task[Any]] = {}
        self._epochs: OrderedDict[Hashable, asyncio.Task[Any]] = OrderedDict()

    async def plan(self, dataset: jobs.Description, settings: Resolved, cursor: Cursor) -> Plan:
        cursor = replace(cursor, fingerprint=dataset.fingerprint)
        sampler, origin = settings.sampler, origin_of(cursor, settings.cut)
        if sampler.kind in ("sequential", "listed", "random", "mix") and not origin.by_length:
            epoch = Epoch(build_order(sampler, settings.seed, cursor.epoch))
        else:
            key = (dataset.name, sampler.name, settings.seed, cursor.epoch, origin.by_length and origin)
            epoch = await once(self._epochs, key, partial(self._arrange, dataset, settings, cursor.epoch, origin))
            self._forget_old_epochs()
        if settings.cut.max_tokens is None:
            return Plan(epoch, settings, cursor)
        self._check_draws(len(epoch.order))
        return await asyncio.to_thread(Plan, epoch, settings, cursor, await self._padded_lengths(dataset))

    async def labels(self, dataset: jobs.Description, indices: range | None = None) -> tuple[list[Any], Indices]:
        job = jobs.ReadLabels(dataset.name, indices)
        labels: tuple[list[Any], Indices] = (await once(self._columns, job, partial(self._pool.run, job)))[0]
        return labels

    async def lengths(self, dataset: jobs.Description, indices: range) -> Indices:
        """Those of the samples in a range: given, or measured by the workers."""
        key = ("lengths", dataset.name, indices)
        return await once(self._columns, key, partial(self._read_lengths, dataset, indices))

    async def name_earlier(self, job: jobs.NameEarlier) -> list[str]:
        names: list[str] = (await once(self._columns, job, partial(self._pool.run, job)))[0]
        return names

    async def _arrange(self, dataset: jobs.Description, settings: Resolved, number: int, origin: Batching) -> Epoch:
        sampler = settings.sampler
        if sampler.kind == "user":
            job = jobs.RunSampler(dataset.name, sampler.served_as, settings.seed, number)
            (indices, bounds), _ = await self._pool.run(job)
            if len(indices) and sampler.batched != (bounds is not None):
                found = "single indices where batches" if sampler.batched else "lists or tuples where integers"
                raise SettingsError(f"The sampler of {dataset.name!r} yields {found} are expected.")
            if sampler.batched and bounds is None:
                bounds = np.zeros(1, np.int64)
            epoch = await asyncio.to_thread(listed_epoch, indices, bounds)
        else:
            labels = (await self.labels(dataset))[1] if sampler.kind == "balanced" else None
            order = await asyncio.to_thread(build_order, sampler, settings.seed, number, labels)
            epoch = Epoch(order, digest="" if labels is None else await asyncio.to_thread(digest, labels.tobytes()))
        if not origin.by_length:
            return epoch
        self._check_draws(len(epoch.order))
        lengths = await self._padded_lengths(dataset)
        return await asyncio.to_thread(arrange_by_length, epoch.order, lengths, origin, settings, number)

    def _check_draws(self, draws: int) -> None:
        if draws > self._max_draws:
            raise LimitError(
                f"Batching by length holds the epoch's order in memory, and {draws:,} draws or samples are more "
                f"than the server's max_draws={self._max_draws:,}."
            )

    async def _padded_lengths(self, dataset: jobs.Description) -> Indices:
        async def pad() -> Indices:
            return dataset.padded(await self._all_lengths(dataset))

        self._check_draws(dataset.defaults.size)
        return await once(self._columns, ("padded", dataset.name), pad)

    async def _all_lengths(self, dataset: jobs.Description) -> Indices:
        size = dataset.defaults.size
        if dataset.has_lengths or size <= _RECHECKED:
            return await self._read_lengths(dataset, range(size))
        stored = StoredLengths(self._cache_dir, dataset.name, dataset.fingerprint, size)
        if (lengths := await asyncio.to_thread(stored.read)) is not None:
            if await self._still_right(dataset, lengths):
                logger.info("%s: using the lengths in %s; delete it to measure them again", dataset.name, stored.path)
                return lengths
            logger.warning("%s: the lengths have changed though the fingerprint has not; measuring again", dataset.name)
        lengths = await self._read_lengths(dataset, range(size))
        await asyncio.to_thread(stored.write, lengths)
        await asyncio.to_thread(trim, self._cache_dir, self._cache_mb)
        return lengths

    async def _still_right(self, dataset: jobs.Description, lengths: Indices) -> bool:
        """A fingerprint sees a few samples and no length function, so each start measures some others afresh."""
        step = -(-len(lengths) // _RECHECKED) | 1  # Odd, so as not to fall into line with data that alternates.
        spread = range(random.randrange(step), len(lengths), step)
        # A skipped sample counts as 0, and what made it fail may have passed.
        empty = np.flatnonzero(lengths == 0)
        retried = np.random.default_rng().choice(empty, min(len(empty), _RECHECKED), replace=False).tolist()
        now = await self._measure(dataset, [spread, *(range(index, index + 1) for index in retried)])
        return np.array_equal(now, lengths[[*spread, *retried]])

    async def _read_lengths(self, dataset: jobs.Description, indices: range) -> Indices:
        size = max(1, len(indices)) if dataset.has_lengths else _MEASURED_AT_ONCE
        if len(indices) > 16 * size:
            logger.info("%s: measuring %s samples once; give lengths= to skip this", dataset.name, f"{len(indices):,}")
        return await self._measure(dataset, [indices[start : start + size] for start in range(0, len(indices), size)])

    async def _measure(self, dataset: jobs.Description, ranges: Sequence[range]) -> Indices:
        """The lengths of these samples end to end, with one job for each range."""
        starts = np.cumsum([0, *map(len, ranges)])
        lengths = np.zeros(starts[-1], np.int64)
        waiting = zip(starts.tolist(), ranges, strict=False)

        async def measure() -> None:
            for start, indices in waiting:
                job = jobs.ReadLengths(dataset.name, indices)
                lengths[start : start + len(indices)] = (await self._pool.run(job))[0]

        # One job per worker at a time, so that other trainers' batches get their turns in between.
        tasks = [asyncio.create_task(measure()) for _ in range(self._pool.size)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return lengths

    def _forget_old_epochs(self) -> None:
        kept = draws = 0
        for key, task in reversed(list(self._epochs.items())):
            if task.done() and not task.cancelled() and task.exception() is None:
                draws += len(task.result().order) * bool(kept)
                kept += 1
                if kept > _KEPT_EPOCHS or draws > _KEPT_DRAWS:
                    del self._epochs[key]
