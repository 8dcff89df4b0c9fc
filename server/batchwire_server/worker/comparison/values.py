"""The differences between two batches, at any depth.

Nothing here asks the codec what a value holds: it would give no word of what it loses.
"""

import cmath
import inspect
import reprlib
from collections import UserList, deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from batchwire_server.ipc.jobs import Difference
from batchwire_server.worker.comparison import arrays, classes

_MAX_DEPTH = 96  # Past the codec's own limit, and within Python's.
_MISSING: Any = object()
_ATOMS = (type(None), bool, int, float, complex, str, bytes, bytearray, Enum, PurePath)
_SEQUENCES = (list, tuple, deque, UserList)
_NUMPY = (np.ndarray, np.generic)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60

_Found = Iterator[Difference]


def differences(own: Any, served: Any) -> _Found:
    """What `served` lacks or has otherwise. A path is the expression that reaches the place, from `batch`."""
    return _Walk().compare(own, served, "batch", 0)


class _Walk:
    """One walk over two batches side by side."""

    def __init__(self) -> None:
        # The pairs are held, so that no other takes their ids. Objects may refer to their owners, or share parts.
        self._seen: dict[tuple[int, int], tuple[Any, Any]] = {}

    def compare(self, own: Any, served: Any, path: str, depth: int) -> _Found:
        kind = type(own)
        if own is served or depth > _MAX_DEPTH or (kind in _ATOMS and kind is type(served) and own == served):
            return
        if kind not in _ATOMS:
            if (id(own), id(served)) in self._seen:
                return
            self._seen[id(own), id(served)] = own, served
        changed = _other_type(own, served, path)
        if changed is not None:
            yield changed
        if changed is None or changed.harmless or _is_same_family(own, served):
            yield from self._contents(own, served, path, depth + 1)
        if changed is None and _has_own_attributes(own):
            yield from self._attributes(own, served, path, depth + 1)

    def _contents(self, own: Any, served: Any, path: str, depth: int) -> _Found:
        if isinstance(own, torch.Tensor):
            yield from arrays.of_tensors(own, served, path)
        elif isinstance(own, _ATOMS):
            if own != served and not (isinstance(own, float | complex) and cmath.isnan(own) and cmath.isnan(served)):
                yield Difference(path, "value", _shown(own), _shown(served))
        elif isinstance(own, np.ndarray) and own.dtype == served.dtype == object and own.shape == served.shape:
            yield from self._each(path + ".flat", enumerate(zip(own.flat, served.flat, strict=True)), depth)
        elif isinstance(own, _NUMPY):
            yield from arrays.of_ndarrays(np.asarray(own), np.asarray(served), path)
        elif classes.is_picture(own):
            yield from arrays.of_pictures(own, served, path)
        elif isinstance(own, Mapping):
            yield from self._mapping(own, served, path, depth)
        elif isinstance(own, set | frozenset):
            yield from self.compare(sorted(own, key=repr), sorted(served, key=repr), f"sorted({path})", depth)
        elif isinstance(own, _SEQUENCES):
            yield from self._sequence(own, served, path, depth)
        elif inspect.isroutine(own) or inspect.isclass(own):
            if own.__qualname__ != served.__qualname__:
                yield Difference(path, "value", own.__qualname__, served.__qualname__)
        elif _has_equality(type(own)) and not classes.attributes(own) and own != served:
            yield Difference(path, "value", _shown(own), _shown(served))

    def _each(self, path: str, pairs: Iterable[tuple[Any, tuple[Any, Any]]], depth: int) -> _Found:
        for key, (own, served) in pairs:
            name = str.__repr__(key) if isinstance(key, str) else repr(key)  # An enum of text may print bare.
            yield from self.compare(own, served, f"{path}[{name}]", depth)

    def _sequence(self, own: Any, served: Any, path: str, depth: int) -> _Found:
        if len(own) != len(served):
            yield Difference(path, "length", f"length {len(own):,}", f"length {len(served):,}")
        elif (fields := classes.record_fields(own)) is None:
            yield from self._each(path, enumerate(zip(own, served, strict=True)), depth)
        else:
            for name, one, other in zip(fields, own, served, strict=True):
                yield from self.compare(one, other, f"{path}.{name}", depth)

    def _mapping(self, own: Any, served: Any, path: str, depth: int) -> _Found:
        keys, others = list(own.keys()), list(served.keys())
        # A key that is NaN or a stand-in equals no other, and one that has lost its class may equal the original.
        if keys == others or repr(keys) == repr(others):
            yield from self.compare(keys, others, f"list({path})", depth)
            pairs = list(zip(keys, zip(own.values(), served.values(), strict=True), strict=True))
            if "._applied_operations" in path or "._pending_operations" in path:
                # MONAI names a transform by its id(). The trainer's are other objects, so it gets MONAI's wildcard.
                pairs = [(key, both) for key, both in pairs if not (key == "id" and both[1] == "none")]
            yield from self._each(path, pairs, depth)
            return
        mine, theirs = set(keys), set(others)
        if mine != theirs:
            yield Difference(path, "keys", _keys_besides(keys, theirs), _keys_besides(others, mine))
        elif "._" not in path:  # How an object arranges its private parts is its own affair.
            yield Difference(path, "keys", f"the keys in the order {_shown(keys)}", _shown(others))
        yield from self._each(path, ((key, (own[key], served[key])) for key in keys if key in theirs), depth)

    def _attributes(self, own: Any, served: Any, path: str, depth: int) -> _Found:
        held = classes.attributes(own)
        if classes.comes_from(own, "transformers", "BatchEncoding"):
            held.pop("_n_sequences", None)
            if held.pop("_encodings", None) is not None and served.encodings is None:
                yield Difference(f"{path}.encodings", "attribute", "what word_ids() needs", "None", harmless=True)
        for name, value in held.items():
            if (other := getattr(served, name, _MISSING)) is not _MISSING:
                yield from self.compare(value, other, f"{path}.{name}", depth)
            elif value is not None or not name.startswith("_"):
                yield Difference(f"{path}.{name}", "attribute", _shown(value), "no such attribute", _name(own))


def _other_type(own: Any, served: Any, path: str) -> Difference | None:
    if type(own) is type(served):
        return None
    if isinstance(own, torch.Tensor) and own.is_nested and isinstance(served, torch.Tensor):
        return None  # Its class follows from its layout, which is compared.
    mine, theirs = _name(own), _name(served)
    if classes.is_as_good(own, served):
        return Difference(path, "type", f"type {mine}", f"type {theirs}", harmless=True)
    if classes.is_stand_in(own, served):
        if not (methods := classes.own_methods(own)):
            return None
        return Difference(path, "type", f"type {mine}", f"a stand-in without {', '.join(methods)}", mine)
    lost = [name for name in classes.attributes(own) if not hasattr(served, name)] if _has_own_attributes(own) else []
    without = f", without {', '.join(lost[:8])}" if lost else ""
    is_sent_as_it_is = type(own).__module__ == "builtins" or type(own) in (torch.Tensor, np.ndarray)
    return Difference(path, "type", f"type {mine}", f"type {theirs}{without}", "" if is_sent_as_it_is else mine)


def _is_same_family(own: Any, served: Any) -> bool:
    return any(isinstance(own, family) and isinstance(served, family) for family in (torch.Tensor, Mapping, _SEQUENCES))


def _has_own_attributes(value: Any) -> bool:
    """False where they are only the means by which it holds its contents."""
    if isinstance(value, torch.Tensor):
        return not value.is_nested
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return not (is_code or isinstance(value, Enum | PurePath) or classes.is_picture(value))


def _has_equality(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__


def _keys_besides(keys: list[Any], others: set[Any]) -> str:
    extra = [key for key in keys if key not in others]
    return f"the keys {_shown(extra)}" if extra else f"only the keys {_shown(keys)}"


def _name(value: Any) -> str:
    return type(value).__name__


def _shown(value: Any) -> str:
    return " ".join(_SHORT.repr(value).splitlines())
