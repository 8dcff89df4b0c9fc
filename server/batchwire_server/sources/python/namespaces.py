"""Namespaces that note which of their attributes are read.

A script passes all of its `args`, with a rank, a learning rate and a checkpoint's path. Only those that the served
code reads may choose the variant and enter the fingerprint. So once it is built, no other may be read.
"""

import copy
import gc
import mmap
import sys
import weakref
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

from batchwire.errors import SettingsError
from batchwire.offloading.absent import Absent
from batchwire_server.pipeline.reach import is_a, is_users_frame, namespace, walk


class Reads:
    """What one call has read and written of its namespaces, by parameter name, such as `args.size`."""

    def __init__(self, sent: Iterable[str], on_read: Callable[[str, FrameType], None]) -> None:
        self._on_read = on_read
        self._numbers = {name: number for number, name in enumerate(sent, 1)}
        # Shared with the processes that the function forks. The first byte stands for every name.
        self._marks = mmap.mmap(-1, len(self._numbers) + 1)
        self._others: set[str] = set()  # This trainer has not sent them, and another may.
        self._live: list[weakref.ref[Watched]] = []
        self._is_sealed = False

    @property
    def names(self) -> frozenset[str] | None:
        """`None` for all."""
        if self._marks[0]:
            return None
        return frozenset([*self._others, *(name for name, number in self._numbers.items() if self._marks[number])])

    def watch(self, root: str, values: dict[str, Any], written: Iterable[str] = ()) -> "Watched":
        watched = object.__new__(Watched)
        object.__setattr__(watched, "_watch", (self, root, set(written)))
        own(watched).update(values)
        self._live.append(weakref.ref(watched))
        return watched

    def note(self, root: str, attribute: str | None, frame: FrameType) -> None:
        """`None` stands for all attributes."""
        name = f"{root}.{attribute}"
        number = 0 if attribute is None else self._numbers.get(name)
        if not self._is_sealed:
            self._mark(name, number)
            for one in self._numbers if attribute is None else [name]:
                self._on_read(one, frame)
        elif not (self._marks[0] or name in self._others or (number is not None and self._marks[number])):
            if number is None and not is_users_frame(frame):  # Libraries probe objects for all kinds of names.
                return
            raise SettingsError(
                f"{name if attribute else f'All of {root}'} is read only now, after the loader was built. The server "
                f"shares this build with every trainer that agrees in what was read by then, so the value may be "
                "another trainer's. Read it in the served function, or in the dataset's constructor."
            )

    def _mark(self, name: str, number: int | None) -> None:
        if number is None:
            self._others.add(name)
        else:
            self._marks[number] = 1

    def seal(self, served: Any) -> list[str]:
        """Where a namespace outlives the call, every name that the code within reach of `served` mentions counts.

        Returns those of them that were sent.
        """
        if any(ref() is not None for ref in self._live):
            gc.collect()
        roots = {_watch(one)[1] for ref in self._live if (one := ref()) is not None}
        kept = {f"{root}.{word}" for word in (_mentioned(served) if roots else ()) for root in roots}
        for name in kept:
            self._mark(name, self._numbers.get(name))
        self._is_sealed = True
        return sorted(kept & self._numbers.keys())


class Watched(Namespace):
    """A namespace, as the served function gets it. Its copies are watched too."""

    __slots__ = ("_watch",)

    def __new__(cls, *_: Any, **values: Any) -> Any:
        return Namespace(**values)  # For `type(args)(...)`.

    def __getattribute__(self, name: str) -> Any:
        reads, root, written = _watch(self)
        frame = sys._getframe(1)
        if name == "__dict__":
            if not frame.f_globals.get("__name__", "").startswith("batchwire_server."):
                reads.note(root, None, frame)
        elif not name.startswith("__") and name not in written and not hasattr(Namespace, name):
            reads.note(root, name, frame)
        value = object.__getattribute__(self, name)
        return value.refuse() if type(value) is Absent else value

    def __setattr__(self, name: str, value: Any) -> None:
        _watch(self)[2].add(name)
        object.__setattr__(self, name, value)

    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)

    def __copy__(self) -> "Watched":
        reads, root, written = _watch(self)
        return reads.watch(root, own(self), written)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Watched":
        memo[id(self)] = twin = self.__copy__()
        own(twin).update(copy.deepcopy(own(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        reads, root, _ = _watch(self)
        reads.note(root, None, sys._getframe(0))
        return Namespace, (), dict(own(self))


Watched.__name__ = "Namespace"  # In its repr, which a script may make the name of a cache from.


def own(watched: Watched) -> dict[str, Any]:
    """Its attributes, with no read noted."""
    values: dict[str, Any] = object.__getattribute__(watched, "__dict__")
    return values


def readable(watched: Watched) -> dict[str, Any]:
    """The attributes that may still be read, once the call is over."""
    reads, root, written = _watch(watched)
    if (names := reads.names) is None:
        return own(watched)
    return {key: value for key, value in own(watched).items() if key in written or f"{root}.{key}" in names}


def written_to(watched: Watched) -> set[str]:
    return _watch(watched)[2]


def _watch(watched: Watched) -> tuple[Reads, str, set[str]]:
    found: tuple[Reads, str, set[str]] = object.__getattribute__(watched, "_watch")
    return found


def _mentioned(served: Any) -> set[str]:
    codes: set[CodeType] = set()
    for place in walk({"served": served}, enters=lambda place: not is_a(place.value, (Watched, Reads))):
        if type(value := place.value) is FunctionType:
            codes.add(value.__code__)
        elif any(type(one) is Watched for one in (namespace(value) or {}).values()):
            # The walk leaves out the methods of a library's class.
            for method in (one for kind in type(value).__mro__ for one in vars(kind).values()):
                with suppress(AttributeError):
                    codes.add(getattr(method, "fget", method).__code__)
    return {word for code in codes for word in _words(code)}


def _words(code: CodeType) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        for one in constant if type(constant) in (tuple, frozenset) else [constant]:
            if type(one) is CodeType:
                yield from _words(one)
            elif type(one) is str and one.isidentifier():
                yield one
