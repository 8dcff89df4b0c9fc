"""The exact comparison of two samples: their types, their structure and their bits."""

import pickle
import sys
from collections import deque
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch
from PIL import Image

from batchwire_server.caching.arrays import is_plain_tensor, values_of
from batchwire_server.pipeline.reach import attributes, is_users_module

_BY_EQUALITY = (int, str, bytes, bytearray, set, frozenset, PurePath, range, date, time, timedelta, Decimal, Fraction)
_FLAT = {int, str, bytes, type(None)}


def difference(one: Any, other: Any, path: str = "sample", seen: set[tuple[int, int]] | None = None) -> str | None:
    """The path of the first place where they differ."""
    if one is other:
        return None
    if type(one) is not type(other):
        return path
    if isinstance(one, (*_BY_EQUALITY, Enum, UUID, type)):
        return None if one == other else path
    if isinstance(one, float | complex | np.generic):
        return None if np.asarray(one).tobytes() == np.asarray(other).tobytes() else path
    seen = set() if seen is None else seen
    if (pair := (id(one), id(other))) in seen:
        return None
    seen.add(pair)
    own, others = _parts(one), _parts(other)
    if own[0] != others[0] or list(own[1]) != list(others[1]):
        return path
    found = (difference(part, others[1][name], path + name, seen) for name, part in own[1].items())
    result = next(filter(None, found), None)
    seen.discard(pair)  # Only a cycle is passed by: the parts may be temporary, and their ids be used again.
    return result


def _parts(value: Any) -> tuple[Any, dict[str, Any]]:
    """What `==` can compare, and the values within, each by its step in a path."""
    if isinstance(value, Image.Image):
        pixels = value.tobytes()
        palette = value.getpalette("RGBA") if value.mode in ("P", "PA") else None
        return (value.mode, value.size, value.format, palette, pixels), {".info": value.info}
    named = {f".{name}": one for _, name, one in sorted(attributes(value), key=lambda found: found[1])}
    if isinstance(value, torch.Tensor):
        named = {f".{name}": one for name, one in vars(value).items()}
        values = values_of(value).tobytes() if is_plain_tensor(value) else repr(value)
        return (value.dtype, values, None if value.is_nested else value.shape), named
    if isinstance(value, np.ma.MaskedArray):
        return None, {".data": np.asarray(value), ".mask": np.ma.getmaskarray(value), ".fill_value": value.fill_value}
    if isinstance(value, np.ndarray):
        own = {} if isinstance(value, np.memmap) else getattr(value, "__dict__", {})
        named = {f".{name}": one for name, one in own.items()}
        if value.dtype.hasobject:
            return (value.dtype, value.shape), {"": value.tolist(), **named}
        return (value.dtype, value.shape, _fields(np.asarray(value))), named
    if isinstance(value, dict):
        items = list(dict.items(value))
        return [key for key, _ in items], {f"[{key!r}]": one for key, one in items} | named
    if isinstance(value, list | tuple | deque):
        if {*map(type, value)} <= _FLAT:
            return list(value), named
        return None, {f"[{at}]": one for at, one in enumerate(value)} | named
    if named and (is_users_module(sys.modules.get(type(value).__module__)) or not _pickles_itself(type(value))):
        return None, named
    try:  # A library's object may have its content in C, and only caches in its attributes.
        reduced = value.__reduce_ex__(4)
    except (TypeError, pickle.PickleError):
        return None, named
    return None, {"": [list(one) if hasattr(one, "__next__") else one for one in reduced]}


def _pickles_itself(kind: type) -> bool:
    methods = ("__reduce_ex__", "__reduce__", "__getstate__")
    return any(getattr(kind, name) is not getattr(object, name) for name in methods)


def _fields(array: Any) -> Any:
    """Its bytes, without the padding between a record's fields."""
    return [_fields(array[name]) for name in array.dtype.names] if array.dtype.names else array.tobytes()
