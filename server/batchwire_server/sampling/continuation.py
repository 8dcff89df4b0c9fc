"""The history with which a run goes on in changed weights or sources, and the words that say what changed."""

from collections.abc import Iterator
from dataclasses import replace

from batchwire.errors import StateError
from batchwire_server.sampling.laps import Source
from batchwire_server.sampling.matching import Matching, Part
from batchwire_server.sampling.recipes import Recipe
from batchwire_server.sampling.runs import History, Run, Stretch


def earlier_parts(run: Run) -> list[Part]:
    return [Part(run.history.sources[number].name, run.history.sources[number].size) for number in run.history.parts]


def served_parts(recipe: Recipe) -> list[Part]:
    return [Part(recipe.names[part] if recipe.names else None, size) for part, size in enumerate(recipe.sizes)]


class Continuation:
    """A run that has had `stop` draws of its history's epoch, and then follows `recipe`.

    Args:
        matching: The part of `recipe` that each of the run's parts is.
        packed: For each part of `recipe`, whether its samples are packed rows.
        ends: The epoch ends at `stop`, whatever `recipe` says.
    """

    def __init__(
        self, run: Run, recipe: Recipe, matching: Matching, packed: tuple[bool, ...], stop: int, ends: bool
    ) -> None:
        self._old, self._recipe, self._stop, self._ends = run, recipe, stop, ends
        self._sources, self._taken = list(run.history.sources), run.taken(stop)
        self._seen = [source.seen(taken) for source, taken in zip(self._sources, self._taken, strict=True)]
        self._heirs = {part: run.history.parts[at] for at, part in enumerate(matching) if part is not None}
        self._removed = [source for source in run.history.parts if source not in self._heirs.values()]
        self.changes = [f"{self._call(source)} is no longer in the mix" for source in self._removed]
        parts = tuple(self._place(part, one, packed[part]) for part, one in enumerate(served_parts(recipe)))
        self.changes += self._settings(matching)
        if ends and not recipe.is_mix and 0 in self._heirs and (seen := self._seen[self._heirs[0]]):
            self.changes.append(f"the next epoch is a whole pass, so the {seen:,} samples of this lap will repeat")
        self.run = Run(recipe, self._history(parts))

    @property
    def is_needed(self) -> bool:
        """Whether the order differs from a new run's. A plain pass that begins with the epoch owes nothing."""
        was = self._heirs.get(0)
        return self._recipe.is_mix or self._stop > 0 or (was is not None and self._seen[was] > 0)

    def _place(self, part: int, served: Part, is_packed: bool) -> int:
        """The source that a part goes on as."""
        number = self._heirs[part] if part in self._heirs else self._returning(served)
        if number is None:
            return self._add(served, is_new=True)
        source, taken, seen = self._sources[number], self._taken[number], self._seen[number]
        name = "the dataset" if served.name is None else repr(served.name)
        if served.size < source.size and seen and not is_packed:
            raise StateError(
                f"{name.capitalize() if served.name is None else name} had {source.size:,} samples and has "
                f"{served.size:,}, so it is not known which are the {seen:,} that this lap has drawn. {self._advice()}"
            )
        if served.size < source.size or (served.size > source.size and is_packed):
            repeats = f", so the documents in the {seen:,} rows that its last lap had drawn will repeat" * bool(seen)
            unit = "packed rows" if is_packed else "samples"
            self.changes.append(f"{name} had {source.size:,} {unit} and has {served.size:,}. It begins anew{repeats}")
            return self._add(served, is_new=False)
        if served.size > source.size:
            self.changes.append(
                f"{name} has grown from {source.size:,} to {served.size:,} samples"
                + f". The first {source.size:,} are taken to be the earlier ones: if any has moved, the {seen:,} that "
                "this lap has drawn may repeat" * bool(seen)
            )
        if source.name not in (None, served.name) and served.name is not None:
            self.changes.append(f"{name} goes on from the place of {source.name!r}")
        grown = source.grown(served.size, max(taken, source.sizes[-1][0]))
        self._sources[number] = replace(grown, name=served.name or source.name)
        return number

    def _returning(self, served: Part) -> int | None:
        for number, source in reversed(list(enumerate(self._old.history.sources))):
            if served.name is not None and source.name == served.name and number not in self._old.history.parts:
                self.changes.append(f"{served.name!r} is back in the mix, and goes on from its place")
                return number
        return None

    def _add(self, served: Part, is_new: bool) -> int:
        if is_new:
            name = "the dataset" if served.name is None else repr(served.name)
            doubts = [
                f". If it holds {self._call(number)}, the {self._seen[number]:,} samples that its last lap had drawn "
                "will repeat"
                for number, source in enumerate(self._old.history.sources)
                if self._seen[number]
                and source.size <= served.size
                and (number in self._removed or (source.name is None and number not in self._old.history.parts))
            ]
            self.changes.append(f"{name} is new, with {served.size:,} samples{''.join(doubts)}")
        number = max(source.number for source in self._sources) + 1
        self._sources.append(Source(served.name, number, ((0, served.size),)))
        return len(self._sources) - 1

    def _history(self, parts: tuple[int, ...]) -> History:
        past: list[Stretch] = []
        for first, stretch in self._old.stretches(self._stop):
            used = tuple(entry for entry in stretch.schedule if entry[0] < first + stretch.length)
            length = past.pop().length if past and past[-1][1:] == (used, stretch.sources) else 0
            past.append(Stretch(length + stretch.length, used, stretch.sources))
        length = self._stop
        if not self._ends and self._recipe.is_mix:
            length = max(length, self._recipe.epoch_size)
        elif not self._ends:  # A plain pass ends with its lap.
            source = self._sources[parts[0]]
            length += source.size - (source.seen(self._taken[parts[0]]) if parts[0] < len(self._taken) else 0)
        return replace(self._old.history, length=length, sources=tuple(self._sources), parts=parts, past=tuple(past))

    def _settings(self, matching: Matching) -> Iterator[str]:
        old, new = self._old.recipe, self._recipe
        if not (old.is_mix or new.is_mix):
            return
        names = [
            one.name or (new.names[part] if part is not None and new.names else f"part {at + 1}")
            for at, (one, part) in enumerate(zip(earlier_parts(self._old), matching, strict=True))
        ]
        if (before := _weights(old, names)) != (now := _weights(new, list(new.names))):
            yield f"the weights were {before}, and are {now}"
        if old.epoch_size != new.epoch_size:
            yield f"an epoch had {old.epoch_size:,} draws, and has {new.epoch_size:,}"

    def _call(self, number: int) -> str:
        source = self._old.history.sources[number]
        return f"the source of {source.size:,} samples" if source.name is None else repr(source.name)

    def _advice(self) -> str:
        if self._recipe.is_mix and self._old.history.sources[0].name is not None:
            return "Give the part another name to read it from its start."
        if self._recipe.is_mix:
            return "To replace a part, add the new one and give the old one the weight 0."
        return f"To go on from the next epoch, call set_epoch({self._old.history.epoch + 1}) and load no state."


def _weights(recipe: Recipe, names: list[str]) -> str:
    if not recipe.is_mix:
        return "none"
    return "; ".join(
        ", ".join(f"{name}={weight:g}" for name, weight in zip(names, weights, strict=True))
        + f" from draw {draw:,}" * bool(draw)
        for draw, weights in recipe.schedule
    )
