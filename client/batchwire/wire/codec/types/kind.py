"""What every entry of the registry of types provides."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any, ClassVar, Literal

import torch

from batchwire.errors import SettingsError

Parts = dict[str, Any]
Fields = dict[Any, Any]

ITSELF = object()  # The key of a field that takes its holder's own path.

_LIBRARIES = ("torch", "torchvision", "monai", "torch_geometric", "tensordict")
_PACKAGES = {"PIL": "pillow"}


class Kind:
    """A family of classes that are taken apart into named parts, and built again, in one way."""

    tag: ClassVar[str]  # The `t` of its node in a frame's tree.
    # The module of each class that needs no registration. Nothing else is ever imported for a batch.
    classes: ClassVar[Mapping[str, str]] = {}
    # A subclass that is not registered: is sent as its base, is so with a warning, or is refused.
    subclasses: ClassVar[Literal["base", "warn", "refuse"]] = "refuse"
    extensible: ClassVar[bool] = True  # Whether `parts` and `build` also do for a registered subclass.
    means_more: ClassVar[bool] = True  # Than the plain form that it has without "types", if it has one.
    shared: ClassVar[tuple[str, ...]] = ()  # Parts that stay one tensor where several values hold the same.

    def parts(self, value: Any) -> Parts:
        raise NotImplementedError

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        """`parts` came over the network, and those that move are on `device`."""
        raise NotImplementedError

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        """What previews show, and the details that only comparisons need."""
        return {ITSELF: value}, self.parts(value)

    def stays_on_cpu(self, part: str) -> bool:
        return False

    def is_optional(self, cls: type, part: str) -> bool:
        """Whether what cannot be sent of this part is left out with a warning, in place of an error."""
        return False

    def moves_whole(self, cls: type) -> bool:
        """Whether it is built on the CPU and then moved by its `to`, in place of a move of its parts."""
        return _has_own(cls, "to")

    def pins_itself(self, cls: type) -> bool:
        return _has_own(cls, "pin_memory")

    def class_of(self, value: Any) -> type:
        return type(value)

    def matches(self, cls: type) -> bool:
        return self.known_base(cls) is not None

    def known_base(self, cls: type) -> type | None:
        """The nearest of `classes`. It goes by names, so that the server imports no library to ask."""
        known = (base for base in cls.__mro__ if base.__name__ in self.classes)
        return next((base for base in known if library(base) == self.classes[base.__name__].partition(".")[0]), None)

    def load(self, name: str) -> Any:
        return load(self.classes[name], name)


def listed(part: Any) -> list[Any]:
    """For a part that is about to be spread out. A range or an empty tensor could be endless, at no cost to send."""
    if type(part) is not list:
        raise ValueError(f"a {type(part).__name__} in place of a list")
    return part


def library(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def load(module: str, name: str) -> Any:
    """`module` is always one that our own code names."""
    try:
        return getattr(import_module(module), name)
    except Exception as error:  # A library that does not fit this torch raises all sorts.
        root = module.partition(".")[0]
        package = _PACKAGES.get(root, root)
        raise SettingsError(
            f"The batch holds a {module}.{name}, which this trainer cannot import ({error}). Install the server's "
            f"version with `pip install {package}`, or return plain tensors from the collate function."
        ) from error


def _has_own(cls: type, method: str) -> bool:
    """A library's method does no more than we do with the parts, and a user's may."""
    function = getattr(cls, method, None)
    return inspect.isfunction(function) and library(function) not in _LIBRARIES
