"""One rank's batches in one epoch, from any cursor.

An epoch is one flat order of draws, frozen by the settings it began with, and what has been consumed is always a
prefix of it. Other settings cut only the remainder anew.
"""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from batchwire.errors import NotFoundError, StateError
from batchwire.wire.settings import Batching, Cursor
from batchwire_server.sampling import by_length
from batchwire_server.sampling.batching import Batches, fixed_batches, listed_batches
from batchwire_server.sampling.keys import Indices, derive_key, digest
from batchwire_server.sampling.orders import Listed, Order, read_order
from batchwire_server.sampling.pieces import pieces
from batchwire_server.sampling.resolve import Resolved, check_cursor

_BLOCK_DRAWS = 16_384  # Read from the order at once: enough to hide NumPy's overhead, and about a millisecond.
# Every stream holds a block, so it is small, and only a little of it is in lists, which take five times the memory.
_BLOCK_STEPS, _LISTED_STEPS = 4096, 128


class Draws(NamedTuple):
    """The samples of one batch, and its place in the epoch."""

    step: int
    position: int  # Of its first draw. With the seed and the epoch, it seeds the batch.
    consumed: int  # Draws taken by all ranks once this step is done.
    indices: list[int]
    repeated: int = 0


class Holder(NamedTuple):
    """The batch that holds a draw."""

    first: int  # The position of its first draw.
    takers: list[tuple[int, int]]  # Its step and rank, and then those of each rank that repeats it.


class _Packed(array):  # type: ignore[type-arg]
    """Indices that read as a list does, take a fifth of its memory and no time to pickle, and unpickle as one."""

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return _unpacked, (self.tobytes(),)


def _packed(indices: Indices) -> list[int]:
    return cast(list[int], _Packed("q", indices.tobytes()))


def _unpacked(data: bytes) -> list[int]:
    return array("q", data).tolist()


def name_indices(indices: list[int]) -> str:
    shown = ", ".join(map(str, indices[:128]))
    return f"[{shown}]" if len(indices) <= 128 else f"[{shown}, and {len(indices) - 128:,} more]"


@dataclass(frozen=True, eq=False)
class Epoch:
    """An epoch's frozen order, which all ranks share."""

    order: Order
    bounds: Indices | None = None  # The batches that came with it: a user's own, or those of a token budget.
    digest: str = ""

    @property
    def nbytes(self) -> int:
        """Of the order, where it is held, and of the bounds."""
        return 8 * (len(self.order) * isinstance(self.order, Listed) + (0 if self.bounds is None else len(self.bounds)))


def origin_of(cursor: Cursor, cut: Batching) -> Batching:
    return cursor.origin if cursor.origin is not None and cursor.step else cut


def listed_epoch(indices: Indices, bounds: Indices | None = None) -> Epoch:
    return Epoch(Listed(indices), bounds, digest(indices, b"" if bounds is None else bounds))


def arrange_by_length(order: Order, lengths: Indices, origin: Batching, settings: Resolved, epoch: int) -> Epoch:
    """`lengths` has one padded length per sample."""
    key = derive_key("lengths", *((settings.seed, epoch) if settings.sampler.shuffled else ()))
    indices = read_order(order, 0, len(order))
    drawn = lengths[indices]
    if origin.max_tokens is None:
        return listed_epoch(indices[by_length.bucket_positions(drawn, origin, key)])
    by_length.check_budget(indices, drawn, origin.max_tokens)
    positions, bounds = by_length.budget_positions(drawn, origin, key)
    return listed_epoch(indices[positions], bounds)


def varying_batches(epoch: Epoch, settings: Resolved, origin: Batching, lengths: Indices | None, first: int) -> Batches:
    """Those of a batch sampler or a token budget, from the draw `first` on. They are the same for every rank.

    `lengths`, one padded length per sample, is needed with `max_tokens`.
    """
    cut, bounds = settings.cut, epoch.bounds
    if cut.max_tokens is None:
        assert bounds is not None
        return listed_batches(bounds[np.searchsorted(bounds, first) :].copy(), cut, splittable=False)
    if bounds is None or first or cut != origin:
        assert lengths is not None
        indices = read_order(epoch.order, first, len(epoch.order))
        by_length.check_budget(indices, drawn := lengths[indices], cut.max_tokens)
        bounds = first + by_length.greedy_bounds(drawn, cut)
    return listed_batches(bounds, cut, splittable=True)


class Plan:
    """One rank's batches in one epoch. Making one takes no time, apart from `varying`.

    Args:
        varying: Gives the `varying_batches` from a draw on, where batches have no fixed size.
    """

    def __init__(
        self, epoch: Epoch, settings: Resolved, cursor: Cursor, varying: Callable[[int], Batches] | None = None
    ) -> None:
        self.settings = settings
        self.epoch, self._varying = epoch, varying
        self._ranks = settings.cut.world_size
        self.draws = len(epoch.order)
        self._origin = origin_of(cursor, settings.cut)
        # Before its first step an epoch is not frozen, and other settings may arrange it anew.
        if cursor.origin in (None, self._origin):
            check_cursor(cursor, draws=self.draws, order=epoch.digest)
        if cursor.consumed > self.draws:
            raise StateError(f"The cursor is at draw {cursor.consumed:,}, but the epoch has {self.draws:,}.")
        if cursor.cut is None or not cursor.step:
            self._begin(0, 0)
            if cursor.step > self.steps:
                raise self._no_such_step(cursor.step)
        elif cursor.cut != settings.cut:
            self._begin(cursor.step, cursor.consumed)
        else:
            self._begin(cursor.cut_step, cursor.cut_draw)
            if cursor.step > self.steps or self._consumed(cursor.step) != cursor.consumed:
                self._begin(cursor.step, cursor.consumed)
        self.cursor = replace(
            cursor,
            consumed=self._consumed(cursor.step),
            draws=self.draws,
            sampler=settings.sampler.name,
            seed=settings.seed,
            order=epoch.digest,
            origin=self._origin,
            cut=settings.cut,
            cut_step=self._cut_step,
            cut_draw=self._cut_draw,
        )

    def _begin(self, step: int, draw: int) -> None:
        self._cut_step, self._cut_draw = step, draw
        self._batches = self._cut(draw)
        whole, spare = divmod(len(self._batches), self._ranks)
        self.steps = step + whole + bool(spare)
        left_out = bool(spare) and self.settings.rank >= spare and not self.settings.even_batches
        self.rank_steps = self.steps - left_out

    def _cut(self, first: int) -> Batches:
        if self.settings.cut.max_tokens is None and not self.settings.sampler.batched:
            return fixed_batches(first, self.draws, self.settings.cut)
        assert self._varying is not None
        return self._varying(first)

    def _consumed_by(self, steps: Indices) -> Indices:
        """The last step also consumes what `drop_last` leaves out, so that no later cut brings it back."""
        numbers = np.minimum((steps - self._cut_step) * self._ranks, len(self._batches))
        return np.where(steps < self.steps, self._batches.starts(numbers), self.draws)

    def _consumed(self, step: int) -> int:
        return int(self._consumed_by(np.array([step]))[0])

    def _no_such_step(self, step: int) -> NotFoundError:
        span = f"steps {self._cut_step} to {self.rank_steps - 1}" if self.rank_steps > self._cut_step else "no steps"
        return NotFoundError(f"There is no step {step}: with these settings the epoch has {span}.")

    def check_step(self, step: int) -> None:
        if not self._cut_step <= step < self.rank_steps:
            raise self._no_such_step(step)

    def batch(self, step: int) -> Draws:
        self.check_step(step)
        return next(self.batches(step, step + 1))

    def batches(self, start: int, stop: int, *, packed: bool = False) -> Iterator[Draws]:
        """`packed` indices are for a job that is on its way to a worker."""
        if not self._cut_step <= start <= self.steps:
            raise self._no_such_step(start)
        return self._read(start, min(stop, self.rank_steps), packed)

    @property
    def largest_batch(self) -> int:
        return self._batches.largest

    def _read(self, start: int, stop: int, packed: bool) -> Iterator[Draws]:
        count = len(self._batches)
        block = min(max(1, _BLOCK_DRAWS // max(1, self.largest_batch)), _BLOCK_STEPS)
        for first in range(start, stop, block):
            steps = np.arange(first, min(first + block, stop))
            numbers = (steps - self._cut_step) * self._ranks + self.settings.rank
            # A rank that the last step has no batch for repeats an earlier one, under a seed of its own.
            starts = self._batches.starts(numbers % count)
            sizes = self._batches.starts(numbers % count + 1) - starts
            positions = np.where(numbers < count, starts, self.draws + numbers - count)
            drawn = by_length.expand(starts, sizes)
            for piece in pieces(len(drawn)):
                drawn[piece] = self.epoch.order.at(drawn[piece])
            columns = (steps, positions, self._consumed_by(steps + 1), sizes, sizes * (numbers >= count))
            offset = 0
            for some in pieces(len(steps), _LISTED_STEPS):
                for step, position, consumed, size, repeated in zip(
                    *(one[some].tolist() for one in columns), strict=True
                ):
                    own = drawn[offset : offset + size]
                    yield Draws(step, position, consumed, _packed(own) if packed else own.tolist(), repeated)
                    offset += size

    def holder(self, position: int) -> Holder | None:
        """For a draw from the cursor's `cut_draw` on, on whichever rank. `None` where `drop_last` leaves it out."""
        number, count = self._batches.holding(position), len(self._batches)
        if number >= count:
            return None
        stop = (self.steps - self._cut_step) * self._ranks if self.settings.even_batches else count
        takers = [(self._cut_step + one // self._ranks, one % self._ranks) for one in range(number, stop, count)]
        return Holder(int(self._batches.starts(np.array([number]))[0]), takers)

    @property
    def batched_draws(self) -> int:
        """The position after the last batch."""
        return int(self._batches.tail[-1])

    def following(self, draws: Draws, count: int) -> list[int]:
        """The samples drawn after a batch, going round at the end of the epoch."""
        first = draws.position + len(draws.indices)
        indices: list[int] = self.epoch.order.at((first + np.arange(min(count, self.draws))) % self.draws).tolist()
        return indices
