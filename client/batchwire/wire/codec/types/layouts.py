"""Tensors whose values do not lie row by row: channels-last, sparse and nested ones.

torch trusts indices and offsets, so a sparse or a jagged tensor is checked and built on the CPU, and then moved.
"""

import inspect
from typing import Any, ClassVar

import torch

from batchwire.wire.codec.arrays import is_channels_last
from batchwire.wire.codec.types.kind import ITSELF, Fields, Kind, Parts, listed

_COMPRESSED = {str(one): one for one in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)}
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_TAKES_SEQLEN = "max_seqlen" in inspect.signature(torch.nested.nested_tensor_from_jagged).parameters


class _Layout(Kind):
    """A kind that a tensor has by its layout, whatever its class."""

    classes: ClassVar = {"Tensor": "torch"}
    extensible = False

    def class_of(self, value: Any) -> type:
        return torch.Tensor

    def moves_whole(self, cls: type) -> bool:
        return True


class ChannelsLast(_Layout):
    """It travels in the order of its memory, so no pinning or move can undo the format."""

    tag = "channels-last"
    means_more = False

    def parts(self, value: Any) -> Parts:
        return {"data": value.movedim(1, -1)}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        return torch.movedim(parts["data"], -1, 1)

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return {ITSELF: value}, {}

    def moves_whole(self, cls: type) -> bool:
        return False


class Sparse(_Layout):
    """A sparse tensor of any layout."""

    tag = "sparse"

    def parts(self, value: Any) -> Parts:
        value, parts = value.detach(), {"layout": str(value.layout), "shape": list(value.shape)}
        if value.layout is torch.sparse_coo:
            return {**parts, "indices": value._indices(), "values": value._values(), "coalesced": value.is_coalesced()}
        if value.layout in _BY_ROWS:
            return {**parts, "starts": value.crow_indices(), "indices": value.col_indices(), "values": value.values()}
        return {**parts, "starts": value.ccol_indices(), "indices": value.row_indices(), "values": value.values()}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        indices, values, shape = parts["indices"], parts["values"], parts["shape"]
        if parts["layout"] == str(torch.sparse_coo):
            options = {"check_invariants": True, "is_coalesced": parts["coalesced"], "device": "cpu"}
            return torch.sparse_coo_tensor(indices, values, shape, **options)
        starts, options = parts["starts"], {"layout": _COMPRESSED[parts["layout"]], "device": "cpu"}
        _check_offsets(starts, indices.shape[-1])
        torch.sparse_compressed_tensor(
            starts, _sorted_by_row(starts, indices), values, shape, check_invariants=True, **options
        )
        return torch.sparse_compressed_tensor(starts, indices, values, shape, check_invariants=False, **options)

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        parts = self.parts(value)
        return {ITSELF: value, "indices": parts.pop("indices"), "values": parts.pop("values")}, parts


def _sorted_by_row(starts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """torch's check also wants each row in order, which SciPy's matrices often are not."""
    if not indices.numel():
        return indices
    places = torch.arange(indices.shape[-1], dtype=starts.dtype, device="cpu").expand(indices.shape).contiguous()
    rows = torch.searchsorted(starts, places, right=True)
    if bool(((indices.diff() > 0) | (rows.diff() > 0)).all()):
        return indices
    indices, order = indices.sort()
    return indices.gather(-1, rows.gather(-1, order).argsort(dim=-1, stable=True))


def _check_offsets(offsets: torch.Tensor, end: int) -> None:
    is_whole = offsets.dtype in (torch.int32, torch.int64)
    if not is_whole or offsets.lt(0).any() or offsets.gt(end).any() or offsets.diff().lt(0).any():
        raise ValueError("offsets that do not fit their values")


class Nested(_Layout):
    """A nested tensor of the strided layout."""

    tag = "nested"

    def parts(self, value: Any) -> Parts:
        return {"dtype": value.dtype, "rows": list(value.detach().unbind())}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        if not all(isinstance(row, torch.Tensor) for row in listed(parts["rows"])):
            raise ValueError("a nested tensor of something else than tensors")
        return torch.nested.nested_tensor(parts["rows"], dtype=parts["dtype"], device="cpu")

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return {ITSELF: value, **dict(enumerate(value.detach().unbind()))}, {}

    def pins_itself(self, cls: type) -> bool:
        return True  # Its rows were copied into one buffer.


class Jagged(_Layout):
    """A nested tensor of the jagged layout."""

    tag = "jagged"
    shared = ("offsets", "lengths")  # torch lets two of them meet in an operation only if these are the same objects.

    def parts(self, value: Any) -> Parts:
        offsets, lengths = value.offsets(), value.lengths()
        return {"values": value.values(), "offsets": offsets, "lengths": lengths, "dim": value._ragged_idx}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        values, offsets, lengths, dim = parts["values"], parts["offsets"], parts["lengths"], parts["dim"]
        if not 1 <= dim <= values.ndim or offsets.ndim != 1 or not len(offsets):
            raise ValueError("a jagged tensor with no jagged dimension")
        end = values.shape[dim - 1]
        if lengths is None:
            _check_offsets(offsets, end)
        elif lengths.shape != offsets[1:].shape:
            raise ValueError("lengths that do not fit their offsets")
        else:
            _check_offsets(torch.stack([offsets[:-1], offsets[:-1] + lengths], 1), end)
        sizes = offsets.diff() if lengths is None else lengths
        # Known here for nothing. torch would wait for the device to learn them.
        bounds = {"min_seqlen": int(sizes.min()), "max_seqlen": int(sizes.max())} if len(sizes) else {}
        return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, dim, **bounds if _TAKES_SEQLEN else {})

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        parts = self.parts(value)
        return {ITSELF: value, "values": parts.pop("values"), "offsets": parts.pop("offsets")}, parts


LAYOUTS = CHANNELS_LAST, _SPARSE, _NESTED, _JAGGED = ChannelsLast(), Sparse(), Nested(), Jagged()


def layout_of(tensor: torch.Tensor) -> Kind | None:
    if tensor.is_nested:
        return _NESTED if tensor.layout is torch.strided else _JAGGED
    if tensor.layout is torch.strided:
        return CHANNELS_LAST if is_channels_last(tensor) else None
    return _SPARSE if tensor.layout is torch.sparse_coo or str(tensor.layout) in _COMPRESSED else None
