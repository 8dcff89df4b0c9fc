"""The feed of a sharded dataset: its groups in order, read and prepared ahead."""

import asyncio
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from batchwire.errors import DataError, StateError
from batchwire.wire.messages import Notice
from batchwire_server.sampling.streams.chunks import BEFORE_ALL, Chunk, Lap, Listing
from batchwire_server.sampling.streams.places import LOOSE, Mark
from batchwire_server.sessions.streams.flow import Feed, Group, Skip
from batchwire_server.sessions.streams.windows import Prepared, Reading, Window, Windows

_HEAD_START_SECONDS = 0.002  # For the first batch to be asked for, before more groups are.
_WINDOWS = 2  # That one feed holds: the one that it gives from, and the next.


class _Span(NamedTuple):
    """One window's place in its lap."""

    lap: int
    after: float
    until: float
    chunks: tuple[Chunk, ...]


class _Due(NamedTuple):
    """A group that is being prepared."""

    span: _Span
    window: asyncio.Task[Window]
    group: int
    rows: asyncio.Task[Prepared]


class ShardFeed:
    """One rank's reading of one part, from a mark. In a mix it is `endless`, and goes on lap after lap."""

    def __init__(
        self, windows: Windows, reading: Reading, listing: Listing, mark: Mark | None, *, endless: bool, ahead: int
    ) -> None:
        self._windows, self._reading, self._listing, self._mark = windows, reading, listing, mark
        self._endless = endless
        self._name = f"{reading.part!r} of {reading.dataset!r}" if reading.part else repr(reading.dataset)
        self._due: asyncio.Queue[_Due | Notice | Exception | None] = asyncio.Queue(ahead)
        self._ahead, self._has_begun = ahead, asyncio.Event()
        self._room = asyncio.Semaphore(_WINDOWS)

    async def groups(self) -> Feed:
        self._windows.enter(self._reading)
        ahead = asyncio.create_task(self._run_ahead())
        latest = self._mark.lap if self._mark else -1  # The last lap that had a row.
        try:
            while (due := await self._due.get()) is not None:
                if isinstance(due, Exception):
                    raise due
                if isinstance(due, Notice):
                    yield due
                    continue
                span, window = due.span, due.window.result()
                rows, skips, content = await asyncio.shield(due.rows)
                if not self._has_begun.is_set():
                    asyncio.get_running_loop().call_later(_HEAD_START_SECONDS, self._has_begun.set)
                if span.lap > latest + 1:
                    raise DataError(f"A mix cannot draw from {self._name}, which gave no sample in a whole pass.")
                latest = span.lap if len(rows) else latest
                mark = Mark(*span[:3], window.check, due.group, len(rows), content)
                if (was := self._mark) and (was[:3], was.group) == (mark[:3], mark.group):
                    if (was.rows, was.content) != (mark.rows, mark.content):
                        yield self._changed(was, "its current group of samples gives other rows")
                    else:
                        yield Group(mark, rows)  # Its skips have been counted.
                else:
                    yield Group(mark, rows, [Skip(one) for one in (*(() if due.group else window.skips), *skips)])
                if due.group == window.groups - 1:
                    self._room.release()
        finally:
            ahead.cancel()
            self._windows.leave(self._reading)

    async def _run_ahead(self) -> None:
        try:
            spans, mark, started = self._spans(), self._mark, count(1)
            following = await self._begin(spans)
            while following is not None:
                span, task = following
                window, first, asked = await asyncio.shield(task), 0, False
                if mark is not None and mark.after < mark.until:
                    first = mark.group
                    if first >= window.groups or window.check != mark.check.removeprefix(LOOSE):
                        await self._due.put(self._changed(mark, "its current window holds other samples"))
                        self._room.release()
                        first = window.groups
                for group in range(first, window.groups):
                    if next(started) > self._ahead:  # A worker must be free for the first batch.
                        await self._has_begun.wait()
                    await self._due.put(_Due(span, task, group, window.rows(group)))
                    # Not sooner, so as to hold up no first batch, and to hold two whole windows only briefly.
                    is_time = self._has_begun.is_set() and 2 * (group + 1) >= first + window.groups
                    if is_time and not asked and not self._room.locked():
                        following, asked = await self._begin(spans), True
                if first < window.groups:
                    await self._has_begun.wait()
                following, mark = following if asked else await self._begin(spans), None
            await self._due.put(None)
        except Exception as error:
            await self._due.put(error)

    async def _begin(self, spans: Iterator[_Span]) -> tuple[_Span, asyncio.Task[Window]] | None:
        await self._room.acquire()
        if (span := next(spans, None)) is None:
            return None
        return span, self._windows.get(self._reading, self._listing.facts, span.chunks)

    def _spans(self) -> Iterator[_Span]:
        reading, mark = self._reading, self._mark
        for number in count(mark.lap if mark else 0):
            lap, after = Lap(self._listing, reading.seed, reading.epoch, number, reading.shuffle), BEFORE_ALL
            if mark is not None:
                if mark.after < mark.until:
                    yield _Span(number, mark.after, mark.until, lap.chunks(mark.after, mark.until))
                after, mark = mark.until, None
            while (until := lap.window_end(after)) is not None:
                yield _Span(number, after, until, lap.chunks(after, until))
                after = until
            if not self._endless:
                return

    def _changed(self, mark: Mark, what: str) -> Notice:
        if not mark.check.startswith(LOOSE):
            raise StateError(
                f"{self._name} is not as it was when this place was reached: {what}. A shard has changed, or the code "
                "that reads it does not repeat itself. To go on after that part, load the state with strict=False."
            )
        return Notice(f"{self._name} has changed: {what}. The rest of it is left out, so that nothing repeats.", True)
