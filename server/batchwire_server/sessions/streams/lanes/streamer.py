"""The `Streamer` of iterable datasets, which also feeds the iterable parts of a mix."""

import pickle
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from batchwire.errors import DataError, SettingsError, StateError
from batchwire.wire.messages import Notice
from batchwire.wire.settings import MAX_COUNT, Cursor
from batchwire_server.config.server import ServerSettings
from batchwire_server.faults import Reason
from batchwire_server.ipc.jobs import Description
from batchwire_server.ipc.lane_jobs import PassSpec
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.keys import derive_key
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.streams.facts import LaneFacts, MixFacts
from batchwire_server.sampling.streams.lane_places import Place
from batchwire_server.sampling.streams.rows import Rows
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.streams.flow import Feed, Group, Skip
from batchwire_server.sessions.streams.lanes.hubs import Hubs
from batchwire_server.sessions.streams.lanes.rank_flow import LaneFlow

GROUP_ROWS = 32  # A part's lanes take turns by this many samples. Checkpoints rest on it.


class LaneStreamer:
    """The maker of flows and feeds from lanes."""

    def __init__(self, pool: Pool, settings: ServerSettings, budget: Budget) -> None:
        self._hubs, self._max_lanes = Hubs(pool, settings, budget), settings.max_lanes

    async def open(self, dataset: Description, settings: Resolved, cursor: Cursor) -> LaneFlow:
        facts, cut = self._checked(dataset.name, dataset.stream), settings.cut
        _check_settings(dataset.name, settings)
        if cursor.place is None:
            place, cursor = Place.start(facts.lanes), replace(cursor, step=0, cut_step=0, cut_draw=0, draws=None)
        elif cursor.finished:
            place = Place.start(facts.lanes, cursor.consumed)
        else:
            place = Place.parse(cursor.place, facts.lanes, dataset.name)
        cursor = replace(
            cursor,
            consumed=place.draws,
            place=cursor.place if cursor.finished else str(place),
            fingerprint=dataset.fingerprint,
            sampler=settings.sampler.name,
            seed=settings.seed,
            cut=cut,
        )
        spec = PassSpec(
            dataset=dataset.name,
            facts=facts,
            seed=settings.seed,
            epoch=cursor.epoch,
            batch_size=cut.batch_size or 1,
            drop_last=cut.drop_last,
        )
        return LaneFlow(self._hubs, spec, settings, cursor, place)

    def adapt(self, dataset: Description, settings: Resolved, cursor: Cursor) -> tuple[Cursor, list[str]]:
        """Each lane goes on after as many samples. Whether they are the same ones shows only in the replay."""
        if cursor.place is None or cursor.finished:
            return cursor, []
        place = Place.parse(cursor.place, self._checked(dataset.name, dataset.stream).lanes, dataset.name)
        return replace(cursor, place=str(replace(place, is_lenient=place.draws > 0))), []

    async def feed(self, dataset: Description, part: str, seed: int, epoch: int, mark: Any | None) -> Feed:
        """A mark is a lap, and a place in it."""
        assert isinstance(dataset.stream, MixFacts)
        name = f"{dataset.name}/{part}"
        facts = self._checked(name, dataset.stream.parts[part])
        match mark:
            case None:
                lap, place = 0, Place.start(facts.lanes)
            case [int(lap), str(text)] if lap >= 0:
                place = Place.parse(text, facts.lanes, name)
            case _:
                raise StateError(f"The state's place in {name!r} is not of an iterable dataset.")
        own_seed = derive_key(f"feed {part}", seed, epoch)
        while True:
            spec = PassSpec(
                dataset=dataset.name, part=part, facts=facts, seed=own_seed, epoch=lap, batch_size=GROUP_ROWS
            )
            async with aclosing(self._lap(spec, place)) as items:
                async for item in items:
                    yield item
            lap, place = lap + 1, Place.start(facts.lanes)

    async def close(self) -> None:
        await self._hubs.close()

    async def _lap(self, spec: PassSpec, place: Place) -> AsyncGenerator[Group | Notice]:
        was_left = False
        while True:
            with self._hubs.seat(spec, place, 0, MAX_COUNT, was_left=was_left) as seat:
                hub, was_left = seat.hub, True
                while hub.has(seat.at):
                    async with aclosing(hub.wait(seat, 1)) as notices:
                        async for notice in notices:
                            yield notice
                    if seat.at >= hub.head:
                        if hub.error is None and not place.draws:
                            raise DataError(f"{spec.name!r} has no sample in lap {spec.epoch}, so it cannot be mixed.")
                        if hub.error is not None:
                            raise hub.error
                        return
                    if hub.has(seat.at):
                        entry, mark = hub[seat.at], [spec.epoch, str(place)]
                        entry.is_sent, seat.at, place = True, seat.at + 1, entry.place
                        skips = [
                            Skip(
                                Reason.of(f"sample {draw} of {spec.name!r}, which {why}", getattr(why, "traceback", ""))
                            )
                            for draw, why in entry.skipped
                        ]
                        yield Group(mark, Rows.of(pickle.loads(entry.data)), skips)

    def _checked(self, name: str, facts: object) -> LaneFacts:
        assert isinstance(facts, LaneFacts)
        if facts.lanes > self._max_lanes:
            raise SettingsError(f"{name!r} has {facts.lanes} lanes, past the server's max_lanes={self._max_lanes}.")
        return facts


def _check_settings(name: str, settings: Resolved) -> None:
    if settings.cut.by_length:
        raise SettingsError(
            f"{'bucket' if settings.cut.bucket else 'max_tokens'} cannot be set for {name!r}: an iterable dataset is "
            "batched in its own order. Group by length in the dataset, or serve its files with --stream or shards()."
        )
    if settings.sampler.shuffled:
        raise SettingsError(
            f"shuffle=True cannot be set for {name!r}: an iterable dataset decides its own order, as in a DataLoader. "
            "Shuffle in the dataset."
        )
