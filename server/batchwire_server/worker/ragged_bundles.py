"""Bundles of gathered batches that are much padded. Their rows are gathered for all at once, and the trainer pads."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from batchwire.wire.bundles import SMALL_BYTES, has_room, pack_bundle
from batchwire.wire.codec import ragged
from batchwire.wire.codec.arrays import MASKS, Array, Spec
from batchwire.wire.codec.encode import flat_layout
from batchwire.wire.codec.palette_layout import may_have_palette
from batchwire.wire.frames import LAYOUT_HEAD
from batchwire.wire.reader import LARGE_BYTES
from batchwire_server.collate.flat import Field, FlatBatches
from batchwire_server.sampling.plan import Draws

_FULLEST = 0.7  # Fuller rows are copied faster with their padding than they are picked out of it.


class _Column:
    """One field of a job's batches, whose rows end at `bounds`."""

    def __init__(self, field: Field, rows: Array, bounds: Array) -> None:
        self.field, self.counts = field, np.diff(bounds)
        if field.offsets is None:
            values = field.values[rows]
            self.values = values.astype(np.int64) if values.dtype.kind in "iu" else values
            self.widths, self.sizes = np.zeros_like(self.counts), self.counts * self.values[0].nbytes
            return
        self.starts = field.offsets[rows].astype(np.int64)
        self.lengths = field.offsets[rows + 1] - self.starts
        self.widths = np.maximum.reduceat(self.lengths, bounds[:-1])
        self.tokens = np.add.reduceat(self.lengths, bounds[:-1])
        self.sizes = self.tokens * field.values.itemsize + self.counts * ragged.COUNT.itemsize * (1 + field.has_mask)

    def pieces(self, bounds: list[int], batches: slice) -> list[list[memoryview]]:
        """For each piece of this field's arrays, those of some batches. `bounds` are theirs."""
        rows, edges = slice(bounds[0], bounds[-1]), [bound - bounds[0] for bound in bounds]
        if self.field.offsets is None:
            return [_split(self.values[rows], edges)]
        lengths = self.lengths[rows]
        places = np.repeat(self.starts[rows] - lengths.cumsum() + lengths, lengths)
        places += np.arange(len(places))
        values = _split(self.field.values.take(places), [0, *accumulate(self.tokens[batches].tolist())])
        counts = _split(lengths.astype(ragged.COUNT), edges)
        return [counts, values, counts] if self.field.has_mask else [counts, values]

    def form(self) -> tuple[Any, ...]:
        """What its specs follow from, besides a batch's rows and width."""
        if self.field.offsets is None:
            return self.values.dtype.name, self.values.shape[1:]
        return ragged.Ragged(self.field.values.dtype, self.field.pad_value), self.field.has_mask


def _split(values: Array, edges: list[int]) -> list[memoryview]:
    data, item = values.reshape(-1).view(np.uint8).data, values[:1].nbytes
    return [data[start * item : stop * item] for start, stop in pairwise(edges)]


def ragged_bundles(
    flat: FlatBatches, batches: Sequence[Draws], max_bytes: int
) -> Iterator[tuple[list[bytes], Sequence[Draws]]] | None:
    """Each frame with its batches. `None` where these do better in another way, or one of them has more to say."""
    padded = [field.values for field in flat.fields if field.offsets is not None]
    if not padded or any(one.ndim > 1 or one.dtype.name not in ragged.TYPES for one in padded):
        return None
    if any(draws.repeated for draws in batches):
        return None
    bounds = np.fromiter(accumulate([len(draws.indices) for draws in batches], initial=0), np.int64)
    rows = flat.rows_of([draws.indices for draws in batches], bounds[-1])
    columns = [_Column(field, rows, bounds) for field in flat.fields]
    sizes = np.sum([column.sizes for column in columns], axis=0)
    cells = tokens = 0
    for column in columns:
        if column.field.offsets is None:
            if may_have_palette("torch", column.values.dtype.name, column.values[: column.counts.max()].size):
                return None
        elif column.widths.all():
            cells, tokens = cells + column.widths * column.counts, tokens + int(column.tokens.sum())
        else:
            return None
    # With its mask, a cell takes 16 bytes once it is built.
    if tokens > _FULLEST * np.sum(cells) or sizes.max() > SMALL_BYTES or not has_room(16 * np.max(cells), max_bytes):
        return None
    return _frames(flat.keys, columns, batches, bounds.tolist(), sizes.tolist())


def _frames(
    keys: tuple[str, ...] | None, columns: list[_Column], batches: Sequence[Draws], bounds: list[int], sizes: list[int]
) -> Iterator[tuple[list[bytes], Sequence[Draws]]]:
    forms = tuple(column.form() for column in columns)
    shapes = zip(columns[0].counts.tolist(), *[column.widths.tolist() for column in columns], strict=True)
    layouts = [_layout(keys, forms, shape) for shape in shapes]
    for span in _spans(sizes):
        pieces = [column.pieces(bounds[span.start : span.stop + 1], span) for column in columns]
        lengths = [map(sum, zip(map(len, one[0]), map(len, one[1]), strict=True)) for one in pieces if len(one) > 1]
        data = b"".join(chain.from_iterable(zip(*chain.from_iterable(pieces), strict=True)))
        steps, _, consumed, indices, _ = zip(*batches[span], strict=True)
        stated = [*chain.from_iterable(zip(*lengths, strict=True))]
        yield pack_bundle(steps[0], consumed, indices, layouts[span], [data], stated), batches[span]


def _spans(sizes: list[int]) -> Iterator[slice]:
    """The batches of each frame."""
    start = held = 0
    for place, size in enumerate(sizes):
        if held + size >= LARGE_BYTES:
            yield slice(start, place)
            start, held = place, 0
        held += size
    yield slice(start, len(sizes))


@lru_cache(maxsize=4096)
def _layout(keys: tuple[str, ...] | None, forms: tuple[tuple[Any, ...], ...], shape: tuple[int, ...]) -> bytes:
    rows, *widths = shape
    specs: list[Spec] = []
    for (kind, more), width in zip(forms, widths, strict=True):
        if isinstance(kind, ragged.Ragged):
            specs += [("torch", "int64", (rows, width), name) for name in (kind.encoding, *MASKS[:more])]
        else:
            specs.append(("torch", kind, (rows, *more), "raw"))
    return LAYOUT_HEAD + flat_layout(tuple if keys is None else keys, tuple(specs))
