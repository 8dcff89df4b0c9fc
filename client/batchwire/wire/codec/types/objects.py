"""Objects of the user's own classes, which travel as their attributes or through registered functions."""

import dataclasses
import enum
from collections import OrderedDict
from functools import lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch

from batchwire.errors import DataError, SettingsError
from batchwire.wire.codec.arrays import Unsupported
from batchwire.wire.codec.registration import BUILT_IN_BASES, BY_CLASS, full_name, line_to_add, wire_name
from batchwire.wire.codec.types.kind import ITSELF, Fields, Kind, Parts

CONTENTS = "[]"  # The part for what a tensor, a list or the like holds itself. No attribute has this name.
_IS_OWN_DICT = "{}"  # The part that marks a dict which serves as its own `__dict__`.
_BASES: tuple[Any, ...] = (OrderedDict, *BUILT_IN_BASES, np.ndarray, SimpleNamespace, object)
_PLAIN_COPIES: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__, bytes: bytes.__bytes__}


@lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, Any]:
    members = [item for base in reversed(cls.__mro__) if "__slots__" in vars(base) for item in vars(base).items()]
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def attributes(value: Any) -> Parts:
    """Read past any `__getattr__` or property, as `set_attributes` writes them."""
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    found.pop("__orig_class__", None)  # typing's note on an object that was made as `Generic[T]()`.
    for name, slot in _slots(value.__class__).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def set_attributes(value: Any, parts: Parts) -> Any:
    cls, slots = type(value), _slots(value.__class__)
    for name, part in parts.items():
        if name in slots:
            slots[name].__set__(value, part)
        elif cls.__dictoffset__:
            vars(value)[name] = part
        else:
            raise _differs(cls, f"has no slot for {name!r}")
    return value


def _differs(cls: type, how: str) -> SettingsError:
    return SettingsError(f"The trainer's {full_name(cls)} {how}. Register the same class on both sides.")


class Object(Kind):
    """An object as its attributes, and its contents if it extends a built-in class."""

    tag = "object"

    def matches(self, cls: type) -> bool:
        return cls in BY_CLASS and BY_CLASS[cls].flatten is None and not issubclass(cls, torch.Tensor)

    def parts(self, value: Any) -> Parts:
        if isinstance(value, enum.Enum):
            return {CONTENTS: value.value}
        base = next(base for base in _BASES if isinstance(value, base))
        if base in (SimpleNamespace, object):
            return attributes(value)
        if base is np.ndarray:
            return {CONTENTS: np.asarray(value), **attributes(value)}
        if base in _PLAIN_COPIES:
            return {CONTENTS: _PLAIN_COPIES[base](value), **attributes(value)}
        if issubclass(base, dict):
            is_own = getattr(value, "__dict__", None) is value if type(value).__dictoffset__ else False
            return {CONTENTS: dict(base.items(value)), **({_IS_OWN_DICT: True} if is_own else attributes(value))}
        items = base(base.__iter__(value))
        if base is tuple and hasattr(value, "_fields"):
            items = dict(zip(value._fields, items, strict=True))
        return {CONTENTS: items, **attributes(value)}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        if issubclass(cls, enum.Enum):
            try:
                return cls(parts[CONTENTS])
            except ValueError:
                raise _differs(cls, f"has no member with the value {parts[CONTENTS]!r:.100}") from None
        base = next(base for base in _BASES if issubclass(cls, base))
        if (CONTENTS in parts) == (base in (SimpleNamespace, object)):
            raise _differs(cls, "has other base classes than the server's")
        value = _new(cls, base, parts.pop(CONTENTS, None))
        if parts.pop(_IS_OWN_DICT, False):
            object.__setattr__(value, "__dict__", value)
        set_attributes(value, parts)
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            if field.init and not hasattr(value, field.name):
                raise _differs(cls, f"has a field {field.name!r}, which the server's lacks")
        return value

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        parts = self.parts(value)
        parts.pop(_IS_OWN_DICT, None)
        if isinstance(contents := parts.get(CONTENTS), dict):  # Many dicts repeat their items as attributes.
            parts = {name: part for name, part in parts.items() if contents.get(name, ITSELF) is not part}
        return {ITSELF if name == CONTENTS else name: part for name, part in parts.items()}, {}


def _new(cls: Any, base: Any, contents: Any) -> Any:
    """No code of the class runs, since it has already done its work on the server."""
    if base is np.ndarray:
        return np.ndarray.view(contents, cls)
    is_record = base is tuple and hasattr(cls, "_fields")
    due: Any = dict if is_record or base is OrderedDict else base
    if base not in (SimpleNamespace, object) and type(contents) is not due:
        raise _differs(cls, "has other base classes than the server's")
    if is_record:
        if tuple(contents) != cls._fields:
            raise _differs(cls, f"has the fields {cls._fields}, and the server's has others")
        return tuple.__new__(cls, contents.values())
    if base in (*_PLAIN_COPIES, tuple, frozenset):
        return base.__new__(cls, contents)
    value = base.__new__(cls)
    if issubclass(base, dict):
        for key, item in contents.items():
            base.__setitem__(value, key, item)
    elif contents is not None:
        base.__init__(value, contents)
    return value


class Converted(Kind):
    """An object as whatever its registered `flatten` returns."""

    tag = "converted"

    def matches(self, cls: type) -> bool:
        return cls in BY_CLASS and BY_CLASS[cls].flatten is not None

    def parts(self, value: Any) -> Parts:
        flatten: Any = BY_CLASS[type(value)].flatten
        if type(flat := flatten(value)) is type(value):
            raise Unsupported(f"a {full_name(type(value))}, whose flatten returned another. Return its parts")
        return {"value": flat}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        unflatten: Any = BY_CLASS[cls].unflatten
        flat = parts["value"]
        try:
            return unflatten(flat)
        except Exception as error:
            raise DataError(f"The unflatten of {full_name(cls)} raised {type(error).__name__}: {error}") from error

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return {ITSELF: self.parts(value)["value"]}, {}


class TensorSubclass(Kind):
    """A tensor as its values and its attributes."""

    tag = "tensor"
    classes: ClassVar = {"Tensor": "torch"}
    subclasses = "warn"

    def parts(self, value: Any) -> Parts:
        cls = type(value)
        if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Unsupported(
                f"a {full_name(cls)}, which wraps other tensors. "
                f"Add {line_to_add(wire_name(cls), True)} on the server and on the trainer"
            )
        is_kept = cls in BY_CLASS or self.known_base(cls) is not torch.Tensor
        return {CONTENTS: torch.Tensor.as_subclass(value, torch.Tensor), **(attributes(value) if is_kept else {})}

    def is_optional(self, cls: type, part: str) -> bool:
        return part != CONTENTS and cls not in BY_CLASS

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        data = parts.pop(CONTENTS)
        return set_attributes(data if cls is torch.Tensor else torch.Tensor.as_subclass(data, cls), parts)

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return {ITSELF: value, **{name: part for name, part in self.parts(value).items() if name != CONTENTS}}, {}
