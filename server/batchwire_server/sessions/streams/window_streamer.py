"""The `Streamer` of shards, and of mixes with a streamed part."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from batchwire.errors import StateError
from batchwire.wire.settings import Cursor
from batchwire_server.ipc.jobs import Description, ReadLengths
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.keys import Indices, derive_key
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.streams.changes import Served, adapted
from batchwire_server.sampling.streams.chunks import Listing
from batchwire_server.sampling.streams.facts import MixFacts, ShardFacts
from batchwire_server.sampling.streams.places import Mark, Place, Rosters
from batchwire_server.sampling.streams.rows import RowSource
from batchwire_server.sessions.batcher import Batcher
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.once import once
from batchwire_server.sessions.planning.measuring import Measuring
from batchwire_server.sessions.streams.blocks import Blocks, Tell
from batchwire_server.sessions.streams.flow import Feed, Flow
from batchwire_server.sessions.streams.shard_feed import ShardFeed
from batchwire_server.sessions.streams.window_flow import WindowFlow
from batchwire_server.sessions.streams.windows import Reading, Windows

_MEASURED_AT_ONCE = 256

LaneFeed = Callable[[Description, str, int, int, Any], Feed]  # Takes the part, the seed, the epoch and a mark.


class WindowStreamer:
    """The maker of flows, and the keeper of the windows and lengths that they share."""

    def __init__(self, pool: Pool, batcher: Batcher, lane_feed: LaneFeed, budget: Budget) -> None:
        self._pool, self._batcher, self._lane_feed = pool, batcher, lane_feed
        self._windows = Windows(pool, budget)
        self._lengths: WeakKeyDictionary[RowSource, asyncio.Task[Any]] = WeakKeyDictionary()
        # Every rank sends the same roster, which for many shards takes a while to read.
        self._served = lru_cache(maxsize=None)(lambda name: Served(_facts(pool.datasets[name])))
        self._listings = lru_cache(maxsize=32)(self._list)

    async def open(self, dataset: Description, settings: Resolved, cursor: Cursor) -> Flow:
        if cursor.place is None:
            roster = (await asyncio.to_thread(self._served, dataset.name)).roster
            cursor = Cursor(epoch=cursor.epoch, place=Place({}).text(), roster=roster)
        listings = await asyncio.to_thread(self._listings, dataset.name, cursor.roster)
        named = {"fingerprint": dataset.fingerprint, "sampler": settings.sampler.name}
        cursor = replace(cursor, **named, seed=settings.seed, cut=settings.cut)  # type: ignore[arg-type]
        return WindowFlow(
            settings,
            cursor,
            partial(self._blocks, dataset, settings, cursor.epoch, listings),
            partial(self._batcher.read_ahead, dataset, settings, cursor.epoch),
            self._batcher.check_batch_size,
        )

    def adapt(self, dataset: Description, settings: Resolved, cursor: Cursor) -> tuple[Cursor, list[str]]:
        return adapted(self._served(dataset.name), cursor)

    async def close(self) -> None:
        """Its work is the pool's."""

    def _list(self, name: str, roster: str | None) -> dict[str, Listing]:
        if (listings := self._served(name).listings(Rosters.read(roster))) is None:
            raise StateError(
                f"The shards of {name!r}, their options or their weights are not those that this epoch began with. "
                "To go on with today's, load the state with strict=False."
            )
        return listings

    def _blocks(
        self,
        dataset: Description,
        settings: Resolved,
        epoch: int,
        listings: dict[str, Listing],
        place: Place,
        tell: Tell,
    ) -> Blocks:
        facts, shuffle = _facts(dataset), settings.sampler.shuffled
        schedule = facts.schedule if isinstance(facts, MixFacts) else None

        def feed(part: str, mark: Any) -> Feed:
            if part not in listings:
                return self._lane_feed(dataset, part, settings.seed, epoch, mark)
            reading, start = Reading(dataset.name, part, settings.seed, epoch, shuffle), mark and Mark.read(mark)
            endless, ahead = schedule is not None, self._pool.size
            return ShardFeed(
                self._windows, reading, listings[part], start or None, endless=endless, ahead=ahead
            ).groups()

        feeds = {part: partial(feed, part) for part in self._served(dataset.name).parts}
        key = derive_key("lengths", *((settings.seed, epoch) if shuffle else ()))
        return Blocks(feeds, schedule, place, key, partial(self._measure, dataset), tell)

    async def _measure(self, dataset: Description, part: str, rows: RowSource) -> Indices:
        def job(indices: range) -> ReadLengths:
            held = {index: (part, row) for index, row in zip(indices, rows.take(np.array(indices)), strict=True)}
            return ReadLengths(dataset.name, indices, held)

        async def every() -> Indices:
            return dataset.padded(await Measuring(self._pool, [range(len(rows))], job, _MEASURED_AT_ONCE).run())

        return await once(self._lengths, rows, every)


def _facts(dataset: Description) -> ShardFacts | MixFacts:
    assert isinstance(dataset.stream, ShardFacts | MixFacts)
    return dataset.stream
