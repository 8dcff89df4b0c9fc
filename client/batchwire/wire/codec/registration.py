"""The classes that a user has registered. This module imports no torch, so neither does `batchwire.register`."""

import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar, overload

from batchwire.errors import SettingsError

Class = TypeVar("Class", bound=type)
Convert = Callable[[Any], Any]

BUILT_IN_BASES = (dict, list, tuple, set, frozenset, str, bytes, int, float)
_OPEN_BASES = (object, SimpleNamespace, *BUILT_IN_BASES)


class Registration(NamedTuple):
    """One registered class, with its functions if it has any."""

    cls: type
    flatten: Convert | None
    unflatten: Convert | None


BY_CLASS: dict[type, Registration] = {}  # It keeps a redefined class, whose objects may still be about.
BY_NAME: dict[str, Registration] = {}


@overload
def register(cls: Class, flatten: Convert | None = None, unflatten: Convert | None = None) -> Class: ...
@overload
def register(*, flatten: Convert | None = None, unflatten: Convert | None = None) -> Callable[[Class], Class]: ...
def register(cls: Any = None, flatten: Convert | None = None, unflatten: Convert | None = None) -> Any:
    """Lets objects of a class be part of a batch. Call it on the server and on the trainer. Also a decorator.

    Args:
        cls: The class. The two sides match it by its name, whatever its module. Subclasses need their own call.
        flatten: Turns an object into anything that a batch can hold. Without it, the object travels as its
            attributes, and is rebuilt without a call of `__init__`.
        unflatten: Turns what `flatten` returned into an object again.
    """
    if cls is None:
        return partial(register, flatten=flatten, unflatten=unflatten)
    if not isinstance(cls, type):
        raise SettingsError(f"register takes a class, not {cls!r}. As a decorator, give it its functions by keyword.")
    name = wire_name(cls)
    if cls in (object, *BUILT_IN_BASES, bool, type(None)) or full_name(cls) == "torch.Tensor":
        raise SettingsError(f"{name} cannot be registered: a batch holds it as it is.")
    if (flatten, unflatten) != (None, None) and not (callable(flatten) and callable(unflatten)):
        raise SettingsError(f"Register {name} with two functions, flatten and unflatten, or with neither.")
    if flatten is None and not travels_as_attributes(cls):
        raise SettingsError(f"The contents of a {name} are not in its attributes. Use {line_to_add(name, True)}.")
    if (other := BY_NAME.get(name)) is not None and not _same_source(other.cls, cls):
        raise SettingsError(
            f"{full_name(cls)} cannot be registered, because {full_name(other.cls)} is, and a class travels under "
            "its name alone. Rename one of them."
        )
    add(Registration(cls, flatten, unflatten))
    return cls


def add(entry: Registration) -> None:
    BY_CLASS[entry.cls] = BY_NAME[wire_name(entry.cls)] = entry


def wire_name(cls: type) -> str:
    """Without the module, since a script is `__main__` on the trainer and has its file's name on the server."""
    return cls.__qualname__.rpartition("<locals>.")[2]


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def line_to_add(name: str, functions: bool) -> str:
    return f"batchwire.register({name}{', flatten=..., unflatten=...' if functions else ''})"


def travels_as_attributes(cls: type) -> bool:
    """Not so for a class that is written in C, unless we know how to reach what it holds."""
    if {"torch.Tensor", "numpy.ndarray", "enum.Enum"} & set(map(full_name, cls.__mro__)):
        return True
    native = (base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType))
    return all(base in _OPEN_BASES for base in native)


def _same_source(one: type, other: type) -> bool:
    """A cell that is run again or a reloaded module, or else one file that was imported under two names."""
    files = [getattr(sys.modules.get(cls.__module__), "__file__", None) for cls in (one, other)]
    return one.__module__ == other.__module__ or (files[0] is not None and files[0] == files[1])
