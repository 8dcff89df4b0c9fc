"""A walk over the objects that user code can reach: attributes, items, closures, classes and the globals that it names.

It reads dictionaries and slots, so no property runs. Of a large container of data it reads only a few items.
"""

import logging
import random
import site
import sys
import sysconfig
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import PurePath
from threading import Thread
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

Item = TypeVar("Item")


class Inert(tuple[Item, ...]):
    """Items that hold no user code, such as a list of files. A walk passes them by, however many they are."""


class Wrapper:
    """An object around a dataset. Where it changes no sample, a walk finds the dataset under the same path."""

    untransformed: Any
    sample_transform: Any


GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random, torch.Generator)
PLAIN = (type(None), int, float, complex, str, bytes, np.generic, PurePath, range)
ABSENT: Any = object()

_CONTAINERS = (dict, list, tuple, deque)
_ENDS = (*PLAIN, *GENERATORS, np.ndarray, torch.Tensor, ModuleType, logging.Logger, Thread, Inert)
_FEW = 64  # Items. A container with no more is read whole.
_MANY = 1024  # The same for one that holds objects, such as transforms or datasets.
_SAMPLED = 16  # Items that stand for a larger one.
_SAMPLE_PLACES = 256  # Within one such item.
_MAX_PLACES = 2**20
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_OURS = ("batchwire", "batchwire_server")

_Seen = dict[int, Any]  # The objects that a walk has entered. It keeps each, so that no id is used twice.


class Place(NamedTuple):
    """Where a value is kept: under a key of a container or of a namespace's dictionary, or else as an attribute."""

    path: str  # Such as "dataset.transform.transforms[2].rng". It is the same in every process.
    holder: Any
    key: Any
    value: Any  # When the walk passed.
    is_item: bool = False  # Of a container, so not a variable with a name.
    in_code: bool = False  # Reached through a class or a global.
    whole: bool = False  # It is read whatever its size.
    sampled: bool = False  # It lies in a container that was not read whole.

    def read(self) -> Any:
        holder, key = self.holder, self.key
        try:
            if is_a(holder, dict):
                return dict.get(holder, key, ABSENT)
            if is_a(holder, type):
                return vars(holder).get(key, ABSENT)
            return holder[key] if type(key) is int else getattr(holder, key)
        except (IndexError, AttributeError, ValueError):  # The last is a closure's empty cell.
            return ABSENT

    def write(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if is_a(holder, dict):
            if value is ABSENT:
                holder.pop(key, None)
            else:
                holder[key] = value
        elif value is not ABSENT:
            (type if is_a(holder, type) else object).__setattr__(holder, key, value)
        elif self.read() is not ABSENT:
            delattr(holder, key)


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` asks a proxy for its `__class__`, which may load what it stands for."""
    return issubclass(type(value), kinds)


def walk(
    roots: Mapping[str, Any],
    whole: Collection[str] = (),
    enters: Callable[[Place], bool] | None = None,
    outer: tuple[_Seen, ...] = (),
) -> Iterator[Place]:
    """Every place, nearest first. Variables with a name in `whole` are read whatever their size."""
    queue = deque(Place(name, roots, name, value, is_item=True) for name, value in roots.items())
    seen: _Seen = {}
    for _ in range(_MAX_PLACES):
        if not queue:
            return
        yield (place := queue.popleft())
        if is_a(value := place.value, _ENDS) or id(value) in seen or any(id(value) in one for one in outer):
            continue
        if enters is None or enters(place):
            seen[id(value)] = value
            if is_a(value, Wrapper) and value.sample_transform is None:
                queue.appendleft(Place(place.path, [value.untransformed], 0, value.untransformed, True, *place[5:]))
            else:
                queue += _within(place, whole, (*outer, seen))


def held_by(value: Any, outer: tuple[_Seen, ...] = ()) -> Iterator[Place]:
    """The places within one object, without those of its code, or of what `outer` walks have entered."""
    return (place for place in walk({"": value}, (), lambda place: not place.in_code, outer) if not place.in_code)


def namespace(value: Any) -> dict[str, Any] | None:
    """An instance's own dictionary of attributes."""
    if type(value) in _CONTAINERS or is_a(value, (*_ENDS, type, FunctionType, MethodType)):
        return None
    with suppress(Exception):  # A proxy may raise anything.
        return found if type(found := vars(value)) is dict else None
    return None


def attributes(value: Any) -> Iterator[tuple[Any, str, Any]]:
    """The holder, the name and the value of each attribute that an instance stores."""
    own = namespace(value) or {}
    yield from [(own, name, one) for name, one in own.items()]
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                try:
                    yield value, name, slot.__get__(value)
                except AttributeError:
                    yield value, name, ABSENT


def _names_in(code: CodeType) -> list[str]:
    """The globals and the attributes that some code mentions."""
    inner = [name for one in code.co_consts if type(one) is CodeType for name in _names_in(one)]
    return [*code.co_names, *inner]


def _within(parent: Place, whole: Collection[str], seen: tuple[_Seen, ...]) -> Iterator[Place]:
    value = parent.value

    def named(holder: Any, key: str, one: Any, name: str = "", in_code: bool = parent.in_code) -> Place:
        return Place(f"{parent.path}.{name or key}", holder, key, one, False, in_code, key in whole, parent.sampled)

    if is_a(value, _CONTAINERS):
        yield from _items(parent, seen)
    if is_a(value, type):
        yield from (named(*found, in_code=True) for found in _class_variables(value))
    elif type(value) is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            place = named(cell, "cell_contents", None, name)
            yield place._replace(value=place.read(), whole=name in whole)
        yield from (named(value, key, getattr(value, key)) for key in ("__defaults__", "__kwdefaults__"))
        yield from (named(*found, in_code=True) for found in _globals(value))
    elif type(value) not in _CONTAINERS:
        yield from (named(value, key, getattr(value, key, None)) for key in _parts(value))
        yield from (named(*found) for found in attributes(value))
        yield named(value, "__class__", type(value), type(value).__name__, in_code=True)


def _parts(value: Any) -> tuple[str, ...]:
    """The attributes in which Python's own wrappers of functions keep what they wrap."""
    if is_a(value, (MethodType, BuiltinMethodType, staticmethod, classmethod)):
        return "__self__", "__func__"
    return ("func", "args", "keywords") if is_a(value, partial) else ("fget",) if is_a(value, property) else ()


def _items(parent: Place, seen: tuple[_Seen, ...]) -> list[Place]:
    holder = parent.value
    base: Any = next(kind for kind in _CONTAINERS if is_a(holder, kind))
    size = base.__len__(holder)

    def every(step: int) -> Iterator[Place]:
        if base is dict:
            items = islice(dict.items(holder), 0, None if step == 1 else _SAMPLED)
        else:
            items = ((at, base.__getitem__(holder, at)) for at in range(0, size, step))  # type: ignore[assignment]
        for number, (key, one) in enumerate(items):
            if not is_a(one, PLAIN):
                # Other keys than text, such as a process id, may differ between workers.
                label = repr(key) if type(key) is str else number * step
                inherited = parent.in_code, parent.whole, parent.sampled or step > 1
                yield Place(f"{parent.path}[{label}]", holder, key, one, True, *inherited)

    if size > _FEW and not (size <= _MANY and _has_objects(dict.values(holder) if base is dict else holder)):
        some = list(every(size // _SAMPLED))
        if len(seen) > 1:  # This walk is itself a look at one item of another container.
            return some
        inner = [place.value for one in some for place in islice(held_by(one.value, seen), _SAMPLE_PLACES)]
        if size > _MANY and all(is_a(one, (*PLAIN, tuple)) for one in inner):
            return []
        # What one item has to itself, the others may have too. What several share is found through those.
        active = Counter(id(one) for one in inner if is_a(one, GENERATORS) or hasattr(type(one), "set_epoch"))
        if not (parent.whole or 1 in active.values()):
            return some
    return list(every(1))


def _has_objects(items: Iterable[Any]) -> bool:
    return not all(issubclass(kind, (*_CONTAINERS, *PLAIN, np.ndarray, torch.Tensor)) for kind in {*map(type, items)})


def _class_variables(kind: type) -> Iterator[tuple[Any, str, Any, str]]:
    """Of a library's class only the generators, since its other variables lead to all of the library."""
    is_users = is_users_module(sys.modules.get(kind.__module__))
    for name, value in list(vars(kind).items()):
        if is_a(value, GENERATORS) or (is_users and (not name.startswith(("__", "_abc")) or callable(value))):
            yield kind, name, value, name
        elif type(value) is FunctionType:
            yield from _globals(value)
    for number, base in enumerate(kind.__bases__):
        if base is not object:
            yield kind.__bases__, number, base, base.__name__  # type: ignore[misc]


def _globals(function: FunctionType) -> Iterator[tuple[Any, str, Any, str]]:
    """Those that it names, in its own module and in the user's other modules."""
    own, names = function.__globals__, dict.fromkeys(_names_in(function.__code__))
    if own.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        return
    spaces, is_users = [("", own)], is_users_code(own.get("__name__", ""), function.__code__.co_filename)
    for prefix, space in spaces:
        for name in [name for name in names if name in space]:
            if not is_a(value := space[name], ModuleType):
                if is_users or is_a(value, GENERATORS):
                    yield space, name, value, prefix + name
            elif is_users and is_users_module(value) and all(vars(value) is not known for _, known in spaces):
                spaces.append((f"{prefix}{name}.", vars(value)))


def is_users_frame(frame: FrameType) -> bool:
    return is_users_code(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)


def is_users_module(module: ModuleType | None) -> bool:
    """A class whose module is missing was copied here by value."""
    found = {} if module is None else vars(module)
    return is_users_code(found.get("__name__", ""), found.get("__file__") or "")


@cache
def is_users_code(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    is_installed = package in sys.stdlib_module_names or package in _OURS or file.startswith(_INSTALLED)
    return module == "__main__" or not is_installed
