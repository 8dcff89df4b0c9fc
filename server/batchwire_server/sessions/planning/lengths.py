"""The lengths of a pipeline's samples: given, stored by an earlier run, or measured."""

import asyncio
import logging
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from batchwire_server.caching.folder import trim
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc.jobs import Description, ReadLengths
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.keys import Indices
from batchwire_server.sampling.pieces import pieces
from batchwire_server.sessions.planning.kept import Kept, Key, Kind
from batchwire_server.sessions.planning.measuring import Measuring
from batchwire_server.sessions.planning.stored_lengths import StoredLengths
from batchwire_server.sessions.planning.threads import in_thread

logger = logging.getLogger("batchwire")

_RECHECKED = 256  # Stored lengths measured again on each start: enough to notice a change in a few samples in 100.
_MOST_IN_JOB = 2**19  # 4 MB in its result.
_ANNOUNCED = 4096  # Samples, past which the log says how to skip their measuring.

_PADDED, _UNFINISHED, _SOME = Kind("padded lengths"), Kind("unfinished lengths"), Kind("some lengths", spare_mb=16)


class Lengths:
    """The source of one pool's lengths."""

    def __init__(self, pool: Pool, kept: Kept, settings: ServerSettings) -> None:
        self._pool, self._kept = pool, kept
        self._cache_dir, self._cache_mb = Path(settings.cache_dir).expanduser(), settings.cache_mb

    async def some(self, dataset: Description, indices: range) -> Indices:
        return await self._kept.get(Key(_SOME, dataset.name, indices), lambda: self._of(dataset, [indices]).run())

    async def padded(self, dataset: Description) -> Indices:
        """Of every sample."""
        return await self._kept.get(Key(_PADDED, dataset.name), partial(self._padded, dataset))

    async def _padded(self, dataset: Description) -> Indices:
        lengths = await self._all(dataset)
        padded = await in_thread(len(lengths), _pad, dataset, lengths)
        self._kept.forget(Key(_UNFINISHED, dataset.name))
        return padded

    async def _all(self, dataset: Description) -> Indices:
        size = dataset.defaults.size
        if dataset.has_lengths or size <= _RECHECKED:
            return await self._measure_all(dataset)
        stored = StoredLengths(self._cache_dir, dataset.name, dataset.fingerprint, size)
        if (lengths := await asyncio.to_thread(stored.read)) is not None:
            if await self._still_right(dataset, lengths):
                logger.info("%s: using the lengths in %s; delete it to measure them again", dataset.name, stored.path)
                return lengths
            logger.warning("%s: the lengths have changed though the fingerprint has not; measuring again", dataset.name)
        lengths = await self._measure_all(dataset)
        await asyncio.to_thread(stored.write, lengths)
        await asyncio.to_thread(trim, self._cache_dir, self._cache_mb)
        return lengths

    async def _measure_all(self, dataset: Description) -> Indices:
        """What is known so far is kept, so that it goes on from there when a trainer comes back."""

        async def begin() -> Measuring:
            if (size := dataset.defaults.size) > _ANNOUNCED and not dataset.has_lengths:
                logger.info("%s: measuring %s samples once; give lengths= to skip this", dataset.name, f"{size:,}")
            return self._of(dataset, [range(size)])

        return await (await self._kept.get(Key(_UNFINISHED, dataset.name), begin)).run()

    async def _still_right(self, dataset: Description, lengths: Indices) -> bool:
        """A fingerprint sees a few samples and no length function, so each start measures some others afresh."""
        step = -(-len(lengths) // _RECHECKED) | 1  # Odd, so as not to fall into line with data that alternates.
        spread = range(random.randrange(step), len(lengths), step)
        retried = await in_thread(len(lengths), _some_empty, lengths)
        now = await self._of(dataset, [spread, *(range(index, index + 1) for index in retried)]).run()
        return np.array_equal(now, lengths[[*spread, *retried]])

    def _of(self, dataset: Description, ranges: Sequence[range]) -> Measuring:
        return Measuring(self._pool, ranges, partial(ReadLengths, dataset.name), _MOST_IN_JOB)


def _some_empty(lengths: Indices) -> list[int]:
    """A skipped sample counts as 0, and what made it fail may have passed."""
    empty = np.flatnonzero(lengths == 0)
    chosen: list[int] = empty[random.sample(range(len(empty)), min(len(empty), _RECHECKED))].tolist()
    return chosen


def _pad(dataset: Description, lengths: Indices) -> Indices:
    padded = np.empty(len(lengths), np.int64)
    for piece in pieces(len(lengths)):
        padded[piece] = dataset.padded(lengths[piece])
    return padded
