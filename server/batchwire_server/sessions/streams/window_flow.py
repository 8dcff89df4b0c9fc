"""One rank's way through an epoch of shards, or of a mix with a streamed part."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from batchwire.errors import DataError
from batchwire.wire.messages import Notice, Places
from batchwire.wire.settings import Cursor
from batchwire_server.ipc.jobs import MAX_BAD_RUN, MakeBatches, Preview
from batchwire_server.sampling.plan import Draws
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.streams.places import Place
from batchwire_server.sessions.encodings import WantsPalette, never
from batchwire_server.sessions.read_ahead import ReadAhead
from batchwire_server.sessions.steps import Steps
from batchwire_server.sessions.streams.blocks import Blocks, Tell
from batchwire_server.sessions.streams.dealer import Dealer, Dealt
from batchwire_server.sessions.streams.flow import Sent, Skip

_NOTICE_SECONDS = 5
_TURN_SECONDS = 0.005  # Steps that are ready at once are dealt for this long before other streams get a turn.
_SUBSTITUTES = list(range(-1, -9, -1))  # The stream's first samples, which every worker can read by itself.

MakeReadAhead = Callable[[Steps, Sequence[str], Preview | None, WantsPalette], ReadAhead]


class _Upcoming:
    """The steps that have been dealt and not yet sent. A task keeps as many ready as the read-ahead can use."""

    def __init__(self, steps: AsyncGenerator[Dealt], stop: int, check_size: Callable[[int], None]) -> None:
        self._steps, self._stop, self._check_size = steps, stop, check_size
        self.dealt: dict[int, Dealt] = {}
        self._ready: deque[Draws] = deque()
        self._wanted, self._arrived = asyncio.Event(), asyncio.Event()
        self._error: Exception | None = None
        self._is_over = self.has_ended = False

    @property
    def left(self) -> int:
        return len(self._ready)

    def take(self, count: int) -> list[Draws]:
        self._wanted.set()
        return [self._ready.popleft() for _ in range(count)]

    def job(self, prototype: MakeBatches, batches: list[Draws]) -> MakeBatches:
        rows = {index: row for draws in batches for index, row in self.dealt[draws.step].rows().items()}
        return replace(prototype, batches=batches, rows=rows)

    def substitutes(self, draws: Draws) -> list[int]:
        return _SUBSTITUTES

    async def more(self) -> bool:
        if not self._ready and not self._is_over:
            self._arrived.clear()
            await self._arrived.wait()
            return True
        if not self._ready and self._error is not None:
            raise self._error
        return bool(self._ready)

    async def keep_ready(self, ahead: ReadAhead) -> None:
        try:
            async for dealt in self._steps:
                if dealt.draws is not None:
                    self._check_size(len(dealt.draws.indices))
                    self.dealt[dealt.step] = dealt
                    if not self._ready:
                        asyncio.get_running_loop().call_soon(ahead.fill)
                    self._ready.append(dealt.draws)
                    self._arrived.set()
                if dealt.step + 1 >= self._stop and not dealt.last:
                    return
                while len(self._ready) >= ahead.appetite:
                    self._wanted.clear()
                    await self._wanted.wait()
            self.has_ended = True
        except Exception as error:
            self._error = error
        finally:
            self._is_over = True
            self._arrived.set()


class WindowFlow:
    """The `Flow` of shards and mixes."""

    def __init__(
        self,
        settings: Resolved,
        cursor: Cursor,
        blocks: Callable[[Place, Tell], Blocks],
        read_ahead: MakeReadAhead,
        check_size: Callable[[int], None],
    ) -> None:
        self.cursor = cursor
        self.end: Cursor | None = None
        self._settings, self._blocks, self._read_ahead, self._check_size = settings, blocks, read_ahead, check_size
        self._place = Place.read(cursor.place or "")
        self._told: deque[Notice | Skip] = deque()

    async def results(
        self,
        start: int,
        stop: int,
        encodings: Sequence[str],
        preview: Preview | None = None,
        palette: WantsPalette = never,
    ) -> AsyncGenerator[Sent | Notice | Skip]:
        if start >= stop:
            return
        blocks = self._blocks(self._place, self._told.append)
        dealer = Dealer(blocks, self._settings, self.cursor, self._place)
        try:
            async with aclosing(dealer.steps()) as steps:
                async for notice in self._skip(steps, dealer, start):
                    yield notice
                upcoming = _Upcoming(steps, stop, self._check_size)
                ahead = self._read_ahead(upcoming, encodings, preview, palette)
                async with aclosing(self._send(upcoming, ahead)) as items:
                    async for item in items:
                        yield item
            if upcoming.has_ended:
                ending = {"step": dealer.step, "consumed": dealer.consumed, "draws": dealer.consumed}
                self.end = replace(self.cursor, **ending, place=dealer.place.text())  # type: ignore[arg-type]
        finally:
            await blocks.close()

    async def _skip(self, steps: AsyncGenerator[Dealt], dealer: Dealer, start: int) -> AsyncGenerator[Notice]:
        told = turn = time.monotonic()
        while dealer.step < start and await anext(steps, None) is not None:
            if (now := time.monotonic()) > turn + _TURN_SECONDS:
                await asyncio.sleep(0)
                turn = now
            if now > told + _NOTICE_SECONDS:
                told = now
                yield Notice(f"Reading up to step {start:,}: {dealer.step:,} are passed.")

    async def _send(self, upcoming: _Upcoming, ahead: ReadAhead) -> AsyncGenerator[Sent | Notice | Skip]:
        dealing, bad_run = asyncio.create_task(upcoming.keep_ready(ahead)), 0
        try:
            async with aclosing(ahead.results()) as results:
                async for result, payload in results:
                    for item in self._news():
                        yield item
                    first = next(iter(upcoming.dealt))
                    sent = [upcoming.dealt[step] for step in range(first, first + result.count)]
                    drawn = sum(len(one.draws.indices) for one in sent if one.draws)
                    if (bad_run := bad_run + drawn if len(result.skipped) == drawn else 0) > MAX_BAD_RUN:
                        index, reason = result.skipped[-1]
                        raise DataError(f"{bad_run:,} samples in a row cannot be loaded. Sample {index} {reason}")
                    yield Sent(Places(first, [one.place.text() for one in sent], sent[-1].last), result, payload)
                    for one in sent:  # Only now, since a payload that is taken back needs its rows again.
                        del upcoming.dealt[one.step]
            for item in self._news():
                yield item
        finally:
            dealing.cancel()
            await asyncio.wait([dealing])

    def _news(self) -> Iterator[Notice | Skip]:
        while self._told:
            yield self._told.popleft()
