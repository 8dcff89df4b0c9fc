"""The fields of a sample or batch: its leaves, each named by its path."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from batchwire.wire.codec.containers import container_of

_SCALARS = (bool, int, float, str, bytes, type(None), np.generic)
_MAX_DEPTH = 16


def _is_one_field(value: Any) -> bool:
    """Whether a container counts as a leaf, as a list of plain values does. Fingerprints rest on this."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        mixed = isinstance(value, tuple) and len({type(item) for item in value}) > 1
        return not mixed and all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, set | frozenset | complex | np.ndarray)


def flatten(value: Any, path: str = "", depth: int = 0, *, typed: bool = True) -> Iterator[tuple[str, Any]]:
    """(path, leaf) pairs, such as ("targets.0.boxes", tensor). Without `typed`, as the first release found them."""
    container = container_of(value) if depth < _MAX_DEPTH and not _is_one_field(value) else None
    children = [] if container is None else list(container.items(value))
    if not children:
        yield path or "value", value
    for key, child in children:
        yield from flatten(child, f"{path}.{key}" if path else str(key), depth + 1, typed=typed)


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
