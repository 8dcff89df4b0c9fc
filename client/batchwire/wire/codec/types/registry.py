"""The registry of types: which kind a value is, and how its class is named on the wire and found again.

Encoding, decoding, moves to a device, previews and fingerprints ask here first, and then `containers`.
"""

from functools import lru_cache
from typing import Any

import torch

from batchwire.errors import SettingsError, quoted
from batchwire.wire.codec.arrays import Unsupported
from batchwire.wire.codec.registration import (
    BY_CLASS,
    BY_NAME,
    full_name,
    line_to_add,
    travels_as_attributes,
    wire_name,
)
from batchwire.wire.codec.types import graphs, monai, tensordicts, values, vision
from batchwire.wire.codec.types.kind import Kind, library
from batchwire.wire.codec.types.layouts import CHANNELS_LAST, LAYOUTS, layout_of
from batchwire.wire.codec.types.objects import Converted, Object, TensorSubclass, attributes

_OBJECT, _CONVERTED, _TENSOR = Object(), Converted(), TensorSubclass()
_BUILT_IN = (  # The first that matches is taken.
    values.Value(),
    values.NumpyDtype(),
    values.Path(),
    vision.TvTensor(),
    vision.PillowImage(),
    monai.MetaTensor(),
    monai.MonaiEnum(),
    graphs.Graph(),
    graphs.GraphIndex(),
    tensordicts.NonTensor(),
    tensordicts.Unbatched(),
    tensordicts.LazyStack(),
    tensordicts.TensorDict(),
    tensordicts.TensorClass(),
)
_MAPPED_TENSOR = "tensordict.memmap.MemoryMappedTensor"  # Its attributes only tell of a file on the server.
KINDS = {kind.tag: kind for kind in (*_BUILT_IN, *LAYOUTS, _OBJECT, _CONVERTED, _TENSOR)}


def kind_of(value: Any) -> Kind | None:
    """`None` for a plain value or container, and for an object that nobody has registered."""
    cls = value.__class__
    if cls is torch.Tensor:
        return layout_of(value)
    kind = _kind_of_class(cls)
    if kind is not _CONVERTED and isinstance(value, torch.Tensor):
        layout = layout_of(value)
        if layout not in (None, CHANNELS_LAST):
            return layout
        return kind or (_TENSOR if attributes(value) and full_name(cls) != _MAPPED_TENSOR else layout)
    return kind


def _kind_of_class(cls: type) -> Kind | None:
    kind = _built_in(cls)
    if cls not in BY_CLASS:
        return kind
    if _CONVERTED.matches(cls):
        return _CONVERTED
    if kind is not None and (kind.extensible or _is_the_librarys(kind, cls)):
        return kind
    return _TENSOR if issubclass(cls, torch.Tensor) else _OBJECT


@lru_cache(maxsize=1024)
def _built_in(cls: type) -> Kind | None:
    return next((kind for kind in _BUILT_IN if kind.matches(cls)), None)


def _is_the_librarys(kind: Kind, cls: type) -> bool:
    """Whether the trainer can do without this very class, such as a `PosixPath` or a `JpegImageFile`."""
    base = kind.known_base(cls)
    if base is None or base is cls:
        return base is cls
    return library(cls) == library(base) and not isinstance(kind, graphs.Graph | TensorSubclass)


def name_class(kind: Kind, value: Any) -> dict[str, str]:
    """The entries of a node that name the value's class, with a `warning` if the trainer gets less than that."""
    cls = kind.class_of(value)
    base = kind.known_base(cls)
    if base is not None and _is_the_librarys(kind, cls):
        return {"name": base.__name__}
    if cls in BY_CLASS:
        return {"name": wire_name(cls), "module": cls.__module__}
    if base is None or kind.subclasses == "refuse":
        raise Unsupported(f"a {full_name(cls)}. {how_to_register(cls)}")
    if kind.subclasses == "base":
        return {"name": base.__name__}
    lost = f", without its attributes ({', '.join(attributes(value))})" if base is torch.Tensor else ""
    warning = f"A {full_name(cls)} in the batch arrives as a plain {base.__name__}{lost}. {how_to_register(cls)}."
    return {"name": base.__name__, "warning": warning}


def how_to_register(cls: type) -> str:
    line = line_to_add(wire_name(cls), not travels_as_attributes(cls))
    return f"To keep it, add {line} to a module that the server loads, and to the trainer"


def find_class(kind: Kind, node: dict[str, Any]) -> Any:
    """The class that a node names, from one of the trainer's own tables."""
    name = node["name"]
    if "module" not in node:
        return kind.load(name)
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r:.100} is not the name of a class")
    line = line_to_add(name, kind is _CONVERTED)
    if (entry := BY_NAME.get(name)) is None:
        raise SettingsError(
            f"The batch holds a {name} (on the server, from {quoted(node['module'])!r:.200}), which this trainer has "
            f"not registered. Import the class, and add this line before the loop:\n    {line}"
        )
    if kind is not _kind_of_class(entry.cls) and not (kind.extensible and kind is _built_in(entry.cls)):
        raise SettingsError(
            f"The trainer's {full_name(entry.cls)} is not the class that the server has under that name, or is not "
            f"registered in the same way. The server has:\n    {line}"
        )
    return entry.cls
