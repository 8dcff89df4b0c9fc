"""The measuring of many samples' lengths, in jobs that each take a moment, whatever a sample costs."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any

import numpy as np

from batchwire_server.ipc.jobs import ReadLengths
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.keys import Indices
from batchwire_server.sessions.once import showing

_FIRST_JOB = 16  # Samples. Each later job asks for twice what the last one had time for.


class Measuring:
    """The lengths of some ranges of samples, end to end. A `run` that was cancelled or failed can be run again.

    Args:
        job: Makes the job for a range. A worker answers it for as many samples as it has time for.
        most: The most samples in one job.
    """

    def __init__(self, pool: Pool, ranges: Sequence[range], job: Callable[[range], ReadLengths], most: int) -> None:
        self._pool, self._job, self._most = pool, job, most
        *starts, count = accumulate(map(len, ranges), initial=0)
        self._lengths, self.nbytes = np.zeros(count, np.int64), 8 * count
        self._waiting = deque((start, indices) for start, indices in zip(starts, ranges, strict=True) if indices)
        self._in_job, self._done, self._seconds = min(_FIRST_JOB, most), 0, 0.0
        self._turn = asyncio.Lock()  # A cancelled run may not yet have put its ranges back.

    async def run(self) -> Indices:
        async with self._turn:
            running: dict[asyncio.Task[Any], tuple[int, range]] = {}
            try:
                with showing(self._progress):
                    while self._waiting or running:
                        await self._advance(running)
            finally:
                for task in running:
                    if not task.cancel() and not task.cancelled():
                        task.exception()  # Only the first is reported.
                self._waiting.extendleft(reversed(running.values()))
        return self._lengths

    async def _advance(self, running: dict[asyncio.Task[Any], tuple[int, range]]) -> None:
        began = time.monotonic()
        # One job more than there are workers, since a pool grows only while jobs wait.
        while self._waiting and len(running) <= self._pool.size:
            start, indices = self._waiting.popleft()
            self._put_back(start, indices, self._in_job)
            job = self._job(indices[: self._in_job])
            running[asyncio.create_task(self._pool.run(job, owner=("lengths", job.dataset)))] = start, job.indices
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in [task for task in running if task in done]:
            found = task.result()[0]
            start, indices = running.pop(task)
            self._lengths[start : start + len(found)] = found
            self._put_back(start, indices, len(found))
            self._done += len(found)
            if len(found) < len(indices) or len(found) >= self._in_job:
                self._in_job = min(2 * len(found), self._most)
        self._seconds += time.monotonic() - began

    def _put_back(self, start: int, indices: range, taken: int) -> None:
        if taken < len(indices):
            self._waiting.appendleft((start + taken, indices[taken:]))

    def _progress(self) -> str:
        count = len(self._lengths)
        text = f"Measuring lengths: {self._done:,} of {count:,} samples"
        if not self._done:
            return f"{text}."
        return f"{text}, about {timedelta(seconds=round(self._seconds * (count / self._done - 1)))} to go."
