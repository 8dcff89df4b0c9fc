"""The dealing of a stream's draws to ranks, a step at a time. It looks one step ahead, so that ranks end together."""

from collections import deque
from collections.abc import AsyncGenerator
from itertools import islice
from typing import NamedTuple

from batchwire.wire.settings import Cursor
from batchwire_server.sampling.plan import Draws
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.streams.places import Place
from batchwire_server.sampling.streams.rows import Row
from batchwire_server.sampling.streams.steps import Step, budget_step, fixed_reach, fixed_step
from batchwire_server.sessions.streams.blocks import Block, Blocks

_REPEATS = 2**53  # Past every draw: where the positions begin that seed a batch which a rank repeats.


class Dealt(NamedTuple):
    """One step, as one rank sees it."""

    step: int
    consumed: int
    place: Place
    last: bool
    draws: Draws | None  # `None` where the last step has no batch for this rank.
    blocks: tuple[Block, ...]

    def rows(self) -> dict[int, Row]:
        assert self.draws is not None
        indices = self.draws.indices
        rows = (row for block in self.blocks for row in block.rows(indices[0], indices[-1] + 1))
        return dict(zip(indices, rows, strict=True))


class Dealer:
    """One rank's steps from a cursor. `step`, `consumed` and `place` are those after the latest."""

    def __init__(self, source: Blocks, settings: Resolved, cursor: Cursor, place: Place) -> None:
        self._source, self._settings, self._cut = source, settings, settings.cut
        self.step, self.consumed, self.place = cursor.step, cursor.consumed, place
        self._blocks: deque[Block] = deque()
        self._known, self._ended = cursor.consumed, cursor.finished
        self._ends: deque[int] = deque()  # Of the batches that are not yet dealt, within a token budget.

    async def steps(self) -> AsyncGenerator[Dealt]:
        if not self._ended and (block := await self._source.resumed(self.consumed)) is not None:
            self._add(block)
        while (step := await (self._fixed() if self._cut.max_tokens is None else self._within_budget())) is not None:
            draws = self._draws(step)
            # The last step also consumes what `drop_last` leaves out, so that no later cut brings it back.
            self._consume(self._known if step.last else step.bounds[-1])
            self.step += 1
            yield Dealt(self.step - 1, self.consumed, self.place, step.last, draws, tuple(self._blocks))
            while self._blocks and self._blocks[0].stop <= self.consumed:
                self._blocks.popleft()
        self._consume(self._known)

    def _consume(self, draws: int) -> None:
        if draws > self.consumed:
            self.consumed = draws
            self.place = next(block for block in self._blocks if draws <= block.stop).place(draws)

    def _draws(self, step: Step) -> Draws | None:
        rank, count = self._settings.rank, len(step.bounds) - 1
        if rank >= count and not self._settings.even_batches:
            return None
        start, stop = step.bounds[rank % count], step.bounds[rank % count + 1]
        consumed, repeated = self._known if step.last else step.bounds[-1], (stop - start) * (rank >= count)
        return Draws(self.step, _REPEATS + rank if repeated else start, consumed, list(range(start, stop)), repeated)

    async def _fixed(self) -> Step | None:
        while not self._ended and (missing := self.consumed + fixed_reach(self._cut) - self._known) > 0:
            await self._read(missing)
        return fixed_step(self.consumed, self._known, self._cut)

    async def _within_budget(self) -> Step | None:
        ranks = self._cut.world_size
        while not self._ended and len(self._ends) < 2 * ranks:
            await self._read(0)
        is_near_end = len(self._ends) < 2 * ranks
        if is_near_end:  # Batches may have been halved, so the rest is cut as it would be on resuming here.
            self._ends = deque(end for block in self._blocks for end in self._batch_ends(block))
        step = budget_step([self.consumed, *islice(self._ends, 2 * ranks)], self._cut)
        while step is not None and self._ends and self._ends[0] <= step.bounds[-1]:
            self._ends.popleft()
        return step

    async def _read(self, count: int) -> None:
        if self._cut.by_length:
            block = await self._source.by_length(self._known, self._known - self.consumed, self._cut)
        else:
            block = await self._source.plain(self._known, count)
        self._ended = block.stop == block.first
        if not self._ended:
            self._add(block)

    def _add(self, block: Block) -> None:
        self._blocks.append(block)
        self._known = block.stop
        if self._cut.max_tokens is not None:
            self._ends.extend(self._batch_ends(block))

    def _batch_ends(self, block: Block) -> list[int]:
        return block.batch_ends(self.consumed, self._cut)
