"""The comparison of a batch's fields with the samples that it was collated from."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from batchwire.wire.codec.arrays import Array
from batchwire_server.worker.preview.leaves import Leaf, is_one_value, numbers, walk

_MAX_SAMPLE_LEAVES = 4096
_MAX_COLUMNS = 32  # Fields of the samples that a field of the batch is compared with.
_MAX_REORDERED = 256  # Samples. The search for another order is quadratic.
_DIGESTED = 4096  # Values of an array, evenly spread.


class Match(NamedTuple):
    """A field of the batch that holds one field of every sample."""

    axis: int
    order: list[int]
    origin: Any
    real: Array | None


class Samples:
    """The samples of one batch, by field. They are read after collation, so that reading cannot change the batch.

    What a collate function has changed in them matches nothing, or matches as it is now: neither is a false claim.
    """

    def __init__(self, samples: Sequence[Any], pads_left: bool) -> None:
        self._sides = (pads_left, not pads_left)  # Whether padding is on the left: the likelier first.
        self._leaves: list[dict[str, Any]] = []
        with suppress(Exception):  # A sample is never sent, so it need not be readable.
            self._leaves = [dict(islice(walk(sample), _MAX_SAMPLE_LEAVES)) for sample in samples]
        self.first = self._leaves[0] if self._leaves else {}
        self._columns: dict[str, list[Array] | None] = {}

    def owners(self, parts: list[list[Leaf]]) -> list[int] | None:
        """The sample that each of these parts of the batch came from, if they all came unchanged."""
        if not self._leaves:
            return None
        digests = [Counter(_digest(leaf.value) for leaf in part) for part in parts]
        rows = list(range(len(parts)))
        return _assign(rows, lambda part, row: digests[part] <= self._digests[row], rows)

    def match(self, leaf: Leaf, likely: list[int]) -> Match | None:
        """`likely` is the order that is tried first."""
        values = _comparable(leaf.value) if leaf.array is None else leaf.array
        if values is None or not self._leaves:
            return None
        axes = [axis for axis, extent in enumerate(values.shape[:2]) if extent == len(likely)]
        for origin, column in self._candidates(leaf) if axes else ():
            for axis in axes:
                if found := _match(values.swapaxes(0, axis), column, likely, self._sides):
                    return Match(axis, found[0], origin, found[1])
        return None

    def list_of(self, leaf: Leaf) -> str | None:
        """The path of the samples' list that this field would be an item of."""
        path = leaf.parent or "value"
        is_list = isinstance(self.first.get(path), (list, tuple) if leaf.parent else list)
        return path if is_list and leaf.path.rpartition(".")[2].isdigit() else None

    @cached_property
    def _digests(self) -> list[Counter[Hashable]]:
        return [Counter(map(_digest, leaves.values())) for leaves in self._leaves]

    def _candidates(self, leaf: Leaf) -> Iterator[tuple[Any, list[Array]]]:
        for path in dict.fromkeys([leaf.path, *islice(self.first, _MAX_COLUMNS)]):
            if (column := self._column(path)) is not None:
                yield self.first[path], column
        # A tuple of plain values is one field in a sample, and several in a batch.
        item, whole = leaf.path.rpartition(".")[2], self._column(leaf.parent or "value")
        if item.isdecimal() and whole and all(one.ndim == 1 and int(item) < len(one) for one in whole):
            yield None, [one[int(item), ...] for one in whole]

    def _column(self, path: str) -> list[Array] | None:
        if path not in self._columns:
            found = [one for leaves in self._leaves if (one := _comparable(leaves.get(path))) is not None]
            is_whole = len(found) == len(self._leaves) and any(one.size for one in found)
            self._columns[path] = found if is_whole else None
        return self._columns[path]


def _comparable(value: Any) -> Array | None:
    if isinstance(value, str | bytes):
        return np.array(value, object)
    if isinstance(value, int | float):
        return np.array(value)
    if (array := numbers(value)) is None and isinstance(value, list | tuple):
        return np.fromiter(value, object, len(value))
    return array


def _digest(value: Any) -> Hashable:
    values = _comparable(value)
    if values is None:
        return () if isinstance(value, dict) else id(value)
    spread = values.flat[:: values.size // _DIGESTED + 1]
    is_real = values.dtype.kind in "biuf"
    with np.errstate(all="ignore"):  # Python's floats become float32 in a tensor.
        content = spread.astype(np.float32 if values.dtype.kind == "f" else np.float64) if is_real else None
    return values.shape, hash(repr(spread.tolist()) if content is None else content.tobytes())


def _assign(likely: list[int], fits: Callable[[int, int], bool], searched: list[int]) -> list[int] | None:
    """For each place, a sample of its own that fits there: the likely ones, or else the first of `searched` that does.

    Many collate functions sort by length.
    """
    if all(fits(place, row) for place, row in enumerate(likely)):
        return likely
    if len(searched) > _MAX_REORDERED:
        return None
    free, order = list(searched), []
    for place in range(len(likely)):
        if (row := next((row for row in free if fits(place, row)), None)) is None:
            return None
        free.remove(row)
        order.append(row)
    return order


def _match(
    rows: Array, column: list[Array], likely: list[int], sides: tuple[bool, ...]
) -> tuple[list[int], Array | None] | None:
    """The order of the samples in these rows, and where their data lies."""
    if all(one.ndim == rows.ndim and len(one) == 1 for one in column):  # Joined, as a tokenizer's (1, length) are.
        column = [one[0, ...] for one in column]
    # Single numbers repeat, and fit other orders by chance. And the longest first, since one may begin another.
    searched = sorted(range(len(column)), key=lambda row: -column[row].size)
    searched = searched if rows.ndim > 1 or rows.dtype == object else []
    for left in sides[: rows.ndim]:

        def fits(place: int, row: int, left: bool = left) -> bool:
            return _holds(rows[place, ...], column[row], left)

        if order := _assign(likely, fits, searched):
            return order, _real(rows, [column[row] for row in order], left)
    return None


def _holds(row: Array, sample: Array, left: bool) -> bool:
    """Whether the row is the sample, but for an end that was cut off, or for padding."""
    if row.ndim and not sample.size:
        return is_one_value(row)
    is_numeric = row.dtype.kind in "biufc"
    if row.ndim != sample.ndim or is_numeric != (sample.dtype.kind in "biufc"):
        return False
    kept: Any = (*map(slice, row.shape), ...)
    sample = sample[kept]
    ends = zip(row.shape, sample.shape, strict=True)
    part: Any = (*(slice(extent - size, None) if left else slice(size) for extent, size in ends), ...)
    is_float = row.dtype.kind == sample.dtype.kind == "f"
    with np.errstate(all="ignore"):
        if not np.array_equal(row[part], sample.astype(row.dtype, copy=False) if is_float else sample, is_float):
            return False
    if row.shape == sample.shape:
        return True
    outside = np.ones(row.shape, bool)
    outside[part] = False
    return is_one_value(row[outside])


def _real(rows: Array, samples: list[Array], left: bool) -> Array | None:
    """`None` unless the samples differ from their rows in one dimension at most, as sequences do."""
    if rows.ndim < 2:
        return None
    widths = rows.shape[1:]
    sizes = np.minimum([one.shape if one.size else (0, *widths[1:]) for one in samples], widths)
    short = np.flatnonzero((sizes < widths).any(0)).tolist() or [0]
    if len(short) > 1:
        return None
    real: Array = np.arange(widths[short[0]]) < sizes[:, short[0], None]
    return real[:, ::-1] if left else real
