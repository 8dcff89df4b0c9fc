"""The batches that a run of draws is cut into. Dealt to ranks in turn, they give every rank the same steps."""

import heapq
from dataclasses import dataclass, field

import numpy as np

from batchwire.wire.batching import fixed_cut
from batchwire.wire.settings import Batching
from batchwire_server.sampling.keys import Indices


@dataclass(frozen=True, eq=False)
class Batches:
    """The bounds of an epoch's batches.

    `regular` batches of `size` draws, which need no memory, and then those between the bounds in `tail`.
    """

    tail: Indices
    regular: int = 0
    size: int = 0
    largest: int = field(init=False)

    def __post_init__(self) -> None:
        largest = max(self.size * bool(self.regular), int(np.diff(self.tail).max(initial=0)))
        object.__setattr__(self, "largest", largest)

    @property
    def nbytes(self) -> int:
        return self.tail.nbytes

    def __len__(self) -> int:
        return self.regular + len(self.tail) - 1

    def starts(self, numbers: Indices) -> Indices:
        """The first draw of each batch. Number `len(self)` gives the end of the last."""
        past = numbers - self.regular
        starts: Indices = self.tail[np.maximum(past, 0)] + np.minimum(past, 0) * self.size
        return starts

    def holding(self, position: int) -> int:
        """The number of the batch with this draw. It is `len(self)` for a draw after the last."""
        if position < self.tail[0]:
            return self.regular + (position - int(self.tail[0])) // self.size
        return self.regular + int(np.searchsorted(self.tail, position, "right")) - 1


def fixed_batches(first: int, draws: int, cut: Batching) -> Batches:
    steps, tail = fixed_cut(draws - first, cut)
    regular, size = steps * cut.world_size, cut.batch_size or 1
    return Batches(first + regular * size + tail, regular, size)


def listed_batches(bounds: Indices, cut: Batching, *, splittable: bool) -> Batches:
    """Batches of varying size. Halving one cannot break a token budget; a user's own batches stay whole."""
    count, ranks = len(bounds) - 1, cut.world_size
    if cut.drop_last:
        return Batches(bounds[: count - count % ranks + 1])
    missing = -count % ranks
    if not missing or not splittable:
        return Batches(bounds)
    first = count - count % ranks
    while first and bounds[-1] - bounds[first] < count - first + missing:
        first -= ranks
    largest = [(int(bounds[number] - bounds[number + 1]), int(bounds[number])) for number in range(first, count)]
    heapq.heapify(largest)
    added: list[int] = []
    while len(added) < missing and largest[0][0] < -1:
        negated, start = heapq.heappop(largest)
        half = -negated // 2
        added.append(start + half)
        heapq.heappush(largest, (-half, start))
        heapq.heappush(largest, (negated + half, start + half))
    return Batches(np.sort(np.concatenate([bounds, np.array(added, dtype=np.int64)])))
