"""The order of a run whose weights or sources change on the way.

A schedule is known from the start. Any other change is written into the cursor's `sampler`, after the name of the
served sampler, as a history in JSON. So it lasts through later epochs and any checkpoint, and no server keeps it.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter

from batchwire.errors import StateError
from batchwire.wire.settings import MAX_COUNT
from batchwire_server.sampling.keys import Indices
from batchwire_server.sampling.laps import UNMIXED, Source
from batchwire_server.sampling.mixing import count_draws, find_draw, locate, near_runs
from batchwire_server.sampling.recipes import Recipe, can_draw, read_recipe
from batchwire_server.sampling.streams.facts import Schedule

AFTER = " after "


class Stretch(NamedTuple):
    """Consecutive draws under one schedule."""

    length: int
    schedule: Schedule
    sources: tuple[int, ...]  # The source that each of its weights is for.


@dataclass(frozen=True)
class History:
    """Where a run stood at the start of one epoch, and the draws in that epoch that came before the last change."""

    epoch: int
    draw: int  # The run's draws before this epoch.
    length: int  # Of this epoch.
    sources: tuple[Source, ...]  # Removed ones too, in case they come back.
    parts: tuple[int, ...]  # The source that each served part is.
    past: tuple[Stretch, ...] = ()


@dataclass(frozen=True)
class Run:
    """What is served, and what came before."""

    recipe: Recipe
    history: History

    @classmethod
    def begin(cls, recipe: Recipe) -> Self:
        sources = tuple(
            Source(recipe.names[part] if recipe.names else None, part if recipe.is_mix else UNMIXED, ((0, size),))
            for part, size in enumerate(recipe.sizes)
        )
        return cls(recipe, History(0, 0, recipe.epoch_size, sources, tuple(range(len(sources)))))

    def text(self, served: str) -> str:
        return served + AFTER + json.dumps(asdict(self.history), separators=(",", ":"))

    def at(self, epoch: int) -> "Run":
        """The same run, told from another epoch. One before the last change is as a new run would have it."""
        recipe, history = self.recipe, self.history
        if epoch == history.epoch:
            return self
        run = self if recipe.is_mix and epoch > history.epoch else self.begin(recipe)
        history = run.history
        draws = history.length + (epoch - history.epoch - 1) * recipe.epoch_size
        if history.draw + draws > MAX_COUNT:
            raise StateError(f"Epoch {epoch:,} begins past the last draw that a run can count, {MAX_COUNT:,}.")
        sources = tuple(replace(one, taken=taken) for one, taken in zip(history.sources, run.taken(draws), strict=True))
        return Run(recipe, History(epoch, history.draw + draws, recipe.epoch_size, sources, history.parts))

    def stretches(self, stop: int) -> Iterator[tuple[int, Stretch]]:
        """Those of the first `stop` draws from the epoch's start, each after the run's draw at which it begins."""
        history = self.history
        first, end = history.draw, history.draw + stop
        for stretch in (*history.past, Stretch(stop, self.recipe.schedule, history.parts)):
            if (length := min(stretch.length, end - first)) > 0:
                yield first, stretch._replace(length=length)
                first += length

    def taken(self, stop: int) -> list[int]:
        """The draws that each source has had by then."""
        taken = [source.taken for source in self.history.sources]
        for first, (length, schedule, sources) in self.stretches(stop):
            counts = zip(sources, count_draws(schedule, first), count_draws(schedule, first + length), strict=True)
            for source, before, after in counts:
                taken[source] += after - before
        return taken


class RunOrder:
    """One epoch of a run's draws, as indices into the served parts joined end to end."""

    def __init__(self, run: Run, seed: int, epoch: int) -> None:
        self._run, self._seed = run.at(epoch), seed
        self._starts = dict(zip(self._run.history.parts, accumulate(run.recipe.sizes, initial=0), strict=False))

    def __len__(self) -> int:
        return self._run.history.length

    def at(self, positions: Indices) -> Indices:
        located = np.empty((2, len(positions)), np.int64)
        for near, first in near_runs(positions):
            located[:, near] = self._locate(first, positions[near])
        # A removed source is only among the draws before the change, which a resumed run does not read.
        indices = positions % sum(self._run.recipe.sizes)
        for source, start in self._starts.items():
            if len(places := np.flatnonzero(located[0] == source)):
                samples = self._run.history.sources[source].read(
                    located[1, places], self._seed, self._run.recipe.shuffle
                )
                indices[places] = start + samples
        return indices

    def find(self, index: int, start: int) -> Iterator[int]:
        run, history = self._run, self._run.history
        source, offset = next(one for one in reversed(self._starts.items()) if one[1] <= index)
        for first, (length, schedule, sources) in run.stretches(len(self)):
            begin, stop = max(first - history.draw, start), first - history.draw + length
            if source not in sources or begin >= stop:
                continue
            part, taken, last = sources.index(source), run.taken(begin)[source], run.taken(stop)[source]
            dealt = count_draws(schedule, history.draw + begin)[part]
            for draw in history.sources[source].find(index - offset, taken, self._seed, run.recipe.shuffle):
                if draw >= last:
                    break
                yield find_draw(schedule, part, dealt + draw - taken) - history.draw

    def _locate(self, least: int, positions: Indices) -> Indices:
        """For these positions: the source of each, and the count of its draws before."""
        run, located = self._run, np.empty((2, len(positions)), np.int64)
        for first, stretch in run.stretches(int(positions.max()) + 1):
            start, stop = max(first - run.history.draw, least), first - run.history.draw + stretch.length
            if len(within := np.flatnonzero((positions >= start) & (positions < stop))):
                parts, counts = locate(stretch.schedule, run.history.draw + start, positions[within] - start)
                sources = np.array(stretch.sources)[parts]
                located[:, within] = sources, np.array(run.taken(start))[sources] + counts
        return located


@lru_cache(maxsize=64)
def read_run(text: str) -> Run | None:
    """From a cursor's `sampler`, or `None` where that is of another kind of order."""
    served, history = split_history(text)
    if (recipe := read_recipe(served)) is None:
        return None
    if not history:
        return Run.begin(recipe)
    try:
        run = Run(recipe, _adapter().validate_json(history))
        if _is_sound(run):
            return run
    except (ValueError, IndexError):
        pass
    raise StateError(f"This state is damaged: its sampler has no valid history, in {history:.200}")


def split_history(text: str) -> tuple[str, str]:
    """The served sampler's name, and any history. JSON escapes its quotes, so no source's name can hold the mark."""
    served, mark, rest = text.partition(AFTER + '{"epoch":')
    return served, mark.removeprefix(AFTER) + rest


@lru_cache
def _adapter() -> TypeAdapter[History]:
    return TypeAdapter(History)


def _is_sound(run: Run) -> bool:
    history, sources = run.history, run.history.sources
    counts = [history.epoch, history.draw, history.length, history.length - sum(one.length for one in history.past)]
    counts += [count for one in sources for count in (one.taken, *(number for pair in one.sizes for number in pair))]
    counts += [count for one in history.past for count in (one.length, *one.sources)]
    return (
        all(0 <= count <= MAX_COUNT for count in (*counts, *history.parts))
        and all(one.sizes[0][0] == 0 for one in sources)
        and all(0 < a[1] < b[1] and max(a[0], 1) <= b[0] for one in sources for a, b in pairwise(one.sizes))
        and len(set(history.parts)) == len(history.parts)
        and tuple(sources[part].size for part in history.parts) == run.recipe.sizes
        and all(can_draw(one.schedule, tuple(sources[at].size for at in one.sources)) for one in history.past)
        and all(one.schedule[0][0] == 0 for one in history.past)
    )
