"""A sample or batch as JSON for people: small by default, marked where it is cut, and valid with NaN."""

import json
import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from batchwire.wire.codec.arrays import Array
from batchwire.wire.codec.fields import as_array, flatten, outline
from batchwire_server.collate.conventions import PREVIEWED_LABELS, PREVIEWED_TOKENS, companion
from batchwire_server.ipc.jobs import Preview
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.worker.preview.images import as_pictures, known_pictures, thumbnails
from batchwire_server.worker.preview.padding import Padding, find_padding
from batchwire_server.worker.preview.text import Decode, decoder, join_pieces, pad_value

_MAX_FIELDS = 256
_FULL_FIELDS = 8  # With more fields than this, they share as many values as this many may show.
_CHARACTERS_PER_VALUE = 16  # A field's text may be this many times `limit` long.
_MAX_THUMBNAILS = 64
_GEOMETRY = ("BoundingBoxes", "KeyPoints")
_GEOMETRY_FIELDS = ("affine", "canvas_size", "edge_index")

Field = dict[str, Any]


def preview_json(place: dict[str, Any], value: Any, pipeline: Pipeline, preview: Preview) -> bytes:
    """`place` has the `indices` of a batch, and none for a sample."""
    found = list(islice(flatten(value, details=False), _MAX_FIELDS + 1))
    leaves: dict[str, Any] = {}
    for path, leaf in found[:_MAX_FIELDS]:
        while path in leaves:  # The keys 1 and "1" have the same path.
            path += "'"
        leaves[path] = leaf
    limit = max(1, preview.limit * _FULL_FIELDS // max(len(leaves), _FULL_FIELDS))
    arrays = {path: array for path, leaf in leaves.items() if (array := as_array(leaf)) is not None}
    fields = {path: _field(leaf, arrays.get(path), limit) for path, leaf in leaves.items()}
    rows = None if pipeline.defaults.unbatched or "indices" not in place else len(place["indices"])
    pictures = {path: known for path, leaf in leaves.items() if (known := known_pictures(leaf)) is not None}
    # Of the rest, only their shapes and values tell whether they are tokens, padding or pictures.
    plain = {path: one for path, one in arrays.items() if path not in pictures and not _is_geometry(path, leaves)}
    paddings = find_padding(plain, pad_value(pipeline)) if "indices" in place else {}
    for path, padding in paddings.items():
        fields[path]["padding"] = {"share": _padded_share([padding]), "source": padding.source}
    document = {
        **place,
        "type": type(value).__name__,
        "truncated": len(found) > _MAX_FIELDS or any(field["truncated"] for field in fields.values()),
        "padding_share": _padded_share(list(paddings.values())),
        "fields": fields,
    }
    if preview.rich:
        for path, leaf in leaves.items():
            if isinstance(leaf, list | tuple) and leaf and all(type(item) is int for item in leaf):
                arrays[path] = np.array(leaf)
                if not _is_geometry(path, leaves):
                    plain[path] = arrays[path]
        _add_tokens(fields, plain, paddings, pipeline, rows, limit)
        _add_thumbnails(fields, {path: one for path, one in plain.items() if path not in paddings}, pictures, rows)
        document["labels"] = _row_labels(arrays, paddings, pipeline.label_names, rows, limit)
    return json.dumps(document, allow_nan=False).encode()


def _is_geometry(path: str, leaves: dict[str, Any]) -> bool:
    return type(leaves[path]).__name__ in _GEOMETRY or path.rpartition(".")[2] in _GEOMETRY_FIELDS


def _field(leaf: Any, values: Array | None, limit: int) -> Field:
    field, plain = outline(leaf), _Plain(limit * _CHARACTERS_PER_VALUE)
    if values is not None:
        corner = values[_corner(values.shape, limit)]
        field.update(shape=list(values.shape), **_summary(values))
        shown, cut = plain.nested(corner.tolist(), corner.ndim), corner.size < values.size
    elif isinstance(leaf, list | tuple):
        shown, cut = plain.nested(leaf[:limit], 1), len(leaf) > limit
    else:
        shown, cut = plain.one(leaf), False
    return {**field, "truncated": cut or plain.cut, "values": shown}


def _corner(shape: tuple[int, ...], limit: int) -> tuple[Any, ...]:
    """Slices that keep at most `limit` values. Rows stay whole where they can."""
    extents = []
    for extent in reversed(shape):
        extents.append(min(extent, limit))
        limit //= max(1, extents[-1])
    return (*(slice(extent) for extent in reversed(extents)), ...)


def _summary(values: Array) -> Field:
    if values.dtype.kind not in "biuf":
        return {}
    nans = int(np.count_nonzero(np.isnan(values))) if values.dtype.kind == "f" else 0
    if nans == values.size:
        return {"nans": nans}
    low, high = (_Plain(0).one(extreme.reduce(values, axis=None)) for extreme in (np.fmin, np.fmax))
    return {"min": low, "max": high, "nans": nans}


@dataclass
class _Plain:
    """A converter to values that JSON can hold, with no more than `room` characters of text among them."""

    room: int
    cut: bool = False

    def nested(self, value: Any, depth: int) -> Any:
        if not depth:
            return self.one(value)
        if depth > 1:
            return [self.nested(item, depth - 1) for item in value]
        # Each gets an even share of what is left, so that one long text does not hide the others.
        return [self.one(item, len(value) - place) for place, item in enumerate(value)]

    def one(self, value: Any, among: int = 1) -> Any:
        if isinstance(value, np.generic):
            value = float(value) if isinstance(value, np.floating) else value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        if isinstance(value, complex):
            return [self.one(value.real), self.one(value.imag)]
        if value is None or isinstance(value, bool | int | float):
            return value
        most = self.room // among
        text = value if isinstance(value, str) else repr(value[:most] if isinstance(value, bytes) else value)
        self.cut |= len(text) > most
        self.room -= min(len(text), most)
        return text[:most]


def _padded_share(paddings: list[Padding]) -> float | None:
    positions = sum(padding.real.size for padding in paddings)
    return sum(int(np.count_nonzero(~padding.real)) for padding in paddings) / positions if positions else None


def _add_tokens(
    fields: dict[str, Field],
    arrays: dict[str, Array],
    paddings: dict[str, Padding],
    pipeline: Pipeline,
    rows: int | None,
    limit: int,
) -> None:
    decode, dimensions = decoder(pipeline), (2,) if rows else (1, 2)
    integers = {path: one for path, one in arrays.items() if one.dtype.kind in "iu" and one.ndim in dimensions}
    chosen = [path for path in integers if path in paddings or path.endswith(PREVIEWED_TOKENS)]
    masks: set[str] = set()
    for path in chosen or list(integers)[: decode is not None]:
        ids = np.atleast_2d(integers[path])
        corner = _corner(ids.shape, limit)
        real = (paddings[path].real if path in paddings else np.ones(ids.shape, bool))[corner]
        tokens = fields[path]["tokens"] = {"real": real.astype(np.uint8).tolist()}
        mask = (paddings[path].mask if path in paddings else None) or path
        if decode is not None and mask not in masks:  # A second field under one mask holds tags, not tokens.
            tokens.update(_decoded(decode, ids[corner], real))
        masks.add(mask)
        tags = integers.get(companion(path, "labels"))
        if pipeline.label_names and tags is not None and tags.shape == integers[path].shape:
            names = dict(enumerate(pipeline.label_names))
            tokens["tags"] = [[names.get(tag) for tag in row] for row in np.atleast_2d(tags)[corner].tolist()]


def _decoded(decode: Decode, ids: Array, real: Array) -> Field:
    """Padding is not decoded, since its value need not be a token."""
    try:
        rows = [[str(piece) for piece in decode(row[keep].tolist())] for row, keep in zip(ids, real, strict=True)]
        if [len(row) for row in rows] != real.sum(1).tolist():
            return {"error": "decode must return one string per token."}
    except Exception as error:  # The batch is still worth showing.
        return {"error": f"decode raised {type(error).__name__}: {error}"[:300]}
    pieces = np.full(ids.shape, None, object)
    pieces[real] = [piece for row in rows for piece in row]
    return {"pieces": pieces.tolist(), "text": join_pieces(rows)}


def _add_thumbnails(
    fields: dict[str, Field], arrays: dict[str, Array], known: dict[str, Array], rows: int | None
) -> None:
    room = _MAX_THUMBNAILS
    for path in fields:
        pictures, values = known.get(path), arrays.get(path)
        if values is not None and not (values.ndim == 2 and (rows is not None or "tokens" in fields[path])):
            in_a_list = "." in path and path.rpartition(".")[2].isdigit()
            pictures = as_pictures(values, stacked=values.shape[:1] == (rows,) and not in_a_list)
        if room and pictures is not None:
            fields[path]["thumbnails"] = urls = thumbnails(pictures[:room])
            room -= len(urls)


def _row_labels(
    arrays: dict[str, Array], paddings: dict[str, Padding], names: list[str] | None, rows: int | None, limit: int
) -> list[str] | None:
    """The class of each sample in a batch: from a field named like one, or else a tuple's first column of integers."""
    lengths = {padding.lengths for padding in paddings.values()}
    for path, values in arrays.items():
        named = path.rpartition(".")[2] in PREVIEWED_LABELS or (path.isdigit() and path not in lengths)
        if named and values.shape == (rows,) and values.dtype.kind in "iu":
            known = dict(enumerate(names or []))
            return [known.get(label, str(label)) for label in values[:limit].tolist()]
    return None
