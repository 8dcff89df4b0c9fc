"""The fields of a sample or batch: its leaves, each named by its path."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from batchwire.wire.codec.containers import container_of
from batchwire.wire.codec.types.kind import ITSELF
from batchwire.wire.codec.types.registry import kind_of

_SCALARS = (bool, int, float, str, bytes, type(None), np.generic)
_MAX_DEPTH = 16

_Details = list[tuple[Any, str, int]]  # Values that are yet to be walked, each with its path and its depth.


def _is_one_field(value: Any) -> bool:
    """Whether a container counts as a leaf, as a list of plain values does. Fingerprints rest on this."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        mixed = isinstance(value, tuple) and len({type(item) for item in value}) > 1
        return not mixed and all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, set | frozenset | complex | np.ndarray)


def flatten(
    value: Any, path: str = "", depth: int = 0, *, typed: bool = True, details: bool = True
) -> Iterator[tuple[str, Any]]:
    """(path, leaf) pairs, such as ("targets.0.boxes", tensor). Without `typed`, as the first release found them.

    `details` are what types keep for themselves, such as a scan's header or a graph's slices. There may be hundreds,
    so they come after all other fields.
    """
    later: _Details = []
    yield from _walk(value, path, depth, later if typed else None)
    for detail in later if details else ():  # It may grow meanwhile.
        yield from _walk(*detail, later)


def _walk(value: Any, path: str, depth: int, later: _Details | None) -> Iterator[tuple[str, Any]]:
    children = _children(value, path, depth, later) if depth < _MAX_DEPTH else []
    if not children:
        yield path or "value", value
    for key, child in children:
        if key is ITSELF and child is value:
            yield path or "value", value
        else:
            yield from _walk(child, _joined(path, key), depth + 1, later)


def _children(value: Any, path: str, depth: int, later: _Details | None) -> list[tuple[Any, Any]]:
    kind = kind_of(value)
    try:
        if kind is not None and later is not None:
            shown, details = kind.fields(value)
            later += [(detail, _joined(path, key), depth + 1) for key, detail in details.items()]
            return list(shown.items())
        container = None if _is_one_field(value) else container_of(value)
        return [] if container is None else list(container.items(value))
    except Exception:
        if kind is None:
            raise
        return []  # Such as a lazy stack of uneven members, read as a mapping. Sending it reports any real fault.


def _joined(path: str, key: Any) -> str:
    return path if key is ITSELF else f"{path}.{key}" if path else str(key)


def outline(leaf: Any) -> dict[str, Any]:
    """A leaf's dtype and shape."""
    if isinstance(leaf, torch.Tensor | np.ndarray | np.generic) and not getattr(leaf, "is_nested", False):
        return {"dtype": str(leaf.dtype).removeprefix("torch."), "shape": list(leaf.shape)}
    if isinstance(leaf, torch.Tensor):
        return {"dtype": f"nested {str(leaf.dtype).removeprefix('torch.')}", "shape": [leaf.size(0)]}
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
        except RuntimeError:  # A subclass that only wraps other tensors.
            return None
        except TypeError:
            return leaf.detach().to(torch.complex64 if leaf.is_complex() else torch.float32).numpy(force=True)
    return np.asarray(leaf) if not isinstance(leaf, type) and hasattr(leaf, "__array_interface__") else None
