"""The reader of frames, from any source of bytes.

- Every declared size is checked before memory is set aside for it.
- Every array gets memory of its own, so a small one never keeps a large one alive.
- Reads are few and large, and nothing else here gives up the GIL: a thread waits up to 5 ms to get it back.
"""

import math
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np
import torch

from batchwire.errors import LimitError, ProtocolError, UnavailableError
from batchwire.wire import frames
from batchwire.wire.codec.arrays import Array, Payload, measure
from batchwire.wire.codec.palette_layout import may_have_palette
from batchwire.wire.frames import BIN32, BIN_HEAD, FIXMAP, HEAD, LAYOUT_HEAD, LAYOUT_KEY, SIZE_KEY, Frame, Transit

LARGE_BYTES = 256 * 1024  # From this size an array is received in place, not copied out of the read buffer.
_BUFFER_BYTES = 1024 * 1024
_TRUSTED_HEADER_BYTES = 4096
SHARED_LAYOUTS, SHARED_LAYOUT_BYTES = 2048, 1024
_ALIGNMENT = 64  # As torch's own allocator.

# The length and the head of each `bin`; the bytes to rebuild all; those that palettes save, if any array may have one.
_Arrays = tuple[list[tuple[int, bytes]], int, int | None]
# Gives the memory for a large array, from its bytes and whether it is to be a tensor.
Allocate = Callable[[int, bool], Array | torch.Tensor]


def allocate_aligned(size: int, is_tensor: bool = False) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.__array_interface__["data"][0] % _ALIGNMENT
    return memory[offset : offset + size]


class FrameReader:
    """A buffered reader of frames.

    `readinto` fills the start of a view and returns the count, which is 0 only at the end of the bytes.
    """

    def __init__(
        self,
        readinto: Callable[[memoryview], int],
        allocate: Allocate = allocate_aligned,
        max_bytes: int = frames.MAX_BATCH_BYTES,
    ) -> None:
        self._readinto = readinto
        self._allocate = allocate
        self._max_bytes = max_bytes
        self._buffer = np.empty(_BUFFER_BYTES, np.uint8).data
        self._start = self._end = 0
        self._first_read = _BUFFER_BYTES  # The most that is received while waiting for a frame to begin.

    def read(self) -> Frame:
        """The next frame. A stream closes with a frame of its own, so running out of bytes is always an error."""
        if self._end - self._start < HEAD.size:
            self._need(HEAD.size, self._first_read)
        marker, key, size = HEAD.unpack_from(self._buffer, self._start)
        if marker & 0xF0 != FIXMAP or key != SIZE_KEY or size < HEAD.size:
            found = bytes(self._buffer[self._start : min(self._end, self._start + 40)])
            raise ProtocolError(f"Expected a batchwire frame, and found {found!r}.")
        self._check(size)
        header, (bins, decoded, spared) = _read_header(self._take(size))
        self._check(size + decoded)
        payloads: list[Payload] = []
        began = 0.0 if spared is None else time.perf_counter()
        for due, head in bins:
            start = self._start + BIN_HEAD.size
            if due < LARGE_BYTES and start + due <= self._end:  # Most arrays are small, and have already arrived.
                declared, payload = self._buffer[self._start : start], self._buffer[start : start + due]
                self._start = start + due
            else:
                declared, payload = self._take(BIN_HEAD.size), None
            if declared != head:
                raise ProtocolError(f"An array of {due:,} bytes was due, and the frame declares something else.")
            if payload is None:
                payloads.append(self._take_array(due, header["arrays"][len(payloads)][0] == "torch"))
            else:
                payloads.append(bytearray(payload))
            size += BIN_HEAD.size + due
        if spared is None:
            return Frame(header, payloads, size)
        self._first_read = _TRUSTED_HEADER_BYTES  # So that the link's time is not taken for the server's.
        return Frame(header, payloads, size, Transit(began, time.perf_counter(), spared))

    def _check(self, size: int) -> None:
        if size > self._max_bytes:
            raise LimitError(f"The server declared a frame of {size:,} bytes; the limit is {self._max_bytes:,}.")

    def _take(self, size: int) -> memoryview:
        """The next bytes, good until the next call."""
        if self._end - self._start < size:
            if size > _BUFFER_BYTES:
                return self._fill(np.empty(size, np.uint8).data)
            self._need(size)
        self._start += size
        return self._buffer[self._start - size : self._start]

    def _take_array(self, size: int, is_tensor: bool) -> Payload:
        if size < LARGE_BYTES:
            return bytearray(self._take(size))
        memory = self._allocate(size, is_tensor)
        self._fill((memory.numpy() if isinstance(memory, torch.Tensor) else memory).data)
        return memory

    def _need(self, size: int, most: int = _BUFFER_BYTES) -> None:
        """Moves what is held to the front of the buffer, and receives until that is `size` bytes."""
        held = self._end - self._start
        self._buffer[:held] = self._buffer[self._start : self._end]
        self._start, self._end = 0, self._receive(self._buffer[:most], held, size)

    def _fill(self, view: memoryview) -> memoryview:
        held = min(self._end - self._start, len(view))
        view[:held] = self._buffer[self._start : self._start + held]
        self._start += held
        self._receive(view, held, len(view))
        return view

    def _receive(self, view: memoryview, held: int, due: int) -> int:
        while held < due:
            count = self._readinto(view[held:])
            if not count:
                where = f"after {held:,} of {due:,} bytes that were due" if held else "before its end frame"
                raise UnavailableError(f"The stream was cut {where}.")
            held += count
        return held


def _read_header(data: memoryview) -> tuple[dict[str, Any], _Arrays]:
    header = None
    if len(data) <= _TRUSTED_HEADER_BYTES:
        # Frames share their layout's objects. Fresh ones would wait in the queue and keep the garbage collector busy.
        own, found, layout = data.tobytes().partition(LAYOUT_KEY)
        if found and len(layout) <= SHARED_LAYOUT_BYTES and own[0] > FIXMAP + 2:
            try:
                header = _unpack(bytes([own[0] - 2]) + own[1:])
                entries, arrays = _shared_layout(LAYOUT_HEAD + LAYOUT_KEY + layout)
                header.update(entries)
            except ProtocolError:  # Those bytes were part of a value, or the frame is damaged.
                header = None
    if header is None:
        header = _unpack(data)
        arrays = _measure_all(header)
    if frames.OVERFLOW_KEY in header and type(more := header.pop(frames.OVERFLOW_KEY)) is dict:
        header = more | header
    if type(header.get("type")) is not str:
        raise ProtocolError("A frame has no type.")
    return header, arrays


def read_layout(layout: bytes) -> tuple[dict[str, Any], _Arrays]:
    """From the map of a batch's `tree` and `arrays`."""
    entries = _unpack(layout)
    if type(entries) is not dict or entries.keys() != {"tree", "arrays"}:
        raise ProtocolError("A batch's layout is not a map of its tree and its arrays.")
    return entries, _measure_all(entries)


_shared_layout = lru_cache(maxsize=SHARED_LAYOUTS)(read_layout)


def _measure_all(header: dict[str, Any]) -> _Arrays:
    specs = header.get("arrays", [])
    if type(specs) is not list:
        raise ProtocolError("A frame's `arrays` is not a list.")
    sizes = list(map(measure, specs))
    # A length that a head cannot hold is past the limit on a frame, and is refused as such.
    bins = [(due, BIN_HEAD.pack(BIN32, due % 2**32)) for due, _ in sizes]
    spared = [
        decoded - due
        for (library, name, shape, _), (due, decoded) in zip(specs, sizes, strict=True)
        if may_have_palette(library, name, math.prod(shape))
    ]
    return bins, sum([decoded for _, decoded in sizes]), sum(spared) if spared else None


def _unpack(data: bytes | memoryview) -> dict[str, Any]:
    try:
        if len(data) > _TRUSTED_HEADER_BYTES:
            # msgpack sets a list's slots aside on meeting its length. Skipping builds nothing, and finds false ones.
            unpacker = msgpack.Unpacker(max_buffer_size=len(data))
            unpacker.feed(data)
            unpacker.skip()
        header: dict[str, Any] = msgpack.unpackb(data, unicode_errors=frames.UNICODE_ERRORS)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"A frame's header is not valid msgpack: {error!r}") from None
    return header
