"""The wire form of one tensor or NumPy array: `[library, dtype, shape, encoding]`, and its bytes.

The encoding is `raw` (little-endian, C order) unless the reader has asked for these lossless ones:

- `narrow`: int64 values in the narrowest integer type that holds them. The encoding is that type's name.
- `mask`: rows of ones and zeros as one uint32 count of ones per row. The encoding is `ones-first` or `ones-last`.
- `ragged`: padded rows without their padding. See `ragged`.
- `palette`: floats as a byte each, and a table for each channel. See `palettes`.
"""

import math
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from batchwire.errors import ProtocolError
from batchwire.wire.codec.palette_layout import PaletteLayout
from batchwire.wire.codec.ragged import COUNT, Ragged

Array = NDArray[Any]
Spec = Sequence[Any]
Payload = bytearray | Array | torch.Tensor  # One array's bytes, in memory that nothing else uses.

_MIN_COMPACT_ELEMENTS = 128  # Below this, looking at the values costs more than sending them.
_MAX_DIMENSIONS = 32
_CACHED_SHAPES = 4096
_CACHED_WIDTH = 2**16

_SHARED = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_NUMPY = {name: np.dtype(name) for name in _SHARED.split()}
_NUMPY_NAMES = {dtype: name for name, dtype in _NUMPY.items()}
_NUMPY_ONLY = re.compile(r"<U[1-9]\d{0,7}|\|S[1-9]\d{0,7}|<[mM]8\[[a-zA-Z]{1,2}\]")
_TORCH_NAMES = {
    dtype: name
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not (name := str(dtype).removeprefix("torch.")).startswith("q")
}
TORCH_DTYPES = {name: dtype for dtype, name in _TORCH_NAMES.items()}
# NumPy has no bfloat16, float8 or complex32, so their bits travel in an integer of the same size.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_NARROW = [(name, int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in ("uint8", "int8", "uint16", "int16")]
_NARROW += [("int32", -(2**31), 2**31 - 1)]
_NARROW_NAMES = {name for name, _, _ in _NARROW}
MASKS = ("ones-first", "ones-last")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Unsupported(Exception):
    """A value that has no wire form. The message completes "batch[...] is ..."."""


class Narrow(NamedTuple):
    """A stand-in for a tensor of these values, with integers of any type widened to int64."""

    values: Array


class Mask(NamedTuple):
    """A stand-in for an int64 tensor whose rows are `width` long, and begin with these counts of ones."""

    counts: Array
    width: int


def encode_stand_in(value: Narrow | Mask, narrow: bool, mask: bool) -> tuple[Spec, Array, int]:
    """What `encode_tensor` gives for the tensor that it stands for, and that tensor's bytes."""
    if type(value) is Mask:
        counts, width = value
        if mask and width > COUNT.itemsize and (size := len(counts) * width) >= _MIN_COMPACT_ELEMENTS:
            return ("torch", "int64", (len(counts), width), MASKS[0]), counts.astype(COUNT), 8 * size
        values = mask_rows(width, "uint8", MASKS[0])[counts]
    else:
        values = value[0]
    name, itemsize = ("int64", 8) if values.dtype.kind in "iu" else (_NUMPY_NAMES[values.dtype], values.itemsize)
    encoding, data = _compact(name, values, narrow, mask)
    return ("torch", name, values.shape, encoding), data, values.size * itemsize


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Of a dense tensor. One that is also in row-major order, as with a single channel, counts as that."""
    memory_format = _CHANNELS_LAST.get(tensor.ndim)
    return (
        memory_format is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=memory_format)
    )


def encode_tensor(tensor: torch.Tensor, narrow: bool, mask: bool, typed: bool = False) -> tuple[Spec, Array]:
    """With `typed`, it refuses a channels-last tensor too, which then has a better form."""
    name = _TORCH_NAMES.get(tensor.dtype)
    if name is None or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise Unsupported("a quantized, meta or opaque tensor, which cannot be sent")
    if name not in _NUMPY:
        tensor = tensor.detach().resolve_conj().resolve_neg().view(TORCH_DTYPES[_CARRIERS[tensor.dtype.itemsize]])
    try:
        values = tensor.numpy()
    except (RuntimeError, TypeError):  # Needs grad, is conjugate, or is on another device.
        values = tensor.numpy(force=True)
    if typed and values.ndim > 3 and is_channels_last(tensor):
        raise Unsupported("a channels-last tensor")
    encoding, data = _compact(name, values, narrow, mask)
    return ("torch", name, values.shape, encoding), data


def encode_host_tensor(tensor: torch.Tensor, narrow: bool, mask: bool) -> tuple[Spec, Array]:
    """Its bits as a NumPy array, which no delivery moves or pins."""
    (_, name, shape, encoding), data = encode_tensor(tensor, narrow, mask)
    return ("numpy", name if name in _NUMPY else _CARRIERS[tensor.dtype.itemsize], shape, encoding), data


def encode_ndarray(values: Array, narrow: bool, mask: bool) -> tuple[Spec, Array]:
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    name = _NUMPY_NAMES.get(values.dtype, values.dtype.str)
    if name not in _NUMPY and not _NUMPY_ONLY.fullmatch(name):
        raise Unsupported(f"a NumPy array of dtype {values.dtype}, which cannot be sent")
    encoding, data = _compact(name, values, narrow, mask)
    return ("numpy", name, values.shape, encoding), data


def _compact(name: str, values: Array, narrow: bool, mask: bool) -> tuple[str, Array]:
    if values.size >= _MIN_COMPACT_ELEMENTS:
        if name == "int64" and (narrow or mask):
            # One pass bounds the values from above, and shows whether any is negative.
            low, high = 0, int(np.bitwise_or.reduce(values, axis=None))
            if mask and high == 1 and (found := _as_counts(values, values.astype(np.uint8))):
                return found
            if narrow:
                if high < 0:
                    low, high = int(values.min()), int(values.max())
                for encoding, least, most in _NARROW:
                    if least <= low and high <= most:
                        return encoding, values.astype(encoding, order="C", copy=False)
        elif name == "bool" and mask and (found := _as_counts(bits := values.view(np.uint8), bits)):
            return found
    return "raw", np.ascontiguousarray(values, np.int64 if name == "int64" else None)


def _as_counts(values: Array, bits: Array) -> tuple[str, Array] | None:
    if bits.ndim != 2 or bits.shape[1] <= COUNT.itemsize:
        return None
    counts = np.add.reduce(values, axis=1, dtype=np.intp)
    expected = bits.tobytes()
    with suppress(IndexError):  # Bytes that were only viewed as booleans may be above one.
        for encoding in MASKS:
            if mask_rows(bits.shape[1], "uint8", encoding)[counts].tobytes() == expected:
                return encoding, counts.astype(COUNT)
    return None


@lru_cache(maxsize=_CACHED_SHAPES)
def _cached_rows(width: int, dtype: str, encoding: str) -> Array:
    return _windows(_cached_ramp(1 << width.bit_length(), dtype, encoding), width, encoding)


def mask_rows(width: int, dtype: str, encoding: str) -> Array:
    """A table whose row n has n ones. Its rows are overlapping windows on one ramp, so it costs no memory."""
    if width < _CACHED_WIDTH:
        return _cached_rows(width, dtype, encoding)
    return _windows(_cached_ramp.__wrapped__(width, dtype, encoding), width, encoding)


def _windows(ramp: Array, width: int, encoding: str) -> Array:
    half = len(ramp) // 2
    item = ramp.itemsize
    if encoding == "ones-first":
        return np.ndarray((width + 1, width), ramp.dtype, ramp, half * item, (-item, item))
    return np.ndarray((width + 1, width), ramp.dtype, ramp, (half - width) * item, (item, item))


@lru_cache(maxsize=128)
def _cached_ramp(half: int, dtype: str, encoding: str) -> Array:
    return np.repeat(np.array([1, 0] if encoding == "ones-first" else [0, 1], dtype=dtype), half)


def measure(spec: Any) -> tuple[int, int]:
    """Checks a spec that came over the network. Returns its bytes on the wire, and the bytes to rebuild it."""
    try:
        library, name, shape, encoding = spec
        if type(shape) is list and len(shape) <= _MAX_DIMENSIONS:
            return _sizes(library, name, encoding, *shape)
    except (TypeError, ValueError, KeyError):
        pass
    raise ProtocolError(f"The server described an array that this client cannot build: {reprlib.repr(spec)}")


@lru_cache(maxsize=_CACHED_SHAPES, typed=True)
def _sizes(library: str, name: str, encoding: str, *shape: int) -> tuple[int, int]:
    if all(type(extent) is int and extent >= 0 for extent in shape):
        count = math.prod(shape)
        size = count * _itemsize(library, name)
        if encoding == "raw":
            return size, size
        if encoding in _NARROW_NAMES and name == "int64":
            return count * _NUMPY[encoding].itemsize, size
        if encoding in MASKS and name in ("int64", "bool") and len(shape) == 2 and count:
            return shape[0] * COUNT.itemsize, size
        if Ragged.of(encoding) and (library, name) == ("torch", "int64") and len(shape) == 2 and count:
            return shape[0] * COUNT.itemsize, size  # The least.
        if layout := PaletteLayout.of((library, name, shape, encoding)):
            return layout.size, size
    raise ValueError


def _itemsize(library: str, name: str) -> int:
    if library == "torch":
        return TORCH_DTYPES[name].itemsize
    if library == "numpy" and (name in _NUMPY or _NUMPY_ONLY.fullmatch(name)):
        return int(np.dtype(name).itemsize)
    raise KeyError(name)


def _padded(shape: Sequence[int], encoding: str, payload: Payload) -> Array:
    if (form := Ragged.of(encoding)) is None:
        raise ValueError(f"the encoding {encoding}")
    counts, kept = form.split(shape[0], payload)
    if len(kept) == 1 != counts.sum():  # NumPy would repeat a lone value. It refuses any other wrong number.
        raise ValueError("rows that do not add up to their values")
    values = np.full(shape, form.pad, np.int64) if form.pad else np.zeros(shape, np.int64)
    values[mask_rows(shape[1], "bool", "ones-first")[counts.astype(np.intp)]] = kept.astype(np.int64)
    return values


def decode_array(spec: Spec, payload: Payload) -> torch.Tensor | Array:
    """The array for a spec with no palette, which `measure` has passed. A raw one takes `payload` as its memory."""
    library, name, shape, encoding = spec
    if isinstance(payload, torch.Tensor):
        if library == "torch" and encoding == "raw":
            # Staying in torch lets its allocator hold pinned memory back until a copy from it has finished.
            return payload.view(TORCH_DTYPES[name]).reshape(shape)
        payload = payload.numpy()
    values: Array
    if encoding == "raw":
        if library == "torch" and name not in _NUMPY:
            dtype = TORCH_DTYPES[name]
            return torch.from_numpy(np.ndarray(shape, _CARRIERS[dtype.itemsize], payload)).view(dtype)
        values = np.ndarray(shape, _NUMPY.get(name, name), payload)
    elif encoding in MASKS:
        values = mask_rows(shape[1], name, encoding)[np.frombuffer(payload, COUNT).astype(np.intp)]
    elif encoding in _NARROW_NAMES:
        values = np.ndarray(shape, _NUMPY[encoding], payload).astype(np.int64)
    else:
        values = _padded(shape, encoding, payload)
    return torch.from_numpy(values) if library == "torch" else values
