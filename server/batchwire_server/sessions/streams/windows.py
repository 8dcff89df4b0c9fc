"""The windows of sharded datasets. Each is read and prepared once, for all ranks, and held here as bytes.

So workers keep nothing between jobs, and need share no disk.
"""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from batchwire_server.ipc.shard_jobs import PrepareGroup, Read, ReadChunks
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.keys import Indices, derive_key, digest
from batchwire_server.sampling.permutation import Permutation
from batchwire_server.sampling.streams.chunks import Chunk
from batchwire_server.sampling.streams.facts import ShardFacts
from batchwire_server.sampling.streams.rows import Chosen, Joined, Rows, RowSource, bounds_of
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.once import started

_CHUNKS_IN_JOB = 8
_PLAIN_GROUP = 1024  # Records in a group that needs no preparing.
# Besides those in use, each reading keeps its latest windows for ranks that lag: this many, or this many bytes.
_KEPT = 2
_KEPT_BYTES = 32 * 2**20
_IDLE_SECONDS = 60
_RETURN_SECONDS = 0.5  # Work goes on this long after its last reader has left, for one that reconnects.
_LAG_SECONDS = 5  # While memory is short, a window that nobody uses is kept only this long.

_Data = bytes | memoryview


@dataclass(frozen=True)
class Reading:
    """One epoch of one part. Ranks and jobs that agree on this share their windows."""

    dataset: str
    part: str
    seed: int
    epoch: int
    shuffle: bool


class Prepared(NamedTuple):
    """A group's rows, what was skipped in preparing them, and a checksum."""

    rows: RowSource
    skips: Sequence[str] = ()
    check: int = 0


class Window:
    """The records of some chunks, shuffled together and divided into groups."""

    def __init__(
        self,
        pool: Pool,
        budget: Budget,
        reading: Reading,
        facts: ShardFacts,
        chunks: Sequence[Chunk],
        records: list[Rows],
        reads: list[Read],
    ) -> None:
        self._pool, self._reading, self._names = pool, reading, _names(facts, chunks)
        self._budget = budget
        self._key = derive_key("window", *(chunk.seed for chunk in chunks))
        self._prepares = facts.group_weight is not None
        self._records: RowSource = Joined(records)
        self._order = self._shuffled(len(self._records), self._key)
        if facts.group_weight is None:
            groups = -(-len(self._order) // _PLAIN_GROUP)
        else:
            groups = min(len(self._order), round(sum(read.weight for read in reads) / facts.group_weight))
        self.groups = max(1, groups)
        self.skips = [skip for read in reads for skip in read.skips]
        found = [
            (chunk.start, chunk.stop, len(read.sizes), read.check) for chunk, read in zip(chunks, reads, strict=True)
        ]
        self.check = digest(repr([self.groups, found]).encode())
        self._record_bytes = sum(len(part.data) + 16 * len(part) for part in records)
        self._row_bytes: dict[int, int] = {}
        self._rows: dict[int, asyncio.Task[Any]] = {}

    @property
    def size(self) -> int:
        return self._record_bytes + sum(self._row_bytes.values())

    def rows(self, group: int) -> asyncio.Task[Prepared]:
        return started(self._rows, group, partial(self._prepare, group))

    def stop(self) -> None:
        """Drops the groups that are still being prepared."""
        for group, task in list(self._rows.items()):
            if task.cancel():
                del self._rows[group]

    async def _prepare(self, group: int) -> Prepared:
        count, reading = len(self._order), self._reading
        numbers = self._order[count * group // self.groups : count * (group + 1) // self.groups]
        if not (self._prepares and len(numbers)):
            return Prepared(Chosen(self._records, numbers))
        key = derive_key("group", self._key, group)
        job = PrepareGroup(reading.dataset, reading.part, reading.epoch, key, self._records.take(numbers), self._names)
        read, data = await self._pool.run(job, owner=reading)
        self._row_bytes[group] = len(data)
        if len(self._row_bytes) == self.groups:
            self._records, self._record_bytes = Joined([]), 0
        self._budget.measure()
        # Packing sorts by length, so the rows are shuffled once more.
        rows = Chosen(Rows(data, bounds_of(read.sizes)), self._shuffled(len(read.sizes), key))
        return Prepared(rows, read.skips, read.check)

    def _shuffled(self, count: int, key: int) -> Indices:
        return Permutation(count, key).at(np.arange(count)) if self._reading.shuffle else np.arange(count)


class Windows:
    """The windows that are in use, and the latest others within half of the budget, of which it is a store."""

    def __init__(self, pool: Pool, budget: Budget) -> None:
        self._pool, self._budget, self._most_bytes = pool, budget, budget.total / 2
        self._read_ones: WeakSet[Window] = WeakSet()
        budget.stores.add(self)
        self._live: MutableMapping[tuple[Reading, tuple[Chunk, ...]], asyncio.Task[Any]] = WeakValueDictionary()
        self._readers = Counter[Reading]()
        self._kept: OrderedDict[asyncio.Task[Window], tuple[Reading, float]] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def bytes(self) -> int:
        return sum(window.size for window in self._read_ones)

    def shed(self) -> None:
        oldest = time.monotonic() - _LAG_SECONDS
        self._kept = OrderedDict((task, kept) for task, kept in self._kept.items() if kept[1] > oldest)

    def enter(self, reading: Reading) -> None:
        self._readers[reading] += 1

    def leave(self, reading: Reading) -> None:
        self._readers -= Counter([reading])
        if reading not in self._readers:
            asyncio.get_running_loop().call_later(_RETURN_SECONDS, self._stop_unwanted, reading)

    def _stop_unwanted(self, reading: Reading) -> None:
        for key, task in list(self._live.items()):
            if key[0] == reading and reading not in self._readers:
                if task.cancel():
                    del self._live[key]
                elif not task.cancelled() and task.exception() is None:
                    task.result().stop()

    def get(self, reading: Reading, facts: ShardFacts, chunks: tuple[Chunk, ...]) -> asyncio.Task[Window]:
        """Between `enter` and `leave`. The window is in use while the task is held, which must not be cancelled."""
        task = started(self._live, (reading, chunks), partial(self._read, reading, facts, chunks))
        self._kept[task] = reading, time.monotonic()
        self._kept.move_to_end(task)
        self._forget()
        return task

    async def _read(self, reading: Reading, facts: ShardFacts, chunks: tuple[Chunk, ...]) -> Window:
        count = max(min(len(chunks), self._pool.size), -(-len(chunks) // _CHUNKS_IN_JOB), 1)
        shares = [
            chunks[start:stop] for start, stop in pairwise(len(chunks) * job // count for job in range(count + 1))
        ]
        jobs = [ReadChunks(reading.dataset, reading.part, reading.epoch, one, _names(facts, one)) for one in shares]
        tasks = [asyncio.create_task(self._records(job, reading)) for job in jobs]
        try:
            answers = [await task for task in tasks]  # In order, so that every rank and retry names the same fault.
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()
        records = [Rows(data, bounds_of(np.concatenate([[], *(one.sizes for one in its)]))) for its, data in answers]
        reads = [read for its, _ in answers for read in its]
        window = Window(self._pool, self._budget, reading, facts, chunks, records, reads)
        self._read_ones.add(window)
        self._budget.measure()
        return window

    async def _records(self, job: ReadChunks, owner: Reading) -> tuple[list[Read], _Data]:
        """As `Pool.run`, but with no copy of so many megabytes where that can be spared."""
        reply = await self._pool.submit(job, owner=owner)
        data = reply.payload if reply.is_own else bytes(reply.payload)
        reply.release()
        return reply.result, data

    def _forget(self) -> None:
        counts, sizes, oldest = Counter[Reading](), Counter[Reading](), time.monotonic() - _IDLE_SECONDS
        for task, (reading, used) in reversed(list(self._kept.items())):
            size = 4096
            with suppress(asyncio.InvalidStateError, asyncio.CancelledError):
                size += 0 if task.exception() else task.result().size
            is_extra = counts[reading] >= _KEPT and sizes[reading] + size > _KEPT_BYTES
            if is_extra or used < oldest or sizes.total() + size > self._most_bytes:
                del self._kept[task]
            else:
                counts[reading] += 1
                sizes[reading] += size
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._forget) if self._kept else None


def _names(facts: ShardFacts, chunks: Sequence[Chunk]) -> str:
    names = list(dict.fromkeys(facts.shards[chunk.shard].name for chunk in chunks))
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more shards" if len(names) > 8 else "")
