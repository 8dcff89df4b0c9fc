"""A stream's draws, a block at a time: rows taken from each part's feed, by weight, and perhaps sorted by length."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from batchwire.errors import StateError
from batchwire.wire.messages import Notice
from batchwire.wire.settings import Batching
from batchwire_server.sampling import by_length
from batchwire_server.sampling.keys import Indices, derive_key, digest
from batchwire_server.sampling.mixing import deal
from batchwire_server.sampling.streams.facts import Schedule
from batchwire_server.sampling.streams.places import LOOSE, MOST_IN_BLOCK, Place, Position, Sorted
from batchwire_server.sampling.streams.rows import Row, RowSource, bounds_of, gather
from batchwire_server.sampling.streams.steps import arrange
from batchwire_server.sessions.streams.flow import Feed, Group, Skip

# A sorted block has this many steps, or fewer where those would be very many draws. Checkpoints rest on all three.
_SORTED_STEPS = 64
_SORTED_DRAWS = 2**17
_BUDGET_DRAWS = 128  # For each rank: the draws that are added at a time, until a token budget's steps are filled.

Measure = Callable[[str, RowSource], Awaitable[Indices]]  # The padded length of each of a part's rows.
Tell = Callable[[Notice | Skip], None]


class _Run(NamedTuple):
    """Consecutive rows of one group."""

    part: str
    group: Group
    start: int
    stop: int


class Tap:
    """One part's rows, from a position. Its feed is opened at the first draw, which at weight 0 never comes."""

    def __init__(self, part: str, open_feed: Callable[[Any], Feed], position: Position, tell: Tell) -> None:
        self._part, self._open_feed, self._tell = part, open_feed, tell
        self.position = position
        self._feed: Feed | None = None
        self._group: Group | None = None
        self._row = position.row

    async def take(self, count: int) -> list[_Run]:
        """Fewer only at the end."""
        runs = []
        while count:
            if self._group is not None and self._row < len(self._group.rows):
                stop = min(self._row + count, len(self._group.rows))
                runs.append(_Run(self._part, self._group, self._row, stop))
                count, self._row, self.position = count - (stop - self._row), stop, Position(self._group.mark, stop)
                continue
            self._feed = self._feed or self._open_feed(self.position.mark)
            if (item := await anext(self._feed, None)) is None:
                break
            if isinstance(item, Notice):
                self._tell(item)
                if item.warning and self._group is None:  # The feed does not begin at the mark after all.
                    self._row = 0
                continue
            self._row -= 0 if self._group is None else len(self._group.rows)
            self._group = item
            for skip in item.skips:
                self._tell(skip)
        return runs

    async def move_to(self, position: Position) -> None:
        await self.close()
        self.position, self._feed, self._group, self._row = position, None, None, position.row

    async def close(self) -> None:
        if self._feed is not None:
            await self._feed.aclose()


@dataclass(eq=False)
class Block:
    """Consecutive draws. Draw `first + i` is row `order[i]` of the runs end to end."""

    first: int
    runs: list[_Run]
    order: Indices
    before: dict[str, Position]
    after: dict[str, Position]
    sorting: Sorted | None = None
    lengths: Indices = field(default_factory=lambda: np.zeros(0, np.int64))  # Of each draw, where it is sorted.
    bounds: Indices | None = None  # Of the batches that it was sorted into.

    def __post_init__(self) -> None:
        self.stop = self.first + len(self.order)
        self._firsts = bounds_of(run.stop - run.start for run in self.runs)
        self._shifts = np.array([run.start for run in self.runs], np.int64) - self._firsts[:-1]

    def rows(self, start: int, stop: int) -> list[Row]:
        numbers = self.order[max(0, start - self.first) : max(0, stop - self.first)]
        runs = np.searchsorted(self._firsts, numbers, side="right") - 1
        rows = gather([run.group.rows for run in self.runs], runs, numbers + self._shifts[runs])
        return [(self.runs[run].part, row) for run, row in zip(runs.tolist(), rows, strict=True)]

    def place(self, consumed: int) -> Place:
        """Once the draws before this one are consumed, of which the last is in this block."""
        if consumed == self.stop:
            return Place(self.after)
        if self.sorting is not None:
            return Place(self.before, self.sorting)
        runs = np.searchsorted(self._firsts, self.order[: consumed - self.first], side="right") - 1
        taken = zip(self.runs, np.bincount(runs).tolist(), strict=False)
        return Place(self.before | {run.part: Position(run.group.mark, run.start + n) for run, n in taken if n})

    def batch_ends(self, start: int, cut: Batching) -> list[int]:
        """Within a token budget, of the batches from a draw on."""
        assert self.sorting is not None and cut.max_tokens is not None
        if self.bounds is not None and self.sorting.origin == cut:
            return [end for end in (self.first + self.bounds[1:]).tolist() if end > start]
        lengths = self.lengths[(skipped := max(0, start - self.first)) :]
        by_length.check_budget(np.arange(self.first + skipped, self.stop), lengths, cut.max_tokens)
        ends: list[int] = (self.first + skipped + by_length.greedy_bounds(lengths, cut)[1:]).tolist()
        return ends


class Blocks:
    """The maker of one epoch's blocks. `schedule` is `None` for one part that ends, and `key` seeds the sorting."""

    def __init__(
        self,
        feeds: Mapping[str, Callable[[Any], Feed]],
        schedule: Schedule | None,
        place: Place,
        key: int,
        measure: Measure,
        tell: Tell,
    ) -> None:
        self._taps = {name: Tap(name, feed, place.at.get(name, Position()), tell) for name, feed in feeds.items()}
        self._schedule, self._place, self._key, self._measure, self._tell = schedule, place, key, measure, tell

    async def close(self) -> None:
        for tap in self._taps.values():
            await tap.close()

    async def resumed(self, consumed: int) -> Block | None:
        """The sorted block that the place lies in, if any."""
        if (was := self._place.block) is None:
            return None
        if not (was.counts.keys() <= self._taps.keys() and 0 < consumed - was.first < sum(was.counts.values())):
            raise StateError("This state is damaged: its place is not that of its draws.")
        before = self._positions()
        runs = [run for name in sorted(was.counts) for run in await self._taps[name].take(was.counts[name])]
        block = await self._sorted(was.first, runs, before, was.lead, was.origin)
        if block.sorting is not None and _outline(block.sorting) == _outline(was):
            return block
        if not was.check.startswith(LOOSE):
            raise StateError(
                "The samples that were being sorted by length are not as they were when this place was reached. "
                "To go on after them, load the state with strict=False."
            )
        for name, position in was.ends.items():
            await self._taps[name].move_to(position)
        left = was.first + sum(was.counts.values()) - consumed
        self._tell(Notice(f"{left:,} samples that were sorted by length are left out, since some have changed.", True))
        return None

    async def plain(self, first: int, count: int) -> Block:
        """Shorter than `count` only at the end."""
        before = self._positions()
        runs, order = await self._take(first, count)
        return Block(first, runs, order, before, self._positions())

    async def by_length(self, first: int, pending: int, cut: Batching) -> Block:
        """Empty at the end. `pending` draws of the blocks before it are yet to be dealt."""
        before, per_step = self._positions(), (cut.batch_size or _SORTED_DRAWS) * cut.world_size
        most = min(per_step * max(1, min(_SORTED_STEPS, _SORTED_DRAWS // per_step)), MOST_IN_BLOCK // 2)
        if cut.max_tokens is None:
            lead = -pending % per_step
            return await self._sorted(first, (await self._take(first, lead + most))[0], before, lead, cut)
        runs: list[_Run] = []
        taken = tokens = 0
        while tokens < _SORTED_STEPS * cut.max_tokens * cut.world_size and taken < most:
            more, order = await self._take(first + taken, min(_BUDGET_DRAWS * cut.world_size, most - taken))
            if not more:
                break
            by_length.check_budget(
                first + taken + np.arange(len(order)), lengths := (await self._lengths(more))[order], cut.max_tokens
            )
            runs, taken, tokens = runs + more, taken + len(order), tokens + int(lengths.sum())
        return await self._sorted(first, runs, before, 0, cut)

    async def _take(self, first: int, count: int) -> tuple[list[_Run], Indices]:
        """The runs, part after part, and the order in which they are drawn."""
        if self._schedule is None:
            runs = await self._taps[""].take(count)
            return runs, np.arange(sum(run.stop - run.start for run in runs))
        parts = deal(self._schedule, first, first + count)
        counts = zip(self._taps.values(), np.bincount(parts).tolist(), strict=False)
        order = np.empty(count, np.int64)
        order[np.argsort(parts, kind="stable")] = np.arange(count)
        return [run for tap, taken in counts for run in await tap.take(taken)], order

    async def _sorted(
        self, first: int, runs: list[_Run], before: dict[str, Position], lead: int, cut: Batching
    ) -> Block:
        runs = sorted(runs, key=lambda run: run.part)  # So that the counts alone give the block, whatever the weights.
        counts: dict[str, int] = {}
        for run in runs:
            counts[run.part] = counts.get(run.part, 0) + run.stop - run.start
        lengths = await self._lengths(runs)
        if not len(lengths):
            return Block(first, [], lengths, before, before)
        order, bounds = arrange(lengths, cut, lead, derive_key("block", self._key, first), len(counts) > 1)
        after = self._positions()
        sorting = Sorted(first, counts, {name: after[name] for name in counts}, lead, digest(lengths.tobytes()), cut)
        return Block(first, runs, order, before, after, sorting, lengths[order], bounds)

    async def _lengths(self, runs: list[_Run]) -> Indices:
        lengths = [(await self._measure(run.part, run.group.rows))[run.start : run.stop] for run in runs]
        return np.concatenate([np.zeros(0, np.int64), *lengths])

    def _positions(self) -> dict[str, Position]:
        """A part that has left the mix keeps its own, in case it comes back."""
        return self._place.at | {
            name: tap.position for name, tap in self._taps.items() if tap.position.mark is not None
        }


def _outline(block: Sorted) -> str:
    """What shows two blocks to hold the same rows."""
    return Place({}, block).text().replace(LOOSE, "")
