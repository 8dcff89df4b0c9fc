"""The cut of draws into batches of a fixed size. The server deals by it, and the client counts its samples by it."""

import numpy as np
from numpy.typing import NDArray

from batchwire.wire.settings import Batching


def fixed_cut(draws: int, cut: Batching) -> tuple[int, NDArray[np.int64]]:
    """The number of full steps, and the bounds of the batches after them, counted from the end of those steps."""
    size, ranks = cut.batch_size or 1, cut.world_size
    steps, rest = divmod(draws, size * ranks)
    if cut.drop_last or not rest:
        return steps, np.array([0])
    if rest < ranks and steps and size > 1:
        # Too few draws are left for one step, so the step before shares its own.
        steps, rest, count = steps - 1, rest + size * ranks, 2 * ranks
    else:
        count = min(rest, ranks)
    if -(-rest // size) == count:
        return steps, np.minimum(np.arange(count + 1) * size, rest)
    return steps, -(-np.arange(count + 1) * rest // count)


def rank_draws(draws: int, cut: Batching, rank: int, even_batches: bool) -> int:
    """One rank's samples in an epoch, with its repeats. Where batches vary in size, an even share stands for them."""
    if cut.batch_size is None or cut.max_tokens is not None:
        return -(-draws // cut.world_size)
    steps, bounds = fixed_cut(draws, cut)
    last = np.diff(bounds)
    # A last step is short of batches only where each holds one sample.
    repeats = even_batches and 0 < len(last) <= rank
    return steps * cut.batch_size + int(last[rank :: cut.world_size].sum()) + repeats
