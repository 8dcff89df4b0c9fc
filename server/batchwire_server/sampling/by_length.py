"""Batching by length: orders in which each batch, and each step across ranks, holds samples of similar length.

`lengths` always holds one padded length per draw: truncated and rounded as the collate function will.
"""

from array import array
from itertools import pairwise

import numpy as np

from batchwire.errors import SettingsError
from batchwire.wire.settings import Batching
from batchwire_server.sampling.keys import Indices, derive_key, hash_words
from batchwire_server.sampling.permutation import Permutation
from batchwire_server.sampling.pieces import check_wanted, pieces

_WINDOW_STEPS = 256  # Sorting this many steps together leaves about 2% padding on natural text.
_BAND_BITS = 5  # A band spans lengths that share their 5 leading bits, so it is at most 1/16 wide.
_RANGES_AT_ONCE = 2**14  # `np.repeat` holds the GIL.


def bucket_positions(lengths: Indices, cut: Batching, key: int) -> Indices:
    """A new order of the draws in which every `batch_size` neighbours are alike."""
    per_step = (cut.batch_size or 1) * cut.world_size
    steps = len(lengths) // per_step
    # Up to 3% of noise, so that samples whose lengths are all different still meet new neighbours each epoch.
    positions = np.empty(len(lengths), np.int64)  # Each draw's rank at first.
    for piece in pieces(len(lengths)):
        noise = (hash_words(key, np.arange(piece.start, piece.stop)) >> np.uint64(59)).astype(np.int64)
        positions[piece] = lengths[piece] * (1024 + noise)
    windows = max(1, steps // _WINDOW_STEPS)
    edges = [steps * window // windows * per_step for window in range(windows + 1)]
    # The incomplete step keeps the draws it had, so that `drop_last` favours no length.
    for start, stop in pairwise([*edges, len(lengths)]):
        check_wanted()
        positions[start:stop] = start + np.argsort(positions[start:stop], kind="stable")
    if steps:
        whole = positions[: steps * per_step].reshape(steps, per_step)
        whole[:] = whole[_shuffled(steps, key)]
    return positions


def budget_positions(lengths: Indices, cut: Batching, key: int) -> tuple[Indices, Indices]:
    """A new order of the draws, and its batch bounds. Their number depends only on how many draws each band holds."""
    assert cut.max_tokens is not None
    bands = np.empty(len(lengths), np.int16)  # Negated. NumPy sorts so narrow a type in linear time.
    for piece in pieces(len(lengths)):
        shift = np.maximum(np.frexp(lengths[piece] - 1)[1].astype(np.int64) - _BAND_BITS, 0)
        bands[piece] = (-lengths[piece] >> shift) - (shift << _BAND_BITS - 1)
    positions = np.argsort(bands, kind="stable")
    ordered = bands[positions]
    # Longest first, so a band's last batch can fill up from the next band, and only one batch is short.
    edges, edge = [], 0
    while edge < len(lengths):
        length = int(lengths[positions[edge]])
        unit = 1 << max((length - 1).bit_length() - _BAND_BITS, 0)
        rows = min(max(cut.max_tokens // (-(-length // unit) * unit), 1), cut.batch_size or len(lengths))
        edges.append(np.arange(edge, np.searchsorted(ordered, ordered[edge], "right"), rows))
        edge += rows * len(edges[-1])
    bounds = np.concatenate([*edges, [len(lengths)]])
    dealt = _shuffled_in_steps(len(bounds) - 1, cut.world_size, key)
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
    shuffle, values = Permutation(count, derive_key("steps", key)), np.arange(count)
    for piece in pieces(count):
        values[piece] = shuffle.at(values[piece])
    return values


def greedy_bounds(lengths: Indices, cut: Batching) -> Indices:
    """Batch bounds within the budget for draws whose order is already fixed."""
    assert cut.max_tokens is not None
    edges, longest = array("q", [0]), 0
    most_rows = cut.batch_size or len(lengths)
    for piece in pieces(len(lengths)):
        for position, length in enumerate(lengths[piece].tolist(), piece.start):
            longest = max(longest, length)
            rows = position - edges[-1] + 1
            if rows > most_rows or rows * longest > cut.max_tokens:
                edges.append(position)
                longest = length
    if len(lengths):
        edges.append(len(lengths))
    return np.frombuffer(edges, np.int64)


def check_budget(indices: Indices, lengths: Indices, max_tokens: int) -> None:
    if len(lengths) and lengths[longest := lengths.argmax()] > max_tokens:
        raise SettingsError(
            f"Sample {indices[longest]} is {lengths[longest]:,} tokens long once padded, more than "
            f"max_tokens={max_tokens:,}. Raise max_tokens to at least that, or truncate on the server "
            "(--max-length, or PadCollate's max_length)."
        )


def expand(starts: Indices, sizes: Indices) -> Indices:
    """The ranges [start, start + size), one after another."""
    ranges, done = np.arange(sizes.sum()), 0
    for piece in pieces(len(sizes), _RANGES_AT_ONCE):
        ends = done + np.cumsum(sizes[piece])
        ranges[done : ends[-1]] += np.repeat(starts[piece] - (ends - sizes[piece]), sizes[piece])
        done = ends[-1]
    return ranges
