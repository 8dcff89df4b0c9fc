"""A map-style dataset over a cached table. It holds no object per row, so forked workers share all of it."""

import logging
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwire_server.sampling.keys import Indices
from batchwire_server.sources.tables.repeats import originals_of
from batchwire_server.transforms.holdout import Repeating

if TYPE_CHECKING:  # Only those who serve files pay for importing PyArrow.
    from batchwire_server.sources.tables.cache import Column

logger = logging.getLogger(__name__)


class CachedDataset(Repeating):
    """The rows of a cached table.

    Samples are dicts of fresh NumPy values: integers as int64, and other numbers as float32.

    Args:
        multi_hot: With a number of classes, each row of `labels` lists ids, and is served as that many 0s and 1s.
        parents: For nested rows, a digest of the text that each takes from the objects around it.
    """

    def __init__(
        self, rows: int, columns: "dict[str, Column]", multi_hot: int | None = None, parents: "Column | None" = None
    ) -> None:
        self._rows, self._columns, self._multi_hot, self._parents = rows, columns, multi_hot, parents

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        rows = np.asarray(indices, np.int64)
        if not rows.size:
            return []
        low, high = rows.min(), rows.max()
        if low < -self._rows or high >= self._rows:
            raise IndexError(
                f"Sample {high if high >= self._rows else low} is outside the {self._rows} of this dataset."
            )
        if low < 0:
            rows = rows % self._rows
        samples: list[dict[str, Any]] = [{} for _ in range(len(rows))]
        for name, column in self._columns.items():
            for sample, value in zip(samples, self._take(name, column, rows), strict=True):
                sample[name] = value
        return samples

    def originals(self) -> Indices | None:
        if self._parents is not None and (found := originals_of([self._parents], self._rows)).any():
            return found
        inputs = [name for name in self._columns if name != "labels"]
        found = originals_of([self._columns[name] for name in inputs], self._rows)
        if inputs == ["features"] and (distinct := int(found.max()) + 1) < self._rows / 2:
            # Such rows are alike by chance, and keeping them together would hide whole kinds of row from training.
            logger.warning(
                "Only %d of %d rows have distinct features, so holdout goes by row, and equal ones land on both sides. "
                "If they are copies, remove them.",
                *(distinct, self._rows),
            )
            return None
        return found

    def stored_columns(self) -> dict[str, tuple[Any, Any]] | None:
        """Each field's values and offsets, unless a sample is more than a slice of them."""
        if self._multi_hot is not None:
            return None
        return {name: (column.values, column.offsets) for name, column in self._columns.items()}

    def _take(self, name: str, column: "Column", rows: Any) -> Any:
        values = column.values
        if column.offsets is None:
            return values[rows]
        starts, ends = column.offsets[rows], column.offsets[rows + 1]
        # One widening copy for the whole batch, of which each sample gets a slice.
        flat = np.concatenate(
            [values[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)], dtype=np.int64
        )
        if name == "labels" and self._multi_hot is not None:
            hot = np.zeros((len(rows), self._multi_hot), np.float32)
            hot[np.repeat(np.arange(len(rows)), ends - starts), flat] = 1
            return hot
        return [flat[a:b] for a, b in pairwise(accumulate((ends - starts).tolist(), initial=0))]
