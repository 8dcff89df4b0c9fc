"""The steps, ranks and rows that hold a sample.

The plan gives them, unless bad samples are skipped. Those move the later rows up, and a batch of only bad samples
takes the next good draw. So there the batches are made, and their rows are read.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from batchwire.errors import DataError
from batchwire_server.sampling.pieces import check_wanted
from batchwire_server.sampling.plan import Holder, Plan
from batchwire_server.sessions.lookup.search import MOST_FOUND, find_draws
from batchwire_server.sessions.planning.threads import in_thread

MOST_MADE = 16  # Batches that are made for one answer.

MakeBatch = Callable[[int, int], Awaitable[bytes]]  # From a step and a rank to that batch's JSON.


class Row(NamedTuple):
    """A place of the sample."""

    step: int
    rank: int
    row: int
    unchecked: bool = False  # It is the plan's row, in a batch that may have skipped samples.


@dataclass
class Whereabouts:
    """What became of a sample's draws."""

    rows: list[Row] = field(default_factory=list)
    skipped: list[tuple[int, int]] = field(default_factory=list)  # The steps and ranks that could not load it.
    dropped: int = 0  # By `drop_last`.
    rest: int | None = None  # The draw at which the search stopped, unless it came to the end.


async def find_steps(plan: Plan, index: int, start: int = 0, make: MakeBatch | None = None) -> Whereabouts:
    """On all ranks, from the draw `start` on. `make` is for a dataset that skips bad samples."""
    positions, rest = await find_draws(plan.epoch.order, index, max(start, plan.cursor.cut_draw))
    holders = await in_thread(len(positions), _holders, plan, positions)
    found = Whereabouts(
        dropped=holders.count(None), rest=positions[len(holders)] if positions[len(holders) :] else rest
    )
    planned: dict[tuple[int, int], list[int]] = {}
    for position, holder in zip(positions, holders, strict=False):
        for taker in holder.takers if holder else ():
            planned.setdefault(taker, []).append(position - (holder.first if holder else 0))
    if make is None:
        found.rows = [Row(*taker, row) for taker, rows in sorted(planned.items()) for row in rows]
        return found
    batches = _Batches(make)
    for taker in sorted(planned):
        await batches.get(taker)
    for holder in holders:
        await _look_back(plan, index, holder, batches)
    for taker in sorted(planned | batches.made):
        if (made := batches.made.get(taker)) is None:
            found.rows += [Row(*taker, row, unchecked=True) for row in planned.get(taker, [])]
        elif taker in planned or made.has_substitute:
            found.rows += [Row(*taker, row) for row, one in enumerate(made.indices) if one == index]
            found.skipped += [taker] * (index in made.skipped)
    return found


def _holders(plan: Plan, positions: list[int]) -> list[Holder | None]:
    """Of the first positions. It stops at `MOST_FOUND` places, since thousands of ranks may repeat one batch."""
    holders, places = [], 0
    for position in positions:
        check_wanted()
        holders.append(holder := plan.holder(position))
        if (places := places + (len(holder.takers) if holder else 0)) >= MOST_FOUND:
            break
    return holders


class _Made(NamedTuple):
    """The samples of a real batch."""

    indices: list[int]
    skipped: list[int]
    repeated: int

    @property
    def has_substitute(self) -> bool:
        return bool(self.skipped and self.repeated)


class _Batches:
    """The batches that have been made for one answer, by step and rank. `None` stands for one that failed."""

    def __init__(self, make: MakeBatch) -> None:
        self._make = make
        self.made: dict[tuple[int, int], _Made | None] = {}

    async def get(self, taker: tuple[int, int]) -> _Made | None:
        if taker not in self.made and len(self.made) < MOST_MADE:
            try:
                document = await asyncio.to_thread(json.loads, await self._make(*taker))
                self.made[taker] = _Made(*(document[key] for key in _Made._fields))
            except DataError:
                self.made[taker] = None
        return self.made.get(taker)


async def _look_back(plan: Plan, index: int, holder: Holder | None, batches: _Batches) -> None:
    """Makes the batches before a draw that may have taken it as their substitute. `None` is a dropped draw's holder."""
    first, end = plan.cursor.cut_draw, plan.batched_draws
    for _ in range(MOST_MADE if first < end else 0):
        if holder is not None:
            made = await batches.get(holder.takers[0])
            if made is None or made.indices[:1] != [index]:
                return
        # The last batch looks for its substitute at the epoch's start.
        holder = plan.holder((end if holder is None or holder.first == first else holder.first) - 1)
        assert holder is not None
        if (made := await batches.get(holder.takers[0])) is None or not made.has_substitute:
            return
        for repeating in holder.takers[1:]:
            await batches.get(repeating)
