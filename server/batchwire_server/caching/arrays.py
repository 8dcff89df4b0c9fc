"""The memory of a sample's arrays and tensors, kept so that they come back with their strides and their overlaps.

Strides decide how tensors are stacked and summed, and overlaps what a change in place does.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchwire_server.caching.store import ALIGNMENT

_MOST_SPAN = 2**26  # Bytes. An array with gaps that is spread over more comes back with the smallest gaps.
_MOST_WASTE = 2**16  # Bytes, beyond twice their own, that arrays which overlap may take with their gaps.


class Unkeepable(Exception):
    """A sample that would not come back as it is. The message completes "it holds ..."."""


class Layout(NamedTuple):
    """Where an array's values lie."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    itemsize: int
    first: int  # The address of the first value, or its offset in a block.

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * self.itemsize

    @property
    def bounds(self) -> tuple[int, int]:
        if 0 in self.shape:
            return self.first, self.first
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = self.first + sum(step for step in steps if step < 0)
        return low, low + sum(map(abs, steps)) + self.itemsize

    def over(self, memory: Any, base: int = 0) -> Any:
        """The values as opaque items, in memory whose first byte is at `base`."""
        dtype = f"u{self.itemsize}" if self.itemsize in (1, 2, 4, 8) else f"V{self.itemsize}"
        return np.ndarray(self.shape, dtype, memory, self.first - base, self.strides)


def is_plain_tensor(value: torch.Tensor) -> bool:
    """Whether its values are all in its own memory, as they are."""
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    value = torch.Tensor.as_subclass(value, torch.Tensor) if value.layout is torch.strided else value
    is_dense = value.is_cpu and value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return is_dense and not (value.requires_grad or value.is_conj() or value.is_neg())


def layout_of(array: Any) -> Layout:
    if isinstance(array, np.ndarray):
        return Layout(array.shape, array.strides, array.itemsize, array.__array_interface__["data"][0])
    size = array.element_size()
    return Layout(tuple(array.shape), tuple(size * one for one in array.stride()), size, array.data_ptr())


def values_of(array: Any) -> Any:
    """An array or a plain tensor as opaque items. It is valid for as long as that is."""
    low, high = (layout := layout_of(array)).bounds
    return layout.over(_memory(low, high), low) if high > low else np.zeros(0, np.uint8)


def _memory(low: int, high: int) -> memoryview:
    return memoryview((ctypes.c_char * (high - low)).from_address(low) if high > low else b"").cast("B")


def blocks_of(arrays: Sequence[Any]) -> tuple[list[memoryview], list[Any]]:
    """Some blocks of bytes, valid for as long as the arrays are, and the plan by which `rebuilt` reads them."""
    layouts = list(map(layout_of, arrays))
    groups: list[tuple[int, int, list[int]]] = []
    for (low, high), number in sorted((layout.bounds, number) for number, layout in enumerate(layouts)):
        if groups and low < groups[-1][1]:
            groups[-1] = groups[-1][0], max(high, groups[-1][1]), [*groups[-1][2], number]
        else:
            groups.append((low, high, [number]))
    blocks, plan = [], []
    for low, high, numbers in groups:
        own = sum(layouts[number].nbytes for number in numbers)
        if high - low <= (own if len(numbers) == 1 else 2 * own + _MOST_WASTE):
            blocks.append(_memory(low, high))
            members = [(at, arrays[at].dtype, *layouts[at][:3], layouts[at].first - low) for at in numbers]
            plan.append((high - low, low % ALIGNMENT if len(numbers) > 1 else 0, False, members))
            continue
        each = [values_of(arrays[number]) for number in numbers]
        if any(np.shares_memory(one, other) for at, one in enumerate(each) for other in each[:at]):
            raise Unkeepable("views that overlap within a much larger array")
        for number, values in zip(numbers, each, strict=True):
            blocks.append(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            layout = _narrowed(layouts[number]._replace(first=0))
            low, high = layout.bounds
            plan.append((high - low, 0, True, [(number, arrays[number].dtype, *layout[:3], -low)]))
    return blocks, plan


def _narrowed(layout: Layout) -> Layout:
    """With its axes in the same order, and a gap wherever it had one."""
    if layout.bounds[1] - layout.bounds[0] <= _MOST_SPAN:
        return layout
    strides, extent, before = list(layout.strides), layout.itemsize, layout.itemsize
    for axis in sorted(range(len(strides)), key=lambda axis: abs(layout.strides[axis])):
        if (stride := layout.strides[axis]) and layout.shape[axis] > 1:
            extent += layout.itemsize * (abs(stride) != before)
            strides[axis] = extent if stride > 0 else -extent
            extent, before = extent * layout.shape[axis], abs(stride) * layout.shape[axis]
    return layout._replace(strides=tuple(strides))


def rebuilt(blocks: Sequence[memoryview], plan: Sequence[Any]) -> dict[int, Any]:
    """The arrays by their numbers, in memory of their own."""
    arrays: dict[int, Any] = {}
    for block, (size, shift, has_gaps, members) in zip(blocks, plan, strict=True):
        memory = np.empty(shift + size, np.uint8)[shift:]
        if has_gaps:
            values = Layout(*members[0][2:]).over(memory)
            values[...] = np.frombuffer(block, values.dtype).reshape(values.shape)
        else:
            memory.data[:] = block
        for number, dtype, shape, strides, itemsize, first in members:
            if not isinstance(dtype, torch.dtype):
                where: Any = (memory, first, strides) if size else ()
                arrays[number] = np.ndarray(shape, dtype, *where)
            elif 0 in shape:
                arrays[number] = torch.empty(shape, dtype=dtype)
            else:
                flat = torch.frombuffer(memory, dtype=dtype, count=(size - first) // itemsize, offset=first)
                arrays[number] = flat.as_strided(shape, [stride // itemsize for stride in strides])
    return arrays
