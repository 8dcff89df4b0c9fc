"""A sample or batch as JSON for people: small by default, marked where it is cut, and valid with NaN."""

import json
import math
from itertools import islice
from typing import Any

import numpy as np

from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.workers.fields import as_array, flatten, outline
from batchwire_server.workers.jobs import Preview

_MAX_FIELDS = 256
_MAX_TEXT = 2000  # Characters of one string.


def preview_json(place: dict[str, Any], value: Any, pipeline: Pipeline, preview: Preview) -> bytes:
    leaves = list(islice(flatten(value), _MAX_FIELDS + 1))
    fields = {path: _field(leaf, preview.limit) for path, leaf in leaves[:_MAX_FIELDS]}
    truncated = len(leaves) > _MAX_FIELDS or any(field["truncated"] for field in fields.values())
    document = {**place, "type": type(value).__name__, "truncated": truncated, "fields": fields}
    return json.dumps(document, allow_nan=False).encode()


def _field(leaf: Any, limit: int) -> dict[str, Any]:
    field = outline(leaf)
    values = as_array(leaf)
    if values is not None:
        corner = values[_corner(values.shape, limit)]
        field.update(shape=list(values.shape), truncated=corner.size < values.size, **_summary(values))
        return {**field, "values": _plain(corner.tolist())}
    items = leaf if isinstance(leaf, list | tuple) else [leaf]
    long_text = any(isinstance(item, str | bytes) and len(item) > _MAX_TEXT for item in items[:limit])
    shown = _plain(items[:limit] if items is leaf else leaf)
    return {**field, "truncated": long_text or len(items) > limit, "values": shown}


def _corner(shape: tuple[int, ...], limit: int) -> tuple[Any, ...]:
    """Slices that keep at most `limit` values. Rows stay whole where they can."""
    extents = []
    for extent in reversed(shape):
        extents.append(min(extent, limit))
        limit //= max(1, extents[-1])
    return (*(slice(extent) for extent in reversed(extents)), ...)


def _summary(values: np.ndarray[Any, Any]) -> dict[str, Any]:
    if values.dtype.kind not in "biuf":
        return {}
    known = values[~np.isnan(values)] if values.dtype.kind == "f" else values
    bounds = {"min": _plain(known.min().item()), "max": _plain(known.max().item())} if known.size else {}
    return {**bounds, "nans": values.size - known.size}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, complex):
        return [_plain(value.real), _plain(value.imag)]
    if value is None or isinstance(value, bool | int | float):
        return value
    return (value if isinstance(value, str) else repr(value))[:_MAX_TEXT]
