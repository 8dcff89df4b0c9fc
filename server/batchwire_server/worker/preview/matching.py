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
_MAX_SEARCHED = 100_000  # Comparisons in all of one batch's searches for another order: about a second.
_DIGESTED = 4096  # Values of an array, evenly spread.


class Match(NamedTuple):
    """A field of the batch that holds one field of every sample."""

    axis: int
    order: list[int]
    origins: list[Any]  # The samples' own values, in that order.
    real: Array | None
    is_telling: bool  # Rows that are alike, as those of a mask are, would fit other orders too.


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
        self._searches_left = _MAX_SEARCHED

    def owners(self, parts: list[list[Leaf]]) -> list[int] | None:
        """The sample that each of these parts of the batch came from, if they all came unchanged."""
        if not self._leaves:
            return None
        digests = [Counter(_digest(leaf.value) for leaf in part) for part in parts]
        rows = list(range(len(parts)))

        def fits(part: int, row: int) -> bool:
            return digests[part] <= self._digests[row]

        return rows if all(map(fits, rows, rows)) else self._search(len(rows), fits, rows)

    def match(self, leaf: Leaf, likely: list[int]) -> Match | None:
        """`likely` is the order that is tried first."""
        if (values := _values(leaf)) is None or not self._leaves:
            return None
        axes = [axis for axis, extent in enumerate(values.shape[:2]) if extent == len(likely)]
        for origins, column in self._candidates(leaf) if axes else ():
            for axis in axes:
                if found := self._match(values, axis, origins, column, likely):
                    return found
        return None

    def match_some(self, leaf: Leaf) -> Match | None:
        """For a collate function that leaves samples out, or repeats them."""
        values = _values(leaf)
        if values is None or not self._leaves or not _are_distinctive(values) or len(values) > 2 * _MAX_REORDERED:
            return None
        for origins, column in self._candidates(leaf) if not is_one_value(values) else ():
            if (found := self._match(values, 0, origins, column, None)) and _are_distinct(column):
                return found
        return None

    def is_joined(self, leaf: Leaf) -> bool:
        """Whether it is the samples end to end, as boxes or a graph's nodes are. Its length then says nothing."""
        values = leaf.array
        if values is None or not values.ndim or not self._leaves:
            return False
        return any(
            all(one.ndim == values.ndim and one.shape[1:] == values.shape[1:] for one in column)
            and sum(sizes := [len(one) for one in column]) == len(values)
            and set(sizes) != {1}
            and np.array_equal(np.concatenate(column), values)
            for _, column in self._candidates(leaf)
        )

    def list_of(self, leaf: Leaf) -> str | None:
        """The path of the samples' list that this field would be an item of."""
        path = leaf.parent or "value"
        is_list = isinstance(self.first.get(path), (list, tuple) if leaf.parent else list)
        return path if is_list and leaf.path.rpartition(".")[2].isdigit() else None

    @cached_property
    def _digests(self) -> list[Counter[Hashable]]:
        return [Counter(map(_digest, leaves.values())) for leaves in self._leaves]

    def _match(
        self, values: Array, axis: int, origins: list[Any], column: list[Array], likely: list[int] | None
    ) -> Match | None:
        """With no `likely` order, a sample may have any number of rows."""
        rows = values.swapaxes(0, axis)
        if all(one.ndim == rows.ndim and len(one) == 1 for one in column):  # Joined, as a tokenizer's (1, length) are.
            column = [one[0, ...] for one in column]
        # The longest first, since one may begin another.
        searched = sorted(range(len(column)), key=lambda row: -column[row].size) if _are_distinctive(rows) else []
        for left in self._sides[: rows.ndim]:

            def fits(place: int, row: int, left: bool = left) -> bool:
                return _holds(rows[place, ...], column[row], left)

            is_likely = likely and all(fits(place, row) for place, row in enumerate(likely))
            if order := likely if is_likely else self._search(len(rows), fits, searched, repeats=likely is None):
                is_telling = _are_distinct(list(dict(zip(order, rows[:, None], strict=True)).values()))
                real = _real(rows, [column[row] for row in order], left)
                return Match(axis, order, [origins[row] for row in order], real, is_telling)
        return None

    def _search(
        self, places: int, fits: Callable[[int, int], bool], searched: list[int], repeats: bool = False
    ) -> list[int] | None:
        """For each place, the first of `searched` that fits there. Many collate functions sort by length."""
        if len(searched) > _MAX_REORDERED or self._searches_left <= 0:
            return None
        free, order = list(searched), []
        for place in range(places):
            at = next((at for at, row in enumerate(free) if fits(place, row)), None)
            self._searches_left -= len(free) if at is None else at
            if at is None:
                return None
            order.append(free[at] if repeats else free.pop(at))
        return order

    def _candidates(self, leaf: Leaf) -> Iterator[tuple[list[Any], list[Array]]]:
        """Each field of the samples that it may have come from: as they have it, and as arrays."""
        for path in dict.fromkeys([leaf.path, *islice(self.first, _MAX_COLUMNS)]):
            if (column := self._column(path)) is not None:
                yield [leaves[path] for leaves in self._leaves], column
        # A tuple of plain values is one field in a sample, and several in a batch.
        item, whole = leaf.path.rpartition(".")[2], self._column(leaf.parent or "value")
        if item.isdecimal() and whole and all(one.ndim == 1 and int(item) < len(one) for one in whole):
            yield [None] * len(whole), [one[int(item), ...] for one in whole]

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
    return _array_digest(values)


def _array_digest(values: Array) -> Hashable:
    spread = values.flat[:: values.size // _DIGESTED + 1]
    is_real = values.dtype.kind in "biuf"
    with np.errstate(all="ignore"):  # Python's floats become float32 in a tensor.
        content = spread.astype(np.float32 if values.dtype.kind == "f" else np.float64) if is_real else None
    return values.shape, hash(repr(spread.tolist()) if content is None else content.tobytes())


def _values(leaf: Leaf) -> Array | None:
    return _comparable(leaf.value) if leaf.array is None else leaf.array


def _are_distinctive(rows: Array) -> bool:
    """Single numbers repeat, and fit other orders by chance."""
    return rows.ndim > 1 or (rows.ndim == 1 and rows.dtype == object)


def _are_distinct(arrays: list[Array]) -> bool:
    return len(set(map(_array_digest, arrays))) == len(arrays)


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
        # One line first, which tells most pictures apart.
        middle: Any = (*(size // 2 for size in sample.shape[:-1]), ...)
        for some in (middle, ...) if sample.ndim > 1 and sample.size else (...,):
            own = sample[some].astype(row.dtype, copy=False) if is_float else sample[some]
            if not np.array_equal(row[part][some], own, is_float):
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
