"""A sample or batch as a flat list of named fields."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_SCALARS = (bool, int, float, str, bytes, type(None), np.generic)
_MAX_DEPTH = 16


def flatten(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """(path, leaf) pairs, such as ("targets.0.boxes", tensor). A list of plain values is one leaf."""
    children = _children(value) if depth < _MAX_DEPTH else None
    if not children:
        yield path or "value", value
        return
    for key, child in children:
        yield from flatten(child, f"{path}.{key}" if path else str(key), depth + 1)


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        plain = all(isinstance(item, _SCALARS) for item in value)
        mixed = isinstance(value, tuple) and len({type(item) for item in value}) > 1
        return None if plain and not mixed else list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(vars(value).items()) if isinstance(value, SimpleNamespace) else None


def outline(leaf: Any) -> dict[str, Any]:
    """A leaf's dtype and shape."""
    if isinstance(leaf, torch.Tensor | np.ndarray | np.generic) and not getattr(leaf, "is_nested", False):
        return {"dtype": str(leaf.dtype).removeprefix("torch."), "shape": list(leaf.shape)}
    if isinstance(leaf, list | tuple):
        return {"dtype": " | ".join(sorted({type(item).__name__ for item in leaf})) or "list", "shape": [len(leaf)]}
    return {"dtype": type(leaf).__name__, "shape": []}


def as_array(leaf: Any) -> np.ndarray[Any, Any] | None:
    """The values of a dense tensor, an array or a Pillow image, in a dtype that NumPy can compute with."""
    if isinstance(leaf, torch.Tensor):
        if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_quantized or leaf.is_meta:
            return None
        try:
            return leaf.numpy(force=True)
        except TypeError:
            return leaf.detach().to(torch.complex64 if leaf.is_complex() else torch.float32).numpy(force=True)
    return np.asarray(leaf) if hasattr(leaf, "__array_interface__") else None
