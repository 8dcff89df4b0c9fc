"""The differences between two tensors, NumPy arrays or pictures."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from batchwire.wire.codec.arrays import Array
from batchwire_server.ipc.jobs import Difference

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_COMPRESSED = {
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}

_Found = Iterator[Difference]


def of_tensors(own: torch.Tensor, served: torch.Tensor, path: str) -> _Found:
    if own.requires_grad and not served.requires_grad:
        yield Difference(path, "format", "requires_grad=True", "requires_grad=False", harmless=True)
    for aspect, tell in (("format", _layout), ("dtype", _dtype), ("shape", _shape)):
        if tell(own) != tell(served):
            yield Difference(path, aspect, tell(own), tell(served))
            return
    if own.is_nested:
        for place, (one, other) in enumerate(zip(own.detach().unbind(), served.detach().unbind(), strict=True)):
            yield from of_tensors(one, other, f"{path}[{place}]")
    elif own.layout is torch.strided:
        if _memory_format(own) != _memory_format(served):
            yield Difference(path, "format", _memory_format(own), _memory_format(served))
        yield from _values(_numbers(own), _numbers(served), path)
    else:
        if own.is_sparse and own.is_coalesced() and not served.is_coalesced():
            yield Difference(path, "format", "a coalesced tensor", "an uncoalesced one")
        for (name, one), other in zip(_sparse_parts(own).items(), _sparse_parts(served).values(), strict=True):
            yield from of_ndarrays(_numbers(one), _numbers(other), f"{path}.{name}()")


def of_ndarrays(own: Array, served: Array, path: str) -> _Found:
    if own.dtype.newbyteorder("=") != served.dtype.newbyteorder("="):
        yield Difference(path, "dtype", _dtype(own), _dtype(served))
    elif own.shape != served.shape:
        yield Difference(path, "shape", f"shape {list(own.shape)}", f"shape {list(served.shape)}")
    else:
        yield from _values(own, served, path)


def of_pictures(own: Any, served: Any, path: str) -> _Found:
    if own.mode != served.mode:
        yield Difference(path, "dtype", f"mode {own.mode}", f"mode {served.mode}")
        return
    yield from of_ndarrays(np.asarray(own), np.asarray(served), f"np.asarray({path})")
    colors, others = (np.array(picture.getpalette("RGBA") or [], np.uint8) for picture in (own, served))
    yield from of_ndarrays(colors, others, f"{path}.getpalette('RGBA')")
    if lost := sorted(map(str, own.info.keys() - served.info.keys())):
        # Of all that a file says about its picture, only this changes the pixels that a conversion gives.
        harmless = "transparency" not in lost
        yield Difference(f"{path}.info", "keys", ", ".join(lost), "none of these", harmless=harmless)


def _values(own: Array, served: Array, path: str) -> _Found:
    unequal = (own != served) & ((own == own) | (served == served))  # Only NaN and NaT differ from themselves.
    if count := np.count_nonzero(unequal):
        place = tuple(map(int, np.unravel_index(np.argmax(unequal), own.shape)))
        where = f" at {list(place)}" if place else ""
        share = f" ({count:,} of {own.size:,} values differ)" if place else ""
        yield Difference(path, "value", f"{own[place]!s}{where}", f"{served[place]!s}{share}")


def _numbers(tensor: torch.Tensor) -> Array:
    plain = tensor.as_subclass(torch.Tensor).detach()
    try:
        return plain.numpy(force=True)
    except TypeError:  # NumPy lacks the dtype. The wider one holds each of its values exactly.
        return plain.to(torch.complex64 if plain.is_complex() else torch.float32).numpy(force=True)


def _sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    tensor = tensor.detach().coalesce() if tensor.is_sparse else tensor.detach()
    return {name: getattr(tensor, name)() for name in _COMPRESSED.get(tensor.layout, ("indices", "values"))}


def _layout(tensor: torch.Tensor) -> str:
    return f"a {'nested ' * tensor.is_nested}tensor of layout {tensor.layout}"


def _dtype(values: Any) -> str:
    return f"dtype {values.dtype}"


def _shape(tensor: torch.Tensor) -> str:
    return f"{tensor.size(0):,} components" if tensor.is_nested else f"shape {list(tensor.shape)}"


def _memory_format(tensor: torch.Tensor) -> str:
    """Any other strides are those of a view, which no kernel relies on."""
    other = _CHANNELS_LAST.get(tensor.ndim)
    is_other = other is not None and tensor.is_contiguous(memory_format=other) and not tensor.is_contiguous()
    return f"memory format {other if is_other else torch.contiguous_format}"
