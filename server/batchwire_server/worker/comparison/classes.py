"""What an object holds, and whether another class can stand in for its own."""

import dataclasses
import functools
import inspect
import re
import weakref
from collections import UserDict, UserList, defaultdict
from types import MappingProxyType, MemberDescriptorType
from typing import Any

import numpy as np
import torch

# These arrive as the plain type, which a training step cannot tell from them.
_AS_GOOD: dict[type, type] = {
    defaultdict: dict,
    MappingProxyType: dict,
    bytearray: bytes,
    np.str_: str,
    np.bytes_: bytes,
    np.memmap: np.ndarray,
    torch.Size: tuple,
    torch.nn.Parameter: torch.Tensor,
}
# What `namedtuple` and `dataclass` write themselves, and what has done its work once the object is built.
_GENERATED = re.compile(
    r"_(make|replace|asdict)|__(new|init|post_init|repr|eq|hash|[lg][te]|(set|del)attr|getnewargs|[gs]etstate|reduce"
    r"|replace|class_getitem|annotate(_func)?)__"
)


def comes_from(value: Any, package: str, name: str) -> bool:
    """Whether it is an instance of a library's class, with no need to import the library."""
    return any(base.__name__ == name and base.__module__.partition(".")[0] == package for base in type(value).__mro__)


def is_picture(value: Any) -> bool:
    return comes_from(value, "PIL", "Image")


def is_as_good(own: Any, served: Any) -> bool:
    is_opened_picture = type(own).__module__.startswith("PIL.") and is_picture(own) and is_picture(served)
    return is_opened_picture or _AS_GOOD.get(type(own)) is type(served)


def is_stand_in(own: Any, served: Any) -> bool:
    """Whether both are namedtuples, or both dataclasses, of one name."""
    is_record = record_fields(own) is not None and record_fields(served) is not None
    is_alike = isinstance(own, tuple) == isinstance(served, tuple) and type(own).__name__ == type(served).__name__
    return is_record and is_alike


def record_fields(value: Any) -> tuple[str, ...] | None:
    if isinstance(value, tuple):
        return getattr(value, "_fields", None)
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return tuple(field.name for field in dataclasses.fields(value)) if is_instance else None


def own_methods(record: Any) -> list[str]:
    """The methods and properties that the author of a namedtuple or dataclass wrote."""
    kinds = (property, functools.cached_property, functools.partialmethod, classmethod, staticmethod)
    written = {
        name
        for base in type(record).__mro__
        if base.__module__ not in ("builtins", "typing", "abc")
        for name, member in vars(base).items()
        if isinstance(member, kinds) or inspect.isfunction(member) or hasattr(member, "__wrapped__")
    }
    return sorted(name for name in written - set(record_fields(record) or ()) if not _GENERATED.fullmatch(name))


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, without its caches and without the items that it holds as a container."""
    kind: Any = type(value)
    found = dict(getattr(value, "__dict__", {}))
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            slots = [name for name, member in vars(base).items() if isinstance(member, MemberDescriptorType)]
            found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    # What a class leaves out of its pickles does not come out of a local loader's workers either.
    if found and kind.__getstate__ is not object.__getstate__ and (kept := _pickled_names(value)) & found.keys():
        found = {name: held for name, held in found.items() if name in kept}
    if isinstance(value, UserDict | UserList):
        found.pop("data", None)
    return {name: held for name, held in found.items() if not _is_cache(kind, name, held)}


def _pickled_names(value: Any) -> set[Any]:
    try:
        state = value.__getstate__()
    except Exception:  # The usual way for a class to refuse pickling.
        return set()
    return set(state) if isinstance(state, dict) else set()


def _is_cache(kind: type, name: str, held: Any) -> bool:
    if isinstance(held, weakref.ref) or isinstance(getattr(kind, name, None), functools.cached_property):
        return True
    return name == "__orig_class__" or (name.startswith("_") and "cache" in name)
