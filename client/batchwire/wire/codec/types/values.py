"""Small values that hold no tensors: paths, shapes, dtypes, slices, dates and the like."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from batchwire.wire.codec.arrays import TORCH_DTYPES, Unsupported
from batchwire.wire.codec.types.kind import ITSELF, Fields, Kind, Parts, listed


def _span(value: Any) -> list[Any]:
    return [value.start, value.stop, value.step]


def _spread(cls: Any, arguments: Any) -> Any:
    return cls(*listed(arguments))


def _call(cls: Any, argument: Any) -> Any:
    return cls(argument)


def _numpy_name(dtype: np.dtype[Any]) -> str:
    if dtype.kind not in "biufcmMOSU":
        raise Unsupported(f"the NumPy dtype {dtype}, which cannot be sent")
    return dtype.str


_ISO = ("datetime", lambda one: one.isoformat(), lambda cls, text: cls.fromisoformat(text))
# By class: its module, its plain form, and the way back.
_FORMS: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "Size": ("torch", list, lambda cls, extents: cls(listed(extents))),
    "dtype": ("torch", lambda one: str(one).removeprefix("torch."), lambda _, name: TORCH_DTYPES[name]),
    "device": ("torch", str, _call),
    "slice": ("builtins", _span, _spread),
    "range": ("builtins", _span, _spread),
    "datetime": _ISO,
    "date": _ISO,
    "time": _ISO,
    "timedelta": ("datetime", lambda one: [one.days, one.seconds, one.microseconds], _spread),
    "Decimal": ("decimal", str, _call),
    "UUID": ("uuid", str, _call),
}


class Value(Kind):
    """A value that has a plain form."""

    tag = "value"
    classes: ClassVar = {name: form[0] for name, form in _FORMS.items()}
    extensible = means_more = False

    def parts(self, value: Any) -> Parts:
        return {"value": _FORMS[type(value).__name__][1](value)}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        return _FORMS[cls.__name__][2](cls, parts["value"])


class NumpyDtype(Kind):
    """A NumPy dtype."""

    tag = "numpy-dtype"
    classes: ClassVar = {"dtype": "numpy"}
    subclasses = "base"
    extensible = False

    def parts(self, value: Any) -> Parts:
        return {"value": _numpy_name(value)}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        return np.dtype(str(parts["value"]))


class Path(Kind):
    """A path of `pathlib`."""

    tag = "path"
    classes: ClassVar = dict.fromkeys(("Path", "PurePosixPath", "PureWindowsPath"), "pathlib")
    extensible = False

    def parts(self, value: Any) -> Parts:
        return {"value": str(value)}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        return cls(parts["value"])

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return {ITSELF: value}, {}  # Not as text, since a fingerprint must hold when the files move.
