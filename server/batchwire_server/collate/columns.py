"""One field of a batch, as a padded or stacked array. All in NumPy, whose calls cost a fraction of torch's."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchwire.wire.codec.arrays import Array, mask_rows

# NumPy lacks these types. Each of their values is exact in float32, so they make the trip as that.
TORCH_ONLY = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def join(rows: Sequence[Any]) -> Array:
    """The rows end to end. Raises `ValueError` or `TypeError` unless they hold numbers of one trailing shape."""
    first = rows[0]
    if isinstance(first, np.ndarray):
        flat = np.concatenate(rows)
        # An empty row has no type worth keeping: NumPy calls it float64, which would turn token ids into floats.
        if flat.dtype.kind == "i" or all(map(len, rows)):
            return _checked(flat, 1)
    if all(isinstance(row, list | tuple) for row in rows):
        return _checked(_from_python(list(chain.from_iterable(rows))), 1)
    arrays = [_as_array(row) for row in rows]
    return _checked(np.concatenate([array for array in arrays if len(array)] or arrays[:1]), 1)


def stack(values: Sequence[Any]) -> Array:
    """Scalars, or arrays of one shape, along a new first dimension."""
    if isinstance(values[0], torch.Tensor):
        values = [_as_array(value) for value in values]
    return _checked(_from_python(values), 2)


def real_positions(lengths: NDArray[np.int64], width: int, left: bool) -> NDArray[np.bool_]:
    """A (rows, width) mask that is true off the padding."""
    real: NDArray[np.bool_] = mask_rows(width, "bool", "ones-last" if left else "ones-first")[lengths]
    return real


def scatter(flat: Array, mask: NDArray[np.bool_], pad_value: float) -> Array:
    """`flat` laid out over the true positions of `mask`, with `pad_value` elsewhere."""
    shape = mask.shape + flat.shape[1:]
    if pad_value == 0:
        padded = np.zeros(shape, flat.dtype)
    else:
        if flat.dtype.kind not in "fc" and not _holds(flat.dtype, pad_value):
            raise ValueError(f"{flat.dtype} cannot hold the pad value {pad_value}")
        padded = np.full(shape, pad_value, flat.dtype)
    padded[mask] = flat
    return padded


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def _as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype in TORCH_ONLY else value).numpy(force=True)
    if isinstance(value, list | tuple):
        return _from_python(value)
    return np.asarray(value)


def _from_python(values: Sequence[Any]) -> Array:
    """As `torch.tensor` would type them: Python's floats become float32, and NumPy's keep their width."""
    if not values:
        return np.empty(0, np.int64)
    array = np.array(values)
    if array.dtype.char == "d":
        leaf: Any = values
        while isinstance(leaf, list | tuple) and leaf:
            leaf = leaf[0]
        if not isinstance(leaf, np.ndarray | np.generic):
            return array.astype(np.float32)
    return array


def _checked(array: Array, token_dimensions: int) -> Array:
    """Ids and labels become int64, which embeddings and losses need. Pixels and frames keep their type."""
    kind = array.dtype.kind
    if kind in "iu" and array.ndim <= token_dimensions:
        return array.astype(np.int64, copy=False)
    if kind not in "biufc":
        raise TypeError("some values are text" if kind in "US" else "some values are None or not numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
