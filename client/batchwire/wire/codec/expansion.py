"""The expansion of compact arrays with torch's operations, so that it can follow the copy to a device.

None of them waits for the device, and all floats move as integers, which keeps every bit of a NaN.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from batchwire.wire.codec.arrays import MASKS, TORCH_DTYPES, Array, Payload, Spec
from batchwire.wire.codec.palette_layout import TABLE_SIZE, PaletteLayout
from batchwire.wire.codec.ragged import COUNT, Ragged

# Values that are looked up at once. Each needs an int32 index, so a whole batch's would take as much as the batch.
# On a larger block torch would wake its other CPU threads, which costs ten times the work where cores are busy.
_CPU_BLOCK, _DEVICE_BLOCK = 2**15, 2**22
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALLOCATED_BYTES = 2**20  # From this size, fresh memory costs more than asking for some that has been used.

Allocate = Callable[[int], Array | torch.Tensor]


class Compact(NamedTuple):
    """A tensor as it came over the wire."""

    spec: Spec
    data: torch.Tensor  # From `checked_bytes`.


def checked_bytes(spec: Spec, payload: Payload) -> torch.Tensor:
    """The payload as a tensor, once its counts and positions have proved in range. A device would not say which."""
    data = payload if isinstance(payload, torch.Tensor) else torch.from_numpy(np.frombuffer(payload, np.uint8))
    _, _, shape, encoding = spec
    if encoding in MASKS and data.numpy().view(np.uint32).max() > shape[1]:
        raise ValueError("a mask with more ones than its rows hold")
    if form := Ragged.of(encoding):
        counts, kept = form.split(shape[0], data.numpy())
        if counts.max() > shape[1] or counts.sum() != len(kept):
            raise ValueError("rows that do not add up to their values")
    layout = PaletteLayout.of(spec)
    if layout and data.numpy()[layout.spans[-1]].view(np.uint32).max(initial=0) >= math.prod(shape):
        raise ValueError("a patch outside its array")
    return data


def expand(spec: Spec, data: torch.Tensor, memory: torch.Tensor | None = None) -> torch.Tensor:
    """The tensor that `checked_bytes` stand for, where they now are. A palette's is made in `memory`, if given.

    To autograd it is no view, as a raw one is none. A view would refuse `detach_`.
    """
    _, name, shape, encoding = spec
    dtype = TORCH_DTYPES[name]
    if layout := PaletteLayout.of(spec):
        if memory is None:
            memory = data.new_empty(math.prod(shape) * dtype.itemsize)
        _look_up(layout, data, memory.view(_BITS[dtype.itemsize]))
        return memory.view(dtype).view(shape).detach()
    if encoding in MASKS:
        counts = data.view(torch.int32).unsqueeze(1)
        ramp = (0, shape[1], 1) if encoding == "ones-first" else (shape[1] - 1, -1, -1)
        return (torch.arange(*ramp, dtype=torch.int32, device=data.device) < counts).to(dtype)
    if form := Ragged.of(encoding):
        split = shape[0] * COUNT.itemsize
        is_kept = expand(("torch", "bool", shape, MASKS[0]), data[:split])
        return data.new_full(shape, form.pad, dtype=dtype).masked_scatter_(
            is_kept, _widen(data[split:], form.dtype.name)
        )
    return _widen(data, encoding).view(shape).detach()


def _widen(data: torch.Tensor, name: str) -> torch.Tensor:
    if name == "uint16":  # torch has few operations for this type.
        return data.view(torch.int16).long().bitwise_and_(0xFFFF)
    return data.view(TORCH_DTYPES[name]).long()


def expand_on_host(spec: Spec, payload: Payload, allocate: Allocate | None) -> torch.Tensor | Array:
    """The tensor or the NumPy array of a palette."""
    library, name, shape, _ = spec
    size, memory = math.prod(shape) * TORCH_DTYPES[name].itemsize, None
    if allocate is not None and size >= _ALLOCATED_BYTES:
        memory = block if isinstance(block := allocate(size), torch.Tensor) else torch.from_numpy(block)
    tensor = expand(spec, checked_bytes(spec, payload), memory)
    return tensor if library == "torch" else tensor.numpy()


def _look_up(layout: PaletteLayout, data: torch.Tensor, out: torch.Tensor) -> None:
    codes, tables, values, positions = (data[span] for span in layout.spans)
    tables, channels = tables.view(out.dtype), layout.channels
    run = len(codes) if layout.axis is None else math.prod(layout.shape[layout.axis + 1 :])
    block = min(len(codes), _CPU_BLOCK if data.is_cpu else _DEVICE_BLOCK)
    indices, offsets = data.new_empty(block, dtype=torch.int32), None
    if channels > 1 and channels * run <= block:
        offsets = torch.arange(0, len(tables), TABLE_SIZE, dtype=torch.int32, device=data.device)
        offsets = offsets.view(1, -1, 1).expand(block // (channels * run), -1, run).reshape(-1)
    for start, stop in _blocks(len(codes), run, block) if offsets is None else _blocks(len(codes), 0, len(offsets)):
        keys = indices[: stop - start].copy_(codes[start:stop])
        if offsets is not None:
            keys += offsets[: stop - start]
        torch.index_select(tables[start // run % channels * TABLE_SIZE :], 0, keys, out=out[start:stop])
    if layout.patches:
        out.index_copy_(0, positions.view(torch.int32).long(), values.view(out.dtype))


def _blocks(size: int, run: int, block: int) -> Iterator[tuple[int, int]]:
    """Spans of at most `block`, each within one run, if there are runs."""
    for first in range(0, size, run := run or size):
        for start in range(first, first + run, block):
            yield start, min(start + block, first + run)
