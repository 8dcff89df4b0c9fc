"""Shared work: each batch is computed once for all the jobs that ask for it at about the same time.

A stream that asks for a batch first claims it, and others wait for that claim. A claim ends when the worker is done,
however slow its trainer is. One that yields no whole batch is forgotten, and whoever waited asks again.
"""

import asyncio
import copy
import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from batchwire.wire.frames import restamp
from batchwire_server.ipc.jobs import BatchResult, MakeBatches
from batchwire_server.pool.backend import Reply
from batchwire_server.sampling.plan import Draws
from batchwire_server.sessions.memory.budget import Budget

_ENTRY_BYTES = 400  # What Python spends on an entry, besides the frame.

_Key = bytes
Submit = Callable[[MakeBatches], asyncio.Future[Reply]]


class _Entry(NamedTuple):
    """One cached batch."""

    frame: bytes
    place: tuple[int, int]  # The step and the draws consumed that the frame names. They differ between world sizes.
    seconds: float


_Claim = asyncio.Future[dict[bytes, _Entry]]


class _Cache:
    """The recent batches, as one of the memory budget's stores."""

    def __init__(self, most_bytes: int) -> None:
        self.entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self.bytes, self._most_bytes = 0, most_bytes

    def add(self, key: _Key, entry: _Entry) -> None:
        self.entries[key] = entry
        self.bytes += len(entry.frame) + _ENTRY_BYTES
        self._trim(self._most_bytes)

    def shed(self) -> None:
        self._trim(0)

    def _trim(self, most: float) -> None:
        while self.bytes > most:
            self.bytes -= len(self.entries.popitem(last=False)[1].frame) + _ENTRY_BYTES


class SharedWork:
    """A cache of recent batches, and the claims on those that are being computed."""

    def __init__(self, budget: Budget, most_bytes: int) -> None:
        self._budget, self.cache = budget, _Cache(most_bytes)
        self._kept = self.cache.entries
        budget.stores.add(self.cache)
        self._claims: dict[bytes, _Claim] = {}
        self._scope = ""

    def within(self, scope: str) -> "SharedWork":
        """The same cache, under keys of its own. Two variants have datasets of one name, and other batches."""
        scoped = copy.copy(self)
        scoped._scope = scope
        return scoped

    def request(self, job: MakeBatches, submit: Submit) -> list[tuple[MakeBatches, asyncio.Future[Reply]]]:
        """The job in parts. As with a worker's reply, each part's may hold only its first batches, or none."""
        parts = []
        keyed = [(self._key(job, draws), draws) for draws in job.batches]
        for known, run in groupby(keyed, lambda pair: pair[0] in self._kept or pair[0] in self._claims):
            keys, batches = map(list, zip(*run, strict=True))
            part = replace(job, batches=batches)
            if known:
                sources = [self._kept.get(key) or self._claims[key] for key in keys]
                future: asyncio.Future[Reply] = asyncio.create_task(_gather(keys, batches, sources))
            else:
                future = submit(part)
                claim = asyncio.get_running_loop().create_future()
                self._claims.update(dict.fromkeys(keys, claim))
                future.add_done_callback(partial(self._settle, keys, batches, claim))
            parts.append((part, future))
        return parts

    def _key(self, job: MakeBatches, draws: Draws) -> bytes:
        """A job on standby takes another's palettes, but one that wants them takes no raw batch."""
        plain = _key(self._scope, job, draws)
        small = plain + b"+"
        return small if job.palette or small in self._kept or small in self._claims else plain

    def _settle(self, keys: list[bytes], batches: list[Draws], claim: _Claim, future: asyncio.Future[Reply]) -> None:
        entries = {}
        if not future.cancelled() and future.exception() is None and not (reply := future.result()).released:
            result: BatchResult = reply.result
            for key, draws, start, end in zip(keys, batches, [0, *result.ends], result.ends, strict=False):
                if draws.step not in result.shortened:
                    frame = bytes(reply.payload[start:end])
                    entries[key] = _Entry(frame, (draws.step, draws.consumed), result.seconds / result.count)
        for key in keys:
            del self._claims[key]
        claim.set_result(entries)
        for key, entry in entries.items():
            self.cache.add(key, entry)
        self._budget.measure()


async def _gather(keys: list[bytes], batches: list[Draws], sources: list[_Entry | _Claim]) -> Reply:
    result = BatchResult(shared=True)
    pieces: list[bytes | memoryview] = []
    for key, draws, source in zip(keys, batches, sources, strict=True):
        entry = source if isinstance(source, _Entry) else (await asyncio.shield(source)).get(key)
        if entry is None:
            break
        place = draws.step, draws.consumed
        pieces += [entry.frame] if place == entry.place else restamp(entry.frame, entry.place, place)
        result.count += 1
        result.samples += len(draws.indices)
        result.seconds += entry.seconds
    return Reply(result, memoryview(b"".join(pieces)))


def _key(scope: str, job: MakeBatches, draws: Draws) -> bytes:
    """Everything that a batch's bytes depend on. Seed, epoch and position together make the batch's seed."""
    head = f"{scope}\0{job.dataset}\0{job.seed}\0{job.epoch}\0{draws.position}\0{draws.repeated}\0{job.encodings}\0"
    return hashlib.blake2b(head.encode() + array("q", draws.indices).tobytes(), digest_size=16).digest()
