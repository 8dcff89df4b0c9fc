"""The detection of padding. A batch does not say where it is, so this goes by its masks, lengths and values."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from batchwire.wire.codec.arrays import Array
from batchwire_server.collate.conventions import COMPANION_ENDINGS, IGNORED_LABEL, PREVIEWED_TOKENS, companion


class Padding(NamedTuple):
    """The padding of one field."""

    real: Array  # Rows by positions: True where there is data.
    source: str  # What told, in words.
    mask: str | None = None  # The field that did, if a mask.
    lengths: str | None = None  # Or if lengths.


def find_padding(arrays: Mapping[str, Array], pad_value: int) -> dict[str, Padding]:
    """By field. Fields that only describe another's tokens, such as its mask, are left out."""
    found: dict[str, Padding] = {}
    for path, values in arrays.items():
        numeric = values.ndim in (2, 3) and values.size and values.dtype.kind in "iuf"
        if not numeric or path.endswith(COMPANION_ENDINGS) or any(path == one.mask for one in found.values()):
            continue
        if padding := next(_candidates(path, arrays, pad_value), None):
            found[path] = padding
    return found


def _candidates(path: str, arrays: Mapping[str, Array], pad_value: int) -> Iterator[Padding]:
    """The surest first."""
    values, (parent, _, name) = arrays[path], path.rpartition(".")
    rows, width = values.shape[:2]
    siblings = {other: array for other, array in arrays.items() if other != path and other.rpartition(".")[0] == parent}
    masks = {other: array != 0 for other, array in siblings.items() if array.shape == (rows, width) and _binary(array)}
    for other in (companion(path, "attention_mask"), f"{path}_mask"):
        if other in masks:
            yield Padding(masks[other], other, other)
    for other, mask in masks.items():
        if other.endswith("mask") or (name.isdigit() and width > 1):
            # True means data in most masks, and padding in those for torch's own attention.
            for real in (mask, ~mask) if other.endswith("mask") or arrays[other].dtype == bool else (mask,):
                if _at_one_end(real) and _one_value(values[~real]):
                    yield Padding(real, _named(other), other)
    for other, lengths in siblings.items():
        if lengths.shape == (rows,) and lengths.dtype.kind in "iu" and 0 <= lengths.min() <= lengths.max() <= width:
            real = np.arange(width) < lengths[:, None]
            if ("len" in other or (name.isdigit() and lengths.max() == width > 1)) and _one_value(values[~real]):
                yield Padding(real, _named(other), lengths=other)
    if values.ndim != 2 or values.dtype.kind == "f":
        return
    labels = siblings.get(companion(path, "labels"))
    if companion(path, "position_ids") in siblings and labels is not None and labels.shape == values.shape:
        # Packed rows have no mask, and their pad token may also end each document.
        yield Padding(~_trailing((labels == IGNORED_LABEL) & (values == values[:, -1:])), "ignored labels at row ends")
    is_pad = values == pad_value
    tail = _trailing(is_pad)
    if name.endswith(PREVIEWED_TOKENS) or (tail.sum(1).max() > 1 and (tail == is_pad).all() and not _binary(values)):
        yield Padding(~tail, f"{pad_value}s at row ends")


def _named(path: str) -> str:
    return f"field {path}" if path.isdigit() else path


def _binary(array: Array) -> bool:
    return array.dtype.kind in "biuf" and bool(((array == 0) | (array == 1)).all())


def _one_value(values: Array) -> bool:
    return not values.size or bool((values == values.flat[0]).all())


def _trailing(flags: Array) -> Array:
    trailing: Array = np.logical_and.accumulate(flags[:, ::-1], axis=1)[:, ::-1]
    return trailing


def _at_one_end(real: Array) -> bool:
    return bool(real.any()) and any((_trailing(side) == side).all() for side in (real, real[:, ::-1]))
