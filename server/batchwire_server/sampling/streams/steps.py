"""The cut of a stream's draws into steps.

Each step follows from the draws after it alone, so a rank that comes back at any step goes on as the others do.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchwire.wire.settings import Batching
from batchwire_server.sampling import by_length
from batchwire_server.sampling.batching import fixed_batches, listed_batches
from batchwire_server.sampling.keys import Indices
from batchwire_server.sampling.permutation import Permutation


class Step(NamedTuple):
    """One batch for each rank, or for the first few ranks only where the draws run out."""

    bounds: Sequence[int]  # Of its batches, as draw numbers.
    last: bool


def fixed_step(first: int, known: int, cut: Batching) -> Step | None:
    """`known` is the end of the stream, or else at least `fixed_reach` past `first`."""
    size, ranks = cut.batch_size or 1, cut.world_size
    if known - first >= fixed_reach(cut):
        return Step(range(first, first + size * ranks + 1, size), False)
    batches = fixed_batches(first, known, cut)
    return _first_of(batches.starts(np.arange(len(batches) + 1)), ranks)


def fixed_reach(cut: Batching) -> int:
    """The draws that show a step to be whole, and not the last."""
    per_step = (cut.batch_size or 1) * cut.world_size
    return per_step + (per_step if cut.drop_last else cut.world_size)


def budget_step(bounds: Sequence[int], cut: Batching) -> Step | None:
    """`bounds` are those of the next batches: two steps' worth, or all that are left."""
    return _first_of(listed_batches(np.array(bounds), cut, splittable=True).tail, cut.world_size)


def _first_of(bounds: Indices, ranks: int) -> Step | None:
    return Step(bounds[: ranks + 1].tolist(), len(bounds) <= ranks + 1) if len(bounds) > 1 else None


def arrange(lengths: Indices, origin: Batching, lead: int, key: int, mixed: bool) -> tuple[Indices, Indices | None]:
    """A block's new order and, for a token budget, its batch bounds. A `mixed` block comes part after part."""
    order = Permutation(len(lengths), key).at(np.arange(len(lengths))) if mixed else np.arange(len(lengths))
    if origin.max_tokens is not None:
        positions, bounds = by_length.budget_positions(lengths[order], origin, key)
        return order[positions], bounds
    rest = order[lead:]
    return np.concatenate([order[:lead], rest[by_length.bucket_positions(lengths[rest], origin, key)]]), None
