"""Which fields are pictures, and which are masks that lie on them."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from batchwire.wire.codec.arrays import Array
from batchwire.wire.codec.types.registry import kind_of
from batchwire_server.worker.preview.images import as_pictures, mask_thumbnail, thumbnails
from batchwire_server.worker.preview.leaves import Leaf, is_binary

MAX_PICTURES = 64  # Of one field, and so the samples that have pictures in one answer.
_SMALL, _LARGE = 128, 512  # Pixels along a thumbnail's longer side: among many samples, and for one alone.
_ROOM = {_SMALL: 6 * MAX_PICTURES, _LARGE: MAX_PICTURES}  # Thumbnails in one answer: a few MB.
_MOST_CLASSES = 32  # In a field that is taken for a mask by its values alone.
_PICTURE_NAMES = ("pixel_values", "image", "images", "img", "imgs")
_MASK_NAMES = ("mask", "seg")
_GEOMETRY = ("BoundingBoxes", "KeyPoints")
_GEOMETRY_FIELDS = ("affine", "canvas_size", "edge_index")


class Picture(NamedTuple):
    """A field of pictures."""

    leaf: Leaf
    pixels: Array  # Pictures by height by width by channels.

    @property
    def size(self) -> tuple[int, ...]:
        return self.pixels.shape[1:3]


class Pictures:
    """The pictures that other fields can be drawn on: one for each sample, or one alone."""

    def __init__(self, pictures: Iterable[Picture]) -> None:
        self._by_row: dict[int | None, list[Picture]] = defaultdict(list)
        for picture in pictures:
            if picture.leaf.axis == 0 or len(picture.pixels) == 1:
                self._by_row[picture.leaf.row].append(picture)

    def under(self, leaf: Leaf, size: tuple[int, ...] | None = None) -> Picture | None:
        """A picture of the same samples, with the nearest path."""
        found = [one for one in self._by_row[None] if (one.leaf.axis == 0) == is_of_samples(leaf)]
        found = [*(self._by_row[leaf.row] if leaf.row is not None else ()), *found]
        found = [one for one in found if one.leaf is not leaf and size in (None, one.size)]
        keys = leaf.path.split(".")
        return max(found, key=lambda one: sum(map(str.__eq__, keys, one.leaf.path.split("."))), default=None)


def is_of_samples(leaf: Leaf) -> bool:
    return leaf.row is not None or leaf.axis == 0


def typed(leaf: Leaf) -> tuple[str, Any]:
    """Its class in torchvision or Pillow, or an empty string, and the value that has it. Stacking loses the class."""
    for value in (leaf.value, leaf.origin):
        kind = kind_of(value)
        if kind is not None and kind.tag in ("PIL", "tv_tensor"):
            return "PIL" if kind.tag == "PIL" else getattr(kind.known_base(type(value)), "__name__", ""), value
    return "", leaf.value


def is_geometry(leaf: Leaf) -> bool:
    return leaf.path.rpartition(".")[2] in _GEOMETRY_FIELDS or "box" in leaf.name or typed(leaf)[0] in _GEOMETRY


def is_typed_picture(leaf: Leaf) -> bool:
    return typed(leaf)[0] in ("PIL", "Image", "Video", "Mask")


def places(leaf: Leaf, rows: range) -> list[int]:
    """The places along a stacked field that hold these samples."""
    return [place for place, row in enumerate(leaf.order) if row in rows][:MAX_PICTURES]


def add_pictures(leaves: list[Leaf], rows: range, is_batch: bool, is_alone: bool) -> Pictures:
    """Gives `thumbnails` to pictures and masks, for these samples. `is_alone` asks for large ones."""
    # In a batch, a plain field of two dimensions is a table.
    fewest = {one: 2 + (is_batch and one.row is None and not is_typed_picture(one)) for one in leaves}
    leaves = [one for one in leaves if one.array is not None and one.array.ndim >= fewest[one]]
    planes = {leaf: found for leaf in leaves if (found := _planes(leaf)) is not None}
    pictures = {leaf: Picture(leaf, found) for leaf in leaves if (found := _pixels(leaf)) is not None}
    grounds = Pictures(one for leaf, one in pictures.items() if leaf not in planes or _is_named_picture(leaf))
    side = _LARGE if is_alone else _SMALL
    room = _ROOM[side]
    # Pictures come before masks, where room runs out.
    for leaf in sorted(leaves, key=lambda leaf: leaf not in pictures or leaf in planes):
        ground = grounds.under(leaf, planes[leaf].shape[2:]) if leaf in planes else None
        is_mask = leaf in planes and (ground is not None or _is_named_mask(leaf))
        if not is_mask and leaf not in pictures:
            continue
        stack = planes[leaf] if is_mask else pictures[leaf].pixels
        chosen = (places(leaf, rows) if leaf.axis == 0 else list(range(min(len(stack), MAX_PICTURES))))[:room]
        room -= len(chosen)
        about = {"count": len(stack), "size": list(stack.shape[2:] if is_mask else stack.shape[1:3])}
        about |= {"rows": [leaf.order[place] for place in chosen]} if leaf.axis == 0 else {}
        if is_mask:
            urls = [mask_thumbnail(stack[place], side) for place in chosen]
            leaf.shown["mask"] = {**about, "on": ground and ground.leaf.path, "guess": typed(leaf)[0] != "Mask"}
        else:
            urls, is_stretched = thumbnails([stack[place] for place in chosen], side) if chosen else ([], False)
            leaf.shown["picture"] = {**about, "stretched": is_stretched, "guess": not _is_named_picture(leaf, True)}
        if urls:
            leaf.shown["thumbnails"] = urls
    return Pictures(one for leaf, one in pictures.items() if "picture" in leaf.shown)


def _is_named_picture(leaf: Leaf, or_pillow: bool = False) -> bool:
    """Masks are often Pillow images too."""
    return leaf.name in _PICTURE_NAMES or typed(leaf)[0] in ("Image", "Video", *["PIL"] * or_pillow)


def _is_named_mask(leaf: Leaf) -> bool:
    return typed(leaf)[0] == "Mask" or any(word in leaf.name.lower() for word in _MASK_NAMES)


def _pixels(leaf: Leaf) -> Array | None:
    image, values = leaf.value, leaf.array
    if values is None or leaf.axis == 1:
        return None
    if getattr(kind_of(image), "tag", None) != "PIL":
        return as_pictures(values, leaf.axis == 0, *[1] * _is_named_picture(leaf))
    if values.size:
        is_shown_as_it_is = image.mode in ("L", "RGB", "I", "F") or image.mode.startswith("I;")
        with suppress(ValueError):  # Pillow cannot convert every mode.
            return np.atleast_3d(values if is_shown_as_it_is else np.asarray(image.convert("RGBA")))[None]
    return None


def _planes(leaf: Leaf) -> Array | None:
    """A view as (pictures, planes, height, width), if it could be a mask."""
    values = leaf.array
    if values is None or values.dtype.kind not in "biuf" or not values.size or leaf.axis == 1:
        return None
    values = values if leaf.axis == 0 else values[None]
    is_typed = typed(leaf)[0] == "Mask"
    if values.ndim == 3 or (values.shape[3:] == (1,) and not is_typed):
        values = values.reshape(len(values), 1, *values.shape[1:3])
    if is_typed:
        return values.reshape(len(values), -1, *values.shape[-2:]) if values.ndim > 3 else None
    if values.ndim != 4 or _is_named_picture(leaf) or as_pictures(values[:, 0], True) is None:
        return None
    spread = values[..., :: values.shape[2] // 64 + 1, :: values.shape[3] // 64 + 1]
    if is_binary(spread) and (values.dtype.kind != "f" or values.shape[1] == 1 or _is_named_mask(leaf)):
        return values
    is_map = values.shape[1] == 1 and values.dtype.kind != "f"
    return values if is_map and (_is_named_mask(leaf) or len(np.unique(spread[0])) <= _MOST_CLASSES) else None
