"""The order of a weighted mix.

Draws are numbered across epochs, as `epoch * epoch_size + position`. A binary tree deals them to the parts: each fork
sends its left side the nearest whole number to that side's share of the draws so far. So a range of draws at a fork is
a range at each side, and a part knows how many draws it has had without replaying any.

Checkpoints rest on this arithmetic, down to the rounding and the ties, so none of it may change.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from itertools import accumulate, takewhile

import numpy as np

from batchwire.errors import SettingsError
from batchwire_server.sampling.keys import Indices, derive_key
from batchwire_server.sampling.permutation import find_in_laps, read_laps
from batchwire_server.sampling.streams.facts import Schedule

# Weights become integers with about this sum at most, so that int64 holds a weight times an offset of `_SPAN`.
_RESOLUTION = 1 << 30
_SPAN = 1 << 32


@dataclass(frozen=True)
class _Fork:
    """A node of the tree that deals draws to the parts."""

    left: "_Fork | int"
    right: "_Fork | int"
    left_weight: int
    weight: int


class MixOrder:
    """One epoch of draws, as indices into the parts joined end to end. A part of weight 0 is never drawn."""

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float], epoch_size: int, *, seed: int, epoch: int, shuffle: bool
    ) -> None:
        if len(sizes) != len(weights) or not any(weights) or not all(0 <= weight < math.inf for weight in weights):
            raise SettingsError(f"A mix of {len(sizes)} parts needs as many weights of 0 or more, not {list(weights)}.")
        if any(weight and not size for size, weight in zip(sizes, weights, strict=True)):
            raise SettingsError(f"A mix cannot draw from an empty part, and the sizes are {list(sizes)}.")
        self._sizes = [int(size) for size in sizes]
        self._starts = [0, *accumulate(self._sizes)]
        self._epoch_size = int(epoch_size)
        self._first_draw = int(epoch) * self._epoch_size
        self._seed = seed
        self._shuffle = shuffle
        self._schedule: Schedule = ((0, tuple(weights)),)
        self._tree = _huffman_tree(_whole_weights(weights))

    def __len__(self) -> int:
        return self._epoch_size

    def at(self, positions: Indices) -> Indices:
        drawn = np.empty_like(positions)
        for near, first in near_runs(positions):
            for part, before, places, offsets in _dealt(self._tree, self._first_draw + first, positions[near] - first):
                drawn[near[places]] = self._starts[part] + self._read_part(part, before, offsets)
        return drawn

    def find(self, index: int, start: int) -> Iterator[int]:
        if (part := bisect_right(self._starts, index) - 1) >= len(self._sizes):
            return
        first, stop = (count_draws(self._schedule, self._first_draw + at)[part] for at in (start, self._epoch_size))
        key = partial(self._key, part, 0) if self._shuffle else None
        own = find_in_laps(self._sizes[part], key, index - self._starts[part], first)
        for count in takewhile(lambda count: count < stop, own):
            yield find_draw(self._schedule, part, count) - self._first_draw

    def take(self, start: int, stop: int) -> Indices:
        """The draws at positions `start` to `stop`, or to the end of the epoch."""
        return self.at(np.arange(start, min(stop, self._epoch_size)))

    def _read_part(self, part: int, before: int, offsets: Indices) -> Indices:
        """The samples of the part's draws `before + offsets`. It is read in laps, which each have every sample once."""
        size = self._sizes[part]
        first_lap, offset = divmod(before, size)
        if not self._shuffle:
            return (offset + offsets) % size
        return read_laps(size, partial(self._key, part, first_lap), offset + offsets)

    def _key(self, part: int, first_lap: int, lap: int) -> int:
        return derive_key("mix", self._seed, part, first_lap + lap)


def near_runs(positions: Indices) -> Iterator[tuple[Indices, int]]:
    """Each run of positions that lie within `_SPAN` of each other: its places among them, and its least."""
    for near in np.split(np.arange(len(positions)), np.flatnonzero(np.diff(positions // _SPAN)) + 1):
        if len(near):
            yield near, int(positions[near].min())


def locate(schedule: Schedule, start: int, offsets: Indices) -> tuple[Indices, Indices]:
    """For each of the run's draws `start + offsets`: its part, and the draws that this has had from `start` on."""
    parts, counts, earlier = np.empty_like(offsets), np.empty_like(offsets), count_draws(schedule, start)
    for tree, origin, first, last in _spans(schedule, start, start + int(offsets.max(initial=-1)) + 1):
        within = np.flatnonzero((offsets >= first - start) & (offsets < last - start))
        so_far = count_draws(schedule, first)
        for part, _, places, own in _dealt(tree, first - origin, offsets[within] - (first - start)):
            parts[within[places]], counts[within[places]] = part, so_far[part] - earlier[part] + own
    return parts, counts


def deal(schedule: Schedule, start: int, stop: int) -> Indices:
    """The part that each of these draws of the run goes to."""
    parts = np.empty(max(0, stop - start), np.int64)
    for tree, origin, first, last in _spans(schedule, start, stop):
        for part, _, places, _ in _dealt(tree, first - origin, np.arange(last - first)):
            parts[first - start + places] = part
    return parts


def count_draws(schedule: Schedule, stop: int) -> list[int]:
    """How many of the run's first `stop` draws go to each part. It takes no longer for a long run."""
    counts = [0] * len(schedule[0][1])
    for tree, origin, _, last in _spans(schedule, 0, stop):
        pending = [(tree, last - origin)]
        while pending:
            node, draws = pending.pop()
            if isinstance(node, int):
                counts[node] += draws
            else:
                left = (draws * node.left_weight + node.weight // 2) // node.weight
                pending += [(node.left, left), (node.right, draws - left)]
    return counts


def find_draw(schedule: Schedule, part: int, count: int) -> int:
    """The inverse of `locate`: the run's draw that goes to a part which has had `count`. There must be one."""
    origin, weights = next(entry for entry in reversed(schedule) if count_draws(schedule, entry[0])[part] <= count)
    draw = count - count_draws(schedule, origin)[part]
    for fork, is_left in reversed(_path(_tree_of(tuple(weights)), part)):
        scaled, half = draw * fork.weight, fork.weight // 2
        if is_left:
            draw = (scaled + fork.weight - half - 1) // fork.left_weight
        else:
            draw = (scaled + half) // (fork.weight - fork.left_weight)
    return origin + draw


def _path(tree: _Fork | int, part: int) -> tuple[tuple[_Fork, bool], ...]:
    """The forks from the root down to a part, each with whether the way goes left."""
    pending: list[tuple[_Fork | int, tuple[tuple[_Fork, bool], ...]]] = [(tree, ())]
    while True:
        node, path = pending.pop()
        if isinstance(node, _Fork):
            pending += [(node.left, (*path, (node, True))), (node.right, (*path, (node, False)))]
        elif node == part:
            return path


def _spans(schedule: Schedule, start: int, stop: int) -> Iterator[tuple[_Fork | int, int, int, int]]:
    """Each tree that deals some of these draws, with the draw that it counts from, and the range that it deals."""
    ends = [*(draw for draw, _ in schedule[1:]), stop]
    for (origin, weights), end in zip(schedule, ends, strict=True):
        if (first := max(start, origin)) < (last := min(stop, end)):
            yield _tree_of(tuple(weights)), origin, int(first), int(last)


@lru_cache(maxsize=1024)
def _tree_of(weights: tuple[float, ...]) -> _Fork | int:
    return _huffman_tree(_whole_weights(weights))


def _dealt(tree: _Fork | int, before: int, offsets: Indices) -> Iterator[tuple[int, int, Indices, Indices]]:
    """For the draws `before + offsets`: each part, its own `before`, the places that it fills, and its own offsets."""
    pending = [(tree, before, np.arange(len(offsets)), offsets)]
    while pending:
        node, before, places, offsets = pending.pop()
        if not len(places):
            continue
        if isinstance(node, int):
            yield node, before, places, offsets
            continue
        # `before` has no bound, so it stays a Python integer and only its remainder meets NumPy.
        left_before, carry = divmod(before * node.left_weight + node.weight // 2, node.weight)
        scaled = offsets * node.left_weight + carry
        lefts = scaled // node.weight
        goes_left = (scaled + node.left_weight) // node.weight > lefts
        pending.append((node.left, left_before, places[goes_left], lefts[goes_left]))
        pending.append((node.right, before - left_before, places[~goes_left], (offsets - lefts)[~goes_left]))


def _whole_weights(weights: Sequence[float]) -> list[int]:
    # Read as the decimals that were written, so that 0.3 and 0.7 give the very order of 3 and 7.
    exact = [Fraction(repr(float(weight))) for weight in weights]
    total = sum(exact)
    shares = [weight / total for weight in exact]
    scale = min(math.lcm(*(share.denominator for share in shares)), _RESOLUTION)
    return [max(1, round(share * scale)) if share else 0 for share in shares]


def _huffman_tree(weights: Sequence[int]) -> _Fork | int:
    """Joins the two lightest subtrees until one is left.

    A fork is off by at most half a draw, and a part inherits that in proportion to its weight. Weights grow at least as
    fast as the Fibonacci numbers on the way up this tree, so no part is ever 1.7 draws off, however many there are.
    """
    heap: list[tuple[int, int, _Fork | int]] = [(weight, part, part) for part, weight in enumerate(weights) if weight]
    heapq.heapify(heap)
    while len(heap) > 1:
        (light, _, right), (heavy, rank, left) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (light + heavy, rank, _Fork(left, right, heavy, light + heavy)))
    return heap[0][2]
