"""The digests of one sample or batch. Checkpoints hold them and servers compare them, so none may change."""

import os
from collections.abc import Iterator
from enum import Enum
from itertools import islice
from types import ModuleType
from typing import Any, Literal, NamedTuple
from uuid import UUID

import numpy as np
import torch
from torch.utils.data import Dataset

from batchwire.wire.codec.fields import as_array, flatten
from batchwire_server.pipeline.reach import ABSENT, attributes
from batchwire_server.sampling.keys import digest, hash_words

_SCALARS = (type(None), int, float, str, bytes, np.generic, os.PathLike)
_MAX_DEPTH = 32  # Of objects within objects.
_MAX_PARTS = 4096  # Of one field.
_CHUNK = 2**20  # Values that are weighted at once.
_GRID = 64  # A float array's weighted sums count to this fraction of its norm.


class Key(NamedTuple):
    """The name of one digest.

    A `field` is a leaf as the first release read it: floats by two sums that miss most rearrangements, and objects by
    their class. The others fill those gaps. `content` stands a change in the last bits. `values` is of the exact floats
    in sorted order, and `order` of them where they are. `unread` names a class whose content cannot be read.
    """

    kind: Literal["field", "content", "values", "order", "unread"]
    path: str


Digests = dict[Key, str]


class Digester:
    """A maker of digests, which remembers those of the float arrays that it has met."""

    def __init__(self) -> None:
        self._floats: dict[str, tuple[str, str]] = {}

    def __call__(self, value: Any, dtypes: bool = False) -> Digests:
        found: Digests = {}
        for path, leaf in flatten(value, typed=False):
            found[Key("field", path)] = _text_digest(f"{getattr(leaf, 'dtype', '')}" * dtypes + summary(leaf))
            for inner, part in islice(_parts(leaf, path, set(), 0), _MAX_PARTS):
                values = as_array(part)
                if values is not None and values.dtype.kind in "fc" and values.size > 1:
                    found |= self._of_floats(inner, values, "" if part is leaf else summary(part))
                elif values is None and not _is_plain(part):
                    found[Key("unread", inner)] = type(part).__qualname__
                elif part is not leaf:
                    found[Key("content", inner)] = _text_digest(summary(part))
        return found

    def _of_floats(self, path: str, values: Any, sums: str) -> Digests:
        flat = np.ascontiguousarray(values).reshape(-1)
        flat = flat.view(flat.real.dtype)
        if (order := digest(flat.dtype.str.encode(), flat.tobytes())) not in self._floats:
            self._floats[order] = _weighted_sums(flat), digest(np.sort(flat + 0).tobytes())
        weighted, in_order = self._floats[order]
        return {
            Key("content", path): _text_digest(sums + weighted),
            Key("values", path): in_order,
            Key("order", path): order,
        }


def summary(leaf: Any) -> str:
    """The text that stands for a leaf."""
    if isinstance(leaf, os.PathLike) or (isinstance(leaf, str) and os.sep in leaf and os.path.exists(leaf)):
        return os.path.basename(leaf)
    if isinstance(leaf, list | tuple):
        return ",".join(map(summary, leaf))
    values = np.asarray(leaf) if isinstance(leaf, float) else as_array(leaf)
    if values is None or values.dtype.hasobject:
        return repr(leaf) if isinstance(leaf, bool | int | str | bytes) else type(leaf).__name__
    if values.dtype.kind not in "fc":
        return f"{values.shape}{digest(values.tobytes())}"
    # Computed floats differ in their last bits between processors, so two coarse sums stand for them.
    sizes = np.nan_to_num(np.abs(values).astype(np.float64).ravel(), posinf=0)
    ramp = np.arange(sizes.size) % 7 + np.where(values.real.ravel() < 0, 8, 1)
    with np.errstate(over="ignore"):
        return f"{values.shape}{sizes.sum():.3e}{(sizes * ramp).sum():.3e}"


def _text_digest(text: str) -> str:
    return digest(text.encode(errors="replace"))


def _weighted_sums(flat: Any) -> str:
    """Two sums whose weights follow no pattern. They are in units of the norm, so size does not blur them."""
    finite = np.nan_to_num(flat, nan=0, posinf=0, neginf=0)
    scale, sums, squares = float(np.abs(finite).max()) or 1.0, np.zeros(2), 0.0
    for start in range(0, finite.size, _CHUNK):
        chunk = finite[start : start + _CHUNK].astype(np.float64) / scale
        words = hash_words(0, np.arange(start, start + chunk.size))
        sums += chunk @ (words.astype("<u8").view("<i4").reshape(-1, 2) / 2**31)
        squares += chunk @ chunk
    return str([round(one * _GRID / (squares**0.5 or 1)) for one in sums.tolist()])


def _is_plain(leaf: Any) -> bool:
    return isinstance(leaf, _SCALARS) or (isinstance(leaf, list | tuple) and all(isinstance(x, _SCALARS) for x in leaf))


def _is_an_address(path: str, leaf: Any) -> bool:
    """Whether an attribute looks like an `id()`, which differs after a restart."""
    return type(leaf) is int and leaf > 2**32 and not leaf % 16 and path.lower().endswith(("id", "address"))


def _parts(value: Any, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    """The leaves within a value, down through objects of any class."""
    if isinstance(value, UUID) and value.version in (1, 4):
        return  # A random one, which is made anew after a restart.
    for inner, leaf in flatten(value, path):
        if (depth or leaf is not value) and _is_an_address(inner, leaf):
            continue
        if _is_plain(leaf) or ((values := as_array(leaf)) is not None and not values.dtype.hasobject):
            yield inner, leaf
        elif id(leaf) not in seen and depth < _MAX_DEPTH:
            seen.add(id(leaf))
            if (children := _children(leaf)) is None:
                yield inner, leaf
            for name, child in children or ():
                yield from _parts(child, f"{inner}.{name}", seen, depth + 1)


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    """`None` where nothing can be read."""
    if isinstance(value, set | frozenset):
        return [("items", sorted(summary(item) for _, item in _parts(list(value), "", set(), 1)))]
    if isinstance(value, np.ndarray | list | tuple):
        return list(enumerate(np.ravel(value) if isinstance(value, np.ndarray) else value))
    if isinstance(value, Enum):
        return [("value", value.value)]
    if isinstance(value, torch.Tensor):
        if value.is_nested or value.layout is not torch.strided:
            return []  # `flatten` has given its parts.
        return [("dense", value.dequantize())] if value.is_quantized else list(vars(value).items())
    if hasattr(type(value), "__array__"):
        return [("values", np.asarray(value))]
    own = [(name, one) for _, name, one in attributes(value) if one is not ABSENT]
    if isinstance(value, Dataset | ModuleType | type) or type(value) is object or (callable(value) and not own):
        return []
    if own or hasattr(value, "__dict__"):
        return own
    text = repr(value)
    return None if " at 0x" in text or text.startswith("<") else [("text", text)]
