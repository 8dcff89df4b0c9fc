"""The padding of a batch: known from its attention mask or its samples, or else guessed, and marked so."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchwire.wire.codec.arrays import Array
from batchwire_server.collate.conventions import COMPANION_ENDINGS, IGNORED_LABEL, PREVIEWED_TOKENS, companion
from batchwire_server.transforms.packed_rows import collate_packed
from batchwire_server.worker.preview.leaves import Leaf, is_binary, is_one_value, titled

_MAX_SIBLINGS = 64  # Fields of one container that are searched for a mask or for lengths.


class Padding(NamedTuple):
    """The padding of one field."""

    real: Array  # Rows by positions: True where there is data.
    source: str  # What told, in words.
    guess: bool = False
    parts: tuple[str, ...] = ()  # The fields that only tell of it: its masks and its lengths.


def padded_share(paddings: list[Padding]) -> float | None:
    positions = sum(padding.real.size for padding in paddings)
    return sum(int(np.count_nonzero(~padding.real)) for padding in paddings) / positions if positions else None


def find_padding(leaves: Mapping[str, Leaf], tables: Mapping[str, Array], collate: Any) -> dict[str, Padding]:
    """By field. `tables` hold the values with rows first. Fields that only describe another's tokens are left out."""
    families: dict[str, dict[str, Array]] = defaultdict(dict)
    for path, values in tables.items():
        if len(family := families[leaves[path].parent]) < _MAX_SIBLINGS:
            family[path] = values
    found: dict[str, Padding] = {}
    described: set[str] = set()
    for family in families.values():
        for path, values in family.items():
            numeric = values.ndim >= 2 and values.size and values.dtype.kind in "iuf"
            if not numeric or path.endswith(COMPANION_ENDINGS) or path in described:
                continue
            siblings = {other: array for other, array in family.items() if other != path}
            padding = _known(leaves[path], values, siblings, leaves) or _packed(path, values, siblings, collate)
            if padding := padding or next(_guesses(leaves[path], values, siblings, collate), None):
                found[path] = padding
                described.update(padding.parts)
    return found


def _known(leaf: Leaf, values: Array, siblings: Mapping[str, Array], leaves: Mapping[str, Leaf]) -> Padding | None:
    real, name = leaf.real, companion(leaf.path, "attention_mask")
    mask = siblings.get(name)
    # It comes first, since it also tells of padding that the samples brought with them. A few mean the opposite.
    is_opposite = mask is not None and real is not None and np.array_equal(mask == 0, real)
    if mask is not None and mask.shape == values.shape[:2] and is_binary(mask) and not is_opposite:
        return Padding(mask != 0, name, parts=(name,))
    if real is None or (real.shape == values.shape[:2] and not is_one_value(values[~real])):
        return None
    made = {other: array for other, array in siblings.items() if leaves[other].origin is None}
    parts = [other for other, array in made.items() if any(np.array_equal(array, one) for one in (real, ~real))]
    parts += [other for other, array in made.items() if np.array_equal(array, real.sum(1))]
    if parts:
        return Padding(real, titled(parts[0]), parts=tuple(parts))
    # Samples of one length may have been padded by the dataset.
    return None if real.all() else Padding(real, "the samples' lengths")


def _packed(path: str, values: Array, siblings: Mapping[str, Array], collate: Any) -> Padding | None:
    """In a packed row it counts as a last document, which is one token over and over, and all out of the loss."""
    labels, positions = (siblings.get(companion(path, name)) for name in ("labels", "position_ids"))
    if labels is None or positions is None or not values.shape == labels.shape == positions.shape or values.ndim != 2:
        return None
    tail = _trailing((labels == IGNORED_LABEL) & (values == values[:, -1:]))
    sizes = np.where(positions[:, -1] < tail.sum(1), positions[:, -1] + 1, 0)
    # A real document of one token looks the same. Only the pad token of a longer run tells them apart.
    pads = values[sizes > 1, -1]
    is_unsure = bool((sizes == 1).any()) and not len(pads)
    sizes[~np.isin(values[:, -1], pads)] = 0
    real = np.arange(values.shape[1]) < values.shape[1] - sizes[:, None]
    return Padding(real, "ignored labels at row ends", is_unsure or collate is not collate_packed)


def _guesses(leaf: Leaf, values: Array, siblings: Mapping[str, Array], collate: Any) -> Iterator[Padding]:
    """The likeliest first. Values alone say nothing unless they are named as tokens: 0 is also a category."""
    if values.ndim > 3:
        return
    (rows, width), is_unnamed = values.shape[:2], leaf.path.rpartition(".")[2].isdigit()
    for other, array in siblings.items():
        is_named = other.endswith("mask")
        if array.shape == (rows, width) and (is_named or (is_unnamed and width > 1)) and is_binary(array):
            # True means data in most masks, and padding in those for torch's own attention.
            for real in (array != 0, array == 0) if is_named or array.dtype == bool else (array != 0,):
                if _at_one_end(real) and is_one_value(values[~real]):
                    yield Padding(real, titled(other), True, (other,))
    for other, lengths in siblings.items():
        if lengths.shape == (rows,) and lengths.dtype.kind in "iu" and 0 <= lengths.min() <= lengths.max() <= width:
            real = np.arange(width) < lengths[:, None]
            if ("len" in other or (is_unnamed and lengths.max() == width > 1)) and is_one_value(values[~real]):
                yield Padding(real, titled(other), True, (other,))
    if values.ndim == 2 and values.dtype.kind != "f" and leaf.path.endswith(PREVIEWED_TOKENS):
        is_pad = values == (pad := _pad_value(collate))
        if is_pad.any() and (_trailing(is_pad) == is_pad).all():
            yield Padding(~is_pad, f"{pad}s at row ends", True)


def _pad_value(collate: Any) -> int:
    given = getattr(collate, "pad_value", None), getattr(getattr(collate, "tokenizer", None), "pad_token_id", None)
    return next((value for value in given if type(value) is int), 0)


def _trailing(flags: Array) -> Array:
    trailing: Array = np.logical_and.accumulate(flags[:, ::-1], axis=1)[:, ::-1]
    return trailing


def _at_one_end(real: Array) -> bool:
    return bool(real.any()) and any((_trailing(side) == side).all() for side in (real, real[:, ::-1]))
