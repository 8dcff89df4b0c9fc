"""A field's values as JSON: a bounded part of them, and figures over them all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchwire.errors import SettingsError
from batchwire.wire.codec.arrays import Array
from batchwire.wire.codec.fields import outline
from batchwire_server.worker.preview.leaves import Json, Leaf

_CHARACTERS_PER_VALUE = 16  # A field's text may be this many times `limit` long.
_MAX_PLACES = 16  # Of NaNs, and of infinities, in one answer.
_SEARCHED = 2**20  # Values at a time, so that a tensor of only NaNs needs no index of them all.

Window = tuple[tuple[int, int | None], ...]  # A start and a stop for each of the first dimensions.


def part_of(shape: tuple[int, ...], window: Window, limit: int) -> tuple[slice, ...]:
    """Slices of at most `limit` values, from the window's start. Rows stay whole where they can."""
    if len(window) > len(shape):
        raise SettingsError(f"window has {len(window)} dimensions, and the field has the shape {list(shape)}.")
    part = []
    for axis in reversed(range(len(shape))):
        wanted = range(shape[axis])[slice(*window[axis]) if axis < len(window) else slice(None)][:limit]
        part.append(slice(wanted.start, wanted.start + len(wanted)))
        limit //= max(1, len(wanted))
    return tuple(reversed(part))


def describe(leaf: Leaf, limit: int, window: Window = (), skip: int = 0) -> Json:
    """`skip` is the number of NaNs, and of infinities, whose places are passed over."""
    field, plain, values = outline(leaf.value), _Plain(limit * _CHARACTERS_PER_VALUE), leaf.array
    is_list = isinstance(leaf.value, list | tuple)
    shape = (len(leaf.value),) if is_list else () if values is None else values.shape
    part = part_of(shape, window, limit)
    if is_list:
        shown = plain.nested(leaf.value[part[0]], 1)
    elif values is not None:
        shown = plain.nested((values[part] if part else values).tolist(), values.ndim)
    elif isinstance(leaf.value, torch.Tensor) and (leaf.value.is_nested or leaf.value.layout is not torch.strided):
        shown = f"{'nested' if leaf.value.is_nested else leaf.value.layout}: its parts follow"  # Its repr would round.
    else:
        shown = plain.one(leaf.value)
    if isinstance(leaf.value, float):
        values = np.array(leaf.value)
    if values is not None:
        field.update(shape=list(shape), **summary(values))
        for key, count, test in (("nans_at", "nans", np.isnan), ("infinities_at", "infinities", np.isinf)):
            if field.get(count):
                field[key] = _places(test(values), skip)
    if window:
        field["window"] = [[one.start, one.stop] for one in part]
    is_cut = math.prod(one.stop - one.start for one in part) < math.prod(shape)
    return {**field, "truncated": is_cut or plain.cut, "values": shown}


def summary(values: Array) -> Json:
    if values.dtype.kind not in "biufc":
        return {}
    found = {"nans": 0}
    if values.dtype.kind in "fc":
        found["nans"] = int(np.count_nonzero(np.isnan(values)))
        if infinities := int(np.count_nonzero(np.isinf(values))):
            found["infinities"] = infinities
    if found["nans"] == values.size or values.dtype.kind == "c":
        return found
    low, high = (_Plain(0).one(extreme.reduce(values, axis=None)) for extreme in (np.fmin, np.fmax))
    return {"min": low, "max": high, **found}


def count_nans(leaves: Mapping[str, Leaf]) -> int:
    """In every field, shown or not. A jagged tensor's `values` are its rows over again."""
    total = 0
    for leaf in leaves.values():
        values = np.array(leaf.value) if isinstance(leaf.value, float) else leaf.array
        holder = leaves.get(leaf.parent or "value")
        is_twice = holder is not None and getattr(holder.value, "is_nested", False) and leaf.path.endswith("values")
        if values is not None and values.dtype.kind in "fc" and not is_twice:
            total += int(np.count_nonzero(np.isnan(values)))
    return total


def describe_group(leaves: list[Leaf]) -> Json:
    """One field of every sample, taken together. An extent that differs between them is null."""
    outlines: list[Json] = [
        outline(leaf.value) | ({} if leaf.array is None else {"shape": leaf.array.shape}) for leaf in leaves
    ]
    shapes = [one["shape"] for one in outlines]
    extents = zip(*shapes, strict=True) if len(set(map(len, shapes))) == 1 else [(0, 1)]
    group = {
        "dtype": " | ".join(sorted({one["dtype"] for one in outlines}))[:200],
        "shape": [sizes[0] if len(set(sizes)) == 1 else None for sizes in extents],
        "count": len(leaves),
        "guess": leaves[0].guess,
    }
    arrays = [np.array(leaf.value) if isinstance(leaf.value, int | float) else leaf.array for leaf in leaves]
    found = [(leaf.row, summary(one)) for leaf, one in zip(leaves, arrays, strict=True) if one is not None]
    for end, choose in (("min", min), ("max", max)):
        if ends := [one[end] for _, one in found if end in one]:
            group[end] = choose(ends, key=lambda end: float(end) if isinstance(end, str) else end)
    for count in ("nans", "infinities"):
        if any(count in one for _, one in found):
            group[count] = sum(one.get(count, 0) for _, one in found)
    if rows := [row for row, one in found if one.get("nans") or one.get("infinities")]:
        group["nonfinite_rows"] = rows
    return group


def _places(flags: Array, skip: int) -> list[list[int]]:
    flat, found = flags.ravel(), list[int]()
    for start in range(0, flat.size, _SEARCHED):
        here = np.flatnonzero(flat[start : start + _SEARCHED])
        found += (here[skip : skip + _MAX_PLACES - len(found)] + start).tolist()
        skip = max(0, skip - len(here))
        if len(found) == _MAX_PLACES:
            break
    return [[int(one) for one in np.unravel_index(place, flags.shape)] for place in found]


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
        if isinstance(value, np.longdouble) and np.isfinite(value) and float(value) != value:
            return str(value)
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
