"""Snapshots of the state that user code can reach, to learn what a call changed and to take that back."""

import ctypes
from array import array
from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from itertools import chain, islice
from multiprocessing.sharedctypes import SynchronizedBase, synchronized
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from batchwire.wire.codec.fields import as_array
from batchwire_server.pipeline.reach import ABSENT, Place, is_a, namespace, walk

_MUTABLE = (list, dict, set, deque, array, bytearray, np.ndarray, torch.Tensor)
_COPIED_ITEMS = 2**16  # Of a container. Copying one touches each item, which ends its sharing between workers.
_COPIED_BYTES = 2**24  # Of an array.
_SAMPLED = 1024  # Values that stand for a larger one.


class Variable(NamedTuple):
    """A name that can be bound to another value."""

    place: Place

    @property
    def owner(self) -> Any:
        return self.place.holder

    def save(self) -> Any:
        return self.place.read()

    def holds(self, saved: Any) -> bool:
        return self.place.read() is saved

    def restore(self, saved: Any) -> None:
        self.place.write(saved)


class Content(NamedTuple):
    """The items of a container or the values of an array, which can be changed in place."""

    place: Place
    whole: bool  # Or else only a sample is saved, which shows a change but cannot undo it.

    @property
    def owner(self) -> Any:
        return self.place.value

    def save(self) -> Any:
        value = self.place.value
        if is_a(value, (torch.Tensor, np.ndarray, array, bytearray)):
            if self.whole:
                return value.detach().clone() if is_a(value, torch.Tensor) else copy(value)
            flat = _values(value)
            return flat.flat[:: flat.size // _SAMPLED + 1]
        if is_a(value, list) and not self.whole:
            return [len(value), *value[:: len(value) // _SAMPLED + 1]]
        items = chain.from_iterable(value.items()) if is_a(value, dict) else value
        return [len(value), *islice(items, None if self.whole else _SAMPLED)]

    def holds(self, saved: Any) -> bool:
        now = self.place.value if self.whole and type(saved) is not list else self.save()
        if type(saved) is list:
            return bool(now[0] == saved[0]) and all(map(is_, now[1:], saved[1:]))
        one, other = _values(now), _values(saved)
        return one.shape == other.shape and bool(_bytes(one) == _bytes(other))

    def restore(self, saved: Any) -> None:
        value = self.place.value
        if is_a(value, torch.Tensor):
            value.detach().copy_(saved)
        elif is_a(value, np.ndarray):
            value[...] = saved
        elif type(saved) is not list:
            value[:] = saved
        else:
            value.clear()
            items = zip(saved[1::2], saved[2::2], strict=True) if is_a(value, dict) else saved[1:]
            (value.update if is_a(value, (dict, set)) else value.extend)(items)


Cell = Variable | Content
Changes = dict[Hashable, tuple[Cell, Any]]  # Each with what it held before.


class Snapshot:
    """The state that some objects can reach. Large data is saved whole only under the variables named in `whole`."""

    def __init__(self, roots: Mapping[str, Any], whole: Collection[str] = ()) -> None:
        self.places = list(walk(roots, whole))
        self._spaces = {id(own): (one, own) for one in self.places[::-1] if (own := namespace(one.value)) is not None}
        self._classes = {id(one.value): (one, set(vars(one.value))) for one in self.places if is_a(one.value, type)}
        self._saved: Changes = {}
        for place in self.places:
            if not place.is_item:
                self._saved[id(place.holder), place.key] = Variable(place), place.read()
            if _is_mutable(place.value) and (place.whole or id(place.value) not in self._saved):
                is_own = not (is_a(place.value, torch.Tensor) and place.value.untyped_storage().is_shared())
                cell = Content(place, _is_small(place.value) or (place.whole and is_own))
                self._saved[id(place.value)] = cell, cell.save()

    def unset(self, names: Collection[str]) -> Changes:
        """The variables of these names that hold nothing yet, as a cache does before its first use."""
        found = {
            key: (cell, saved)
            for key, (cell, saved) in self._saved.items()
            if cell.place.key in names and (saved is None or (isinstance(cell, Content) and _is_empty(saved)))
        }
        for owner, own in self._spaces.values():
            for name in names:
                if (id(own), name) not in self._saved and is_a(getattr(type(owner.value), name, None), cached_property):
                    found[id(own), name] = Variable(Place(f"{owner.path}.{name}", own, name, ABSENT)), ABSENT
        return found

    def changes(self) -> Changes:
        found = {key: (cell, saved) for key, (cell, saved) in self._saved.items() if not cell.holds(saved)}
        added: list[tuple[Place, Any, str]] = []
        for owner, own in self._spaces.values():
            added += [(owner, own, name) for name in own if (id(own), name) not in self._saved]
        for owner, names in self._classes.values():
            added += [(owner, owner.value, name) for name in vars(owner.value).keys() - names if name[:2] != "__"]
        for owner, holder, name in added:
            place = Place(f"{owner.path}.{name}", holder, name, ABSENT, sampled=owner.sampled)
            found[id(holder), name] = Variable(place), ABSENT
        return found


def _is_empty(saved: Any) -> bool:
    return type(saved) is list and len(saved) == 1


def _values(value: Any) -> np.ndarray[Any, Any]:
    return np.asarray(as_array(value) if is_a(value, torch.Tensor) else value)


def _bytes(values: Any) -> Any:
    """With no copy of a large array."""
    is_flat = values.flags.c_contiguous and values.size and values.dtype.kind in "biuf" and values.nbytes % 8 == 0
    return values.reshape(-1).view(np.uint8).data.cast("Q") if is_flat else values.tobytes()


def can_undo(cell: Cell) -> bool:
    return not cell.place.sampled and (isinstance(cell, Variable) or cell.whole)


@contextmanager
def unshared(roots: Mapping[str, Any], names: Collection[str]) -> Iterator[None]:
    """Gives this process a copy of what these names hold in shared memory, and lets it keep what the block changes.

    That is how `set_epoch` reaches torch's persistent workers. Here, workers may be in different epochs.
    """
    copies: dict[int, Any] = {}
    places = [place for place in walk(roots) if place.key in names and not place.is_item and _is_shared(place.value)]
    for place in places:
        place.write(copies.setdefault(id(place.value), _private(place.value)))
    try:
        yield
    finally:
        for place in places:
            if place.read() is (own := copies[id(place.value)]) and _raw(own) == _raw(place.value):
                place.write(place.value)


def _is_shared(value: Any) -> bool:
    if is_a(value, torch.Tensor):
        return _is_dense(value) and _is_small(value) and value.untyped_storage().is_shared()
    return is_a(value, (SynchronizedBase, ctypes._SimpleCData, ctypes.Array))


def _private(value: Any) -> Any:
    if is_a(value, SynchronizedBase):
        return synchronized(_private(value.get_obj()))
    return value.detach().clone() if is_a(value, torch.Tensor) else type(value).from_buffer_copy(value)


def _raw(value: Any) -> Any:
    if is_a(value, torch.Tensor):
        return _values(value).tobytes()
    return bytes(value.get_obj() if is_a(value, SynchronizedBase) else value)


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_quantized)


def _is_mutable(value: Any) -> bool:
    if is_a(value, np.ndarray):
        return bool(value.flags.writeable) and not is_a(value, np.memmap)
    if is_a(value, torch.Tensor):
        return _is_dense(value) and not _is_shared(value)
    return is_a(value, _MUTABLE)


def _is_small(value: Any) -> bool:
    return bool(value.nbytes <= _COPIED_BYTES if hasattr(value, "nbytes") else len(value) <= _COPIED_ITEMS)
