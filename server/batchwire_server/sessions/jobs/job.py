"""A training job: the loaders of all its processes, with its state and its recent history."""

import secrets
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

from batchwire.stats import FED_SHARE
from batchwire_server.sessions.jobs.problems import Problems
from batchwire_server.sessions.jobs.rank import Rank, Rates, State

HISTORY_POINTS = 60
_WORST_FIRST: tuple[State, ...] = ("failed", "lost", "training", "idle", "stopped", "finished")
_STEPS_APART = 2  # Ranks in lock step may be so far apart, where their loops fetch ahead.
_TRANSIT_SECONDS = 0.5  # That a report may take to arrive.

Slowness = Literal["failed", "lost", "behind", "waits"]


class Point(NamedTuple):
    """A moment in a job's history."""

    time: float
    samples_per_second: float
    wait_share: float  # Of the rank that waited most.


@dataclass(eq=False, slots=True)
class Job:
    """Its ranks are in the order in which they came."""

    name: str
    launch: Hashable  # What its processes have in common. `None` where there is only one.
    is_reported: bool
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    created: float = field(default_factory=time.time)
    ranks: dict[str, Rank] = field(default_factory=dict)  # By session.
    members: set[int] = field(default_factory=set)
    processes: list[str] = field(default_factory=list)  # That have reported.
    problems: Problems = field(default_factory=Problems)
    history: tuple[Point, ...] = ()
    past_skipped: int = 0  # By ranks that have been dropped.

    @property
    def heard(self) -> float:
        return max(rank.heard for rank in self.ranks.values())

    @property
    def skipped(self) -> int:
        return self.past_skipped + sum(rank.skipped for rank in self.ranks.values())

    def has_ended(self, now: float) -> bool:
        return all(rank.has_ended(now) for rank in self.ranks.values())

    def state(self, now: float) -> State:
        """That of its worst process, since the others cannot go on without it."""
        processes = defaultdict[str, list[Rank]](list)
        for rank in self.ranks.values():
            processes[rank.figures.process].append(rank)
        return min((_process_state(ranks, now) for ranks in processes.values()), key=_WORST_FIRST.index)

    def loaders(self) -> list[list[Rank]]:
        """The ranks of each loader. Processes that each read a whole dataset have a loader each."""
        seen, loaders = Counter[Hashable](), defaultdict[Hashable, list[Rank]](list)
        for rank in self.ranks.values():
            loader = rank.figures.dataset, rank.figures.world_size, rank.figures.number
            seen[loader, rank.figures.rank] += 1
            loaders[loader, seen[loader, rank.figures.rank]].append(rank)
        return [sorted(ranks, key=lambda rank: rank.figures.rank) for ranks in loaders.values()]

    def mark(self, now: float, every: float) -> None:
        """Adds a point to the history, if one is due."""
        if not self.history or time.time() - self.history[-1].time >= 0.9 * every:
            live = (rank for rank in self.ranks.values() if rank.state(now) == "training")
            if rates := [one for rank in live if (one := rank.rates(2))]:
                samples, waited = sum(one.samples for one in rates), max(one.waited for one in rates)
                self.history = (*self.history, Point(time.time(), samples, waited))[-HISTORY_POINTS:]


def _process_state(ranks: list[Rank], now: float) -> State:
    """A process that goes on with another loader has survived a failure. How it ended is how its last loop did."""
    states = [rank.state(now) for rank in ranks]
    if len(states) == 1 or "training" in states:
        return "training" if "training" in states else states[0]
    latest = max(rank.began for rank in ranks)
    if any(state == "failed" and rank.heard >= latest for rank, state in zip(ranks, states, strict=True)):
        return "failed"
    return "lost" if "lost" in states else max(ranks, key=lambda rank: rank.last_batch).state(now)


def slowest(ranks: list[Rank], now: float) -> tuple[Rank, Slowness] | None:
    """The rank that holds up the others. In lock step, a loader cannot tell which is slow unless it waits for data."""
    states = defaultdict[str, list[Rank]](list)
    for rank in ranks:
        states[rank.state(now)].append(rank)
    if len(states["lost"]) == len(ranks):
        return None  # A launcher kills the rest with the first, so the last reports do not say which that was.
    ending: Slowness
    for ending in ("failed", "lost"):
        if states[ending]:
            return min(states[ending], key=lambda rank: rank.heard), ending
    live = states["training"]
    if behind := _behind(live, ranks):
        return min(behind, key=lambda rank: rank.marks[-1].place), "behind"
    shares = {rank: (rank.rates() or Rates()).waited for rank in live} or {rank: rank.wait_share for rank in ranks}
    most = max(shares, key=shares.__getitem__)
    return (most, "waits") if shares[most] > FED_SHARE else None


def _behind(live: list[Rank], ranks: list[Rank]) -> list[Rank]:
    """Each report is of another moment, so a rank is only compared with where others had been before it reported."""
    marks = sorted((mark.heard, mark.place) for rank in ranks for mark in rank.marks if mark.place[1] > _STEPS_APART)
    times = [heard for heard, _ in marks]
    furthest = [(0, 0), *accumulate(((epoch, step - _STEPS_APART) for _, (epoch, step) in marks), max)]
    return [
        rank for rank in live if rank.marks[-1].place < furthest[bisect_right(times, rank.heard - _TRANSIT_SECONDS)]
    ]
