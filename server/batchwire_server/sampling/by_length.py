"""Batching by length: orders in which each batch, and each step across ranks, holds samples of similar length.

`lengths` always holds one padded length per draw: truncated and rounded as the collate function will.
"""

import numpy as np

from batchwire.errors import SettingsError
from batchwire.wire.settings import Batching
from batchwire_server.sampling.keys import Indices, derive_key, hash_words
from batchwire_server.sampling.permutation import Permutation

_WINDOW_STEPS = 256  # Sorting this many steps together leaves about 2% padding on natural text.
_BAND_BITS = 5  # A band spans lengths that share their 5 leading bits, so it is at most 1/16 wide.


def bucket_positions(lengths: Indices, cut: Batching, key: int) -> Indices:
    """A new order of the draws in which every `batch_size` neighbours are alike."""
    per_step = (cut.batch_size or 1) * cut.world_size
    steps = len(lengths) // per_step
    # Up to 3% of noise, so that samples whose lengths are all different still meet new neighbours each epoch.
    noise = (hash_words(key, np.arange(len(lengths))) >> np.uint64(59)).astype(np.int64)
    ranking = lengths * (1024 + noise)
    windows = max(1, steps // _WINDOW_STEPS)
    edges = [steps * window // windows * per_step for window in range(windows + 1)]
    # The incomplete step keeps the draws it had, so that `drop_last` favours no length.
    spans = zip(edges, [*edges[1:], len(lengths)], strict=True)
    positions = np.concatenate([start + np.argsort(ranking[start:stop], kind="stable") for start, stop in spans])
    if steps:
        whole = positions[: steps * per_step].reshape(steps, per_step)
        whole[:] = whole[_shuffled(steps, key)]
    return positions


def budget_positions(lengths: Indices, cut: Batching, key: int) -> tuple[Indices, Indices]:
    """A new order of the draws, and its batch bounds. Their number depends only on how many draws each band holds."""
    assert cut.max_tokens is not None
    unit = 1 << np.maximum(np.frexp(lengths - 1)[1].astype(np.int64) - _BAND_BITS, 0)
    bands = -(-lengths // unit) * unit
    positions = np.argsort(-bands, kind="stable")
    rows = np.clip(cut.max_tokens // bands[positions], 1, cut.batch_size)
    # Longest first, so a band's last batch can fill up from the next band, and only one batch is short.
    edges = [0]
    while edges[-1] < len(lengths):
        edges.append(min(edges[-1] + int(rows[edges[-1]]), len(lengths)))
    bounds = np.array(edges)
    dealt = _shuffled_in_steps(len(edges) - 1, cut.world_size, key)
    sizes = np.diff(bounds)[dealt]
    return positions[expand(bounds[dealt], sizes)], np.concatenate([[0], np.cumsum(sizes)])


def _shuffled_in_steps(batches: int, world_size: int, key: int) -> Indices:
    """Neighbouring batches stay together as a step. The incomplete step comes last, and from anywhere."""
    steps, spare = divmod(batches, world_size)
    gap = derive_key("spare", key) % (steps + 1)
    firsts = _shuffled(steps, key)
    firsts = firsts * world_size + np.where(firsts >= gap, spare, 0)
    return np.concatenate([(firsts[:, None] + np.arange(world_size)).ravel(), gap * world_size + np.arange(spare)])


def _shuffled(count: int, key: int) -> Indices:
    return Permutation(count, derive_key("steps", key)).at(np.arange(count))


def greedy_bounds(lengths: Indices, cut: Batching) -> Indices:
    """Batch bounds within the budget for draws whose order is already fixed."""
    assert cut.max_tokens is not None
    edges, longest = [0], 0
    most_rows = cut.batch_size or len(lengths)
    for position, length in enumerate(lengths.tolist()):
        longest = max(longest, length)
        rows = position - edges[-1] + 1
        if rows > most_rows or rows * longest > cut.max_tokens:
            edges.append(position)
            longest = length
    return np.array([*edges, len(lengths)] if len(lengths) else edges)


def check_budget(indices: Indices, lengths: Indices, max_tokens: int) -> None:
    if len(lengths) and lengths[longest := lengths.argmax()] > max_tokens:
        raise SettingsError(
            f"Sample {indices[longest]} is {lengths[longest]:,} tokens long once padded, more than "
            f"max_tokens={max_tokens:,}. Raise max_tokens to at least that, or truncate on the server "
            "(--max-length, or PadCollate's max_length)."
        )


def expand(starts: Indices, sizes: Indices) -> Indices:
    """The ranges [start, start + size), one after another."""
    ends = np.cumsum(sizes)
    ranges: Indices = np.repeat(starts - (ends - sizes), sizes) + np.arange(ends[-1] if len(ends) else 0)
    return ranges
