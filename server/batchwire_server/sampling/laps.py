"""The endless order of one source, in laps that each hold every sample once, also where it has grown on the way.

Checkpoints rest on this arithmetic, so none of it may change.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple, Self

import numpy as np

from batchwire_server.sampling.keys import Indices, derive_key
from batchwire_server.sampling.permutation import Permutation, find_in_laps, read_laps

UNMIXED = -1  # The number of a source that began as a dataset by itself. Its laps are that dataset's epochs.


class _Era(NamedTuple):
    """The draws of a source while it has one size."""

    since: int
    size: int
    lap: int  # The one that was under way, or had just ended, at `since`.
    lap_start: int


@dataclass(frozen=True)
class Source:
    """A source and its place."""

    name: str | None  # The first release's states name none.
    number: int  # Keys its shuffles.
    sizes: tuple[tuple[int, int], ...]  # Each size that it has had, after the count of its draws until then.
    taken: int = 0

    @property
    def size(self) -> int:
        return self.sizes[-1][1]

    def grown(self, size: int, taken: int) -> Self:
        """With samples added at its end after `taken` draws. They join what is left of the lap."""
        if size == self.size:
            return self
        return replace(self, sizes=(*self.sizes, (taken, size)) if taken else ((0, size),))

    def seen(self, taken: int) -> int:
        """How many samples of the unfinished lap are among its first `taken` draws."""
        *_, era = self._eras()
        return (taken - era.lap_start) % max(1, era.size)

    def read(self, draws: Indices, seed: int, shuffle: bool) -> Indices:
        """The sample of each of these draws, which are counted from the source's first."""
        eras, draws = list(self._eras()), draws.copy()
        samples = np.full(len(draws), -1)
        for number, era in reversed(list(enumerate(eras))):
            end = era.lap_start + era.size if number else 0
            later = (samples < 0) & (draws >= end)
            samples[later] = self._laps(draws[later] - end, era.size, era.lap + bool(number), seed, shuffle)
            if len(joined := np.flatnonzero((samples < 0) & (draws >= era.since))):
                if shuffle:
                    draws[joined] = era.since + self._rest(era, number, seed).at(draws[joined] - era.since)
                # The others are now draws that were still to come under the size before.
                added = joined[draws[joined] - era.lap_start >= eras[number - 1].size]
                samples[added] = draws[added] - era.lap_start
        return samples

    def find(self, sample: int, start: int, seed: int, shuffle: bool) -> Iterator[int]:
        """The inverse of `read`: the draws of a sample from `start` on, in rising order and without end."""
        return self._find(list(self._eras()), sample, start, seed, shuffle)

    def _find(self, eras: list[_Era], sample: int, start: int, seed: int, shuffle: bool) -> Iterator[int]:
        *earlier, era = eras
        end = era.lap_start + era.size if earlier else 0
        if start < end:
            # The lap that was under way would have ended here, and the added samples come after that.
            old_end = era.lap_start + earlier[-1].size
            old = self._find(earlier, sample, min(start, era.since), seed, shuffle)
            is_added = earlier[-1].size <= sample < era.size
            for draw in [era.lap_start + sample] if is_added else takewhile(lambda one: one < old_end, old):
                if shuffle and draw >= era.since:
                    rest = self._rest(era, len(earlier), seed)
                    draw = era.since + int(rest.positions_of(np.array([draw - era.since]))[0])
                if draw >= start:
                    yield draw
        key = partial(self._key, seed, era.lap + bool(earlier)) if shuffle else None
        yield from (end + draw for draw in find_in_laps(era.size, key, sample, max(0, start - end)))

    def _laps(self, positions: Indices, size: int, first: int, seed: int, shuffle: bool) -> Indices:
        return read_laps(size, partial(self._key, seed, first), positions) if shuffle else positions % size

    def _key(self, seed: int, first: int, lap: int) -> int:
        if self.number == UNMIXED:
            return derive_key("lap", derive_key("order", seed, first + lap), 0)
        return derive_key("mix", seed, self.number, first + lap)

    def _rest(self, era: _Era, number: int, seed: int) -> Permutation:
        """The shuffle of what was left of a lap with the samples that were added."""
        return Permutation(era.lap_start + era.size - era.since, derive_key("grown", seed, self.number, number))

    def _eras(self) -> Iterator[_Era]:
        yield (era := _Era(0, self.sizes[0][1], 0, 0))
        for since, size in self.sizes[1:]:
            laps = (since - 1 - era.lap_start) // era.size
            yield (era := _Era(since, size, era.lap + laps, era.lap_start + laps * era.size))
