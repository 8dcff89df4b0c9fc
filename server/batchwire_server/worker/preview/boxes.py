"""Bounding boxes, and the pictures that they lie on."""

from collections import defaultdict
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from batchwire.wire.codec.arrays import Array
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.worker.preview.classes import class_names
from batchwire_server.worker.preview.images import as_pictures
from batchwire_server.worker.preview.leaves import Json, Leaf, numbers
from batchwire_server.worker.preview.pictures import Picture, Pictures, places, typed

_MAX_BOXES = 2**14  # In one answer. Its fields share them.
_SLACK = 0.02  # Of a picture's side: how far a box may stick out, and its format still fit.
_UPRIGHT = ("XYXY", "XYWH", "CXCYWH")
_CLASS_NAMES = ("labels", "class_labels", "classes", "category", "category_id")


class _Boxes(NamedTuple):
    leaf: Leaf
    values: Array  # Pictures by boxes by coordinates.
    ground: Picture


def add_boxes(
    leaves: list[Leaf], every: Mapping[str, Leaf], pictures: Pictures, rows: range, pipeline: Pipeline
) -> None:
    """Gives `boxes` to the fields that hold them. One format is guessed for a field of all the samples."""
    groups: dict[str, list[_Boxes]] = defaultdict(list)
    for leaf in leaves:
        if (values := _stacked(leaf)) is not None and (ground := pictures.under(leaf)) is not None:
            groups[leaf.name or leaf.group or leaf.path].append(_Boxes(leaf, values, ground))
    most = max(1, _MAX_BOXES // max(1, sum(len(one.values) for group in groups.values() for one in group)))
    for group in groups.values():
        guess, fits = _guess(group)
        for leaf, values, ground in group:
            about: Json = {"on": ground.leaf.path, "count": values.shape[1]}
            kind, value = typed(leaf)
            if kind == "BoundingBoxes":
                about |= {"format": value.format.name, "canvas": list(value.canvas_size), "guess": False}
                values = values if value.format.name in _UPRIGHT else _corners(values, value.format)
            elif fits or "box" in leaf.name:
                about |= {**guess, "canvas": list(ground.size), "guess": True}
                values = values * _unpadded(leaf, ground) if guess["relative"] else values
            else:
                continue
            chosen = places(leaf, rows) if leaf.axis == 0 else [0]
            about |= {"rows": [leaf.order[place] for place in chosen]} if leaf.axis == 0 else {}
            kept = values[chosen, :most]
            about["values"] = [[box if np.isfinite(box).all() else None for box in one] for one in kept.tolist()]
            if (labels := _labels(leaf, every, values.shape[:2])) is not None:
                about["labels"] = [class_names(one, pipeline) for one in labels[chosen, :most].tolist()]
            leaf.shown["boxes"] = about


def _stacked(leaf: Leaf) -> Array | None:
    values, is_typed = leaf.array, typed(leaf)[0] == "BoundingBoxes"
    if values is None or values.dtype.kind not in "iuf" or leaf.axis == 1:
        return None
    values = values if leaf.axis == 0 else values[None]
    is_named = is_typed or "box" in leaf.name
    if values.ndim == 2 and is_named:
        values = values[:, None]
    fits = values.ndim == 3 and (is_typed or values.shape[2] == 4) and (is_named or not leaf.name)
    return values.astype(np.float64) if fits else None


def _guess(group: list[_Boxes]) -> tuple[Json, bool]:
    """The first format in which every box lies within its picture, and whether there is one."""
    flat = np.concatenate([one.values[..., :4].reshape(-1, 4) for one in group])
    sizes = np.concatenate([np.tile(one.ground.size[::-1], (one.values[..., 0].size, 1)) for one in group])
    is_box = np.isfinite(flat).all(1) & (flat != flat[:, :1]).any(1)  # The others are padding.
    flat, sizes = flat[is_box], sizes[is_box]
    relative = bool(len(flat)) and bool(flat.max() <= 1 + _SLACK)
    first, second = (half if relative else half / sizes for half in (flat[:, :2], flat[:, 2:]))
    corners = {
        "XYXY": (first, second),
        "XYWH": (first, first + second),
        "CXCYWH": (first - second / 2, first + second / 2),
    }
    # torchvision's is XYXY, COCO's `bbox` is XYWH in pixels, and YOLO's and DETR's are CXCYWH in shares.
    likely = ("XYXY", "CXCYWH", "XYWH") if relative else _UPRIGHT
    if group[0].leaf.name == "bbox" and not relative:
        likely = ("XYWH", "XYXY", "CXCYWH")
    misfits = {
        name: int(((low < -_SLACK) | (high < low) | (high > 1 + _SLACK)).any(1).sum())
        for name, (low, high) in corners.items()
    }
    best = min(likely, key=misfits.__getitem__)
    return {"format": best, "relative": relative}, bool(len(flat)) and not misfits[best]


def _unpadded(leaf: Leaf, ground: Picture) -> Array:
    """The part of each picture that is its sample's own. Shares that came with the sample are of that, as in DETR."""
    owners: list[int | None] = [*leaf.order] or [leaf.row]
    sizes: dict[int | None, Array] = {}
    if not leaf.guess and ground.leaf.axis == 0:
        for row, own in zip(ground.leaf.order, map(numbers, ground.leaf.origins), strict=False):
            if own is not None and (pixels := as_pictures(own, False, 1)) is not None:
                sizes[row] = np.minimum(pixels.shape[1:3], ground.size)
    shares = np.array([sizes.get(row, ground.size) for row in owners]) / ground.size
    return np.tile(shares[:, None, ::-1], 2)


def _corners(values: Array, form: Any) -> Array:
    """Rotated boxes as their four corners. torchvision is there, since the boxes are of its class."""
    convert = import_module("torchvision.transforms.v2.functional").convert_bounding_box_format
    flat = torch.from_numpy(values.reshape(-1, values.shape[2]))
    corners: Array = convert(flat, form, type(form)["XYXYXYXY"]).numpy().reshape(*values.shape[:2], 8)
    return corners


def _labels(leaf: Leaf, every: Mapping[str, Leaf], shape: tuple[int, ...]) -> Array | None:
    for name in _CLASS_NAMES:
        if (other := every.get(f"{leaf.parent}.{name}".lstrip("."))) is None:
            continue
        values = np.array(other.value) if type(other.value) is int else other.array
        if values is not None and values.dtype.kind in "iu" and values.size == shape[0] * shape[1]:
            return values.reshape(shape)
    return None
