"""The service's side of streamed datasets: the streamer of each kind, and a flow as frames or as one batch."""

import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from batchwire.errors import NotFoundError, SettingsError, StateError
from batchwire.wire.frames import PLACES
from batchwire.wire.messages import End, Notice
from batchwire.wire.settings import Cursor, Sampling
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc.jobs import Description, Preview
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.resolve import Resolved, resolve
from batchwire_server.sampling.streams.facts import LaneFacts
from batchwire_server.sessions.batcher import Batcher
from batchwire_server.sessions.encodings import Encodings
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.memory.payload import Payload
from batchwire_server.sessions.session import Session
from batchwire_server.sessions.streams.flow import Flow, Sent, Skip, Streamer
from batchwire_server.sessions.streams.lanes.streamer import LaneStreamer
from batchwire_server.sessions.streams.window_streamer import WindowStreamer

logger = logging.getLogger("batchwire")


class Streamers:
    """One server's streamers."""

    def __init__(self, pool: Pool, batcher: Batcher, budget: Budget, settings: ServerSettings) -> None:
        self._lanes = LaneStreamer(pool, settings, budget)
        self._windows = WindowStreamer(pool, batcher, self._lanes.feed, budget)

    def of(self, dataset: Description) -> Streamer:
        return self._lanes if isinstance(dataset.stream, LaneFacts) else self._windows

    async def open(self, dataset: Description, settings: Resolved, cursor: Cursor) -> Flow:
        if cursor.place is None and cursor.cut is not None and cursor.step:
            raise StateError(f"{dataset.name!r} is streamed, and this state is of a dataset that is read by index.")
        is_recut = cursor.place is not None and cursor.cut not in (None, settings.cut)
        return await self.of(dataset).open(dataset, settings, _marked(cursor) if is_recut else cursor)

    async def reaching(self, dataset: Description, settings: Resolved, cursor: Cursor, step: int) -> Flow:
        """A step before the cursor is reached from the epoch's start, if that is the way by which the cursor came."""
        flow = await self.open(dataset, settings, cursor)
        if step >= flow.cursor.step:
            return flow
        anew = await self.open(dataset, settings, cursor.at_epoch(cursor.epoch))
        if flow.cursor.cut_step or flow.cursor.roster != anew.cursor.roster:
            raise NotFoundError(
                f"There is no step {step} before step {flow.cursor.step}: this stream was resumed with other settings "
                "or other data. Use the earlier state, or the earlier job."
            )
        return anew

    def adapt(
        self, dataset: Description, settings: Resolved, cursor: Cursor, is_same: bool
    ) -> tuple[Cursor, list[str]]:
        """As `Streamer.adapt`. `is_same` says that the fingerprint has not changed."""
        cursor, changes = self.of(dataset).adapt(dataset, settings, cursor)
        changes = changes or ["the samples, or the code that makes them"] * (not is_same)
        return replace(_marked(cursor) if changes and cursor.place else cursor, fingerprint=None), changes

    async def close(self) -> None:
        await self._windows.close()
        await self._lanes.close()


def _marked(cursor: Cursor) -> Cursor:
    """With the mark that a pass from the epoch's start would not give the steps before it."""
    return replace(cursor, cut_step=cursor.step, cut_draw=cursor.consumed)


def resolve_streamed(asked: Sampling, dataset: Description) -> Resolved:
    if asked.sampler is not None:
        raise SettingsError(f"A sampler chooses samples by index, and {dataset.name!r} is streamed, so it has none.")
    settings = resolve(asked, dataset.defaults)
    return replace(settings, sampler=replace(settings.sampler, name=f"stream(shuffle={settings.sampler.shuffled})"))


def check_reader(dataset: Description, encodings: Sequence[str]) -> None:
    if PLACES not in encodings:
        raise SettingsError(
            f"{dataset.name!r} is streamed, and this client cannot keep its place in a stream. Upgrade batchwire on "
            f"the trainer. Another reader names {PLACES!r} among its encodings."
        )


async def frames(
    flow: Flow,
    session: Session,
    start: int,
    stop: int,
    encodings: Encodings,
    note_skip: Callable[[int | None, str], None],
) -> AsyncGenerator[bytes | Payload]:
    """All that follows the `start` frame."""
    name, step, has_warned = session.dataset.name, start, False
    if start < flow.cursor.step:
        raise NotFoundError(f"There is no step {start}: a stream goes on from its cursor, at step {flow.cursor.step}.")
    async with aclosing(flow.results(start, stop, encodings.names, None, encodings.palette)) as items:
        async for item in items:
            if isinstance(item, Sent):
                session.step = step = item.places.step + item.result.count
                session.sending(item.result, len(item.payload))
                for draw, reason in item.result.skipped:
                    note_skip(draw, reason)
                yield item.places.pack()
                yield item.payload
                session.wait_for("workers")
            elif isinstance(item, Skip):
                if not session.settings.rank:  # Every rank meets it.
                    session.count_skip(item.reason)
                    note_skip(None, item.reason)
                    logger.warning("%s: skipped: %s", name, item.reason)
                if not has_warned:
                    has_warned = True
                    yield Notice(
                        f"{name}: bad data is being skipped, and the server counts it. {item.reason}", True
                    ).pack()
            else:
                yield item.pack()
    if flow.end is not None:
        session.steps = flow.end.step
    yield End(step, flow.end).pack()


async def one_batch(flow: Flow, step: int, preview: Preview | None) -> bytes:
    async with aclosing(flow.results(step, step + 1, (), preview)) as items:
        async for item in items:
            if isinstance(item, Sent):
                return bytes(item.payload)
    assert flow.end is not None
    raise NotFoundError(f"There is no step {step}: with these settings the epoch ends at step {flow.end.step}.")
