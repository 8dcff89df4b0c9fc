"""The `bundle` frame, which carries a run of small batches. A frame each would cost more than their arrays do."""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

from batchwire.errors import LimitError, ProtocolError, quoted
from batchwire.wire.codec.arrays import Array, Spec
from batchwire.wire.codec.palette_layout import may_have_palette
from batchwire.wire.frames import BIN32, BIN_HEAD, LAYOUT_HEAD, MAX_BATCH_BYTES, Frame, pack_header
from batchwire.wire.messages import Batch
from batchwire.wire.reader import LARGE_BYTES, read_layout

_SMALL_BYTES = LARGE_BYTES // 4  # The most that one batch adds to a bundle.
_INDEX_BYTES = 9  # The most that msgpack takes for a number.


class Bundler:
    """The small batches that wait to be sent together, each of them the step after the one before."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes - 2 * _SMALL_BYTES  # Near that limit, a batch's own frame decides.
        self._headers: list[dict[str, Any]] = []
        self._layouts: list[bytes] = []
        self._data: list[bytes] = []
        self._bytes = 0

    def add(
        self, header: dict[str, Any], layout: bytes, specs: Sequence[Spec], arrays: Sequence[Array], decoded: int
    ) -> list[bytes] | None:
        """What is to be sent now, or `None` if this batch needs a frame of its own. Its arrays are copied."""
        size = len(layout) + _INDEX_BYTES * len(header["indices"]) + sum([one.nbytes for one in arrays])
        if size > _SMALL_BYTES or decoded > self._max_bytes or "skipped" in header:
            return None
        for library, name, shape, _ in specs:
            if may_have_palette(library, name, math.prod(shape)):  # The reader times such a frame.
                return None
        due = self.flush() if self._bytes + size >= LARGE_BYTES else []
        self._headers.append(header)
        self._layouts.append(LAYOUT_HEAD + layout)
        self._data += [one.tobytes() for one in arrays]
        self._bytes += size
        return due

    def flush(self) -> list[bytes]:
        """The pieces of the frame, if any batch waits."""
        if not self._headers:
            return []
        size = sum(map(len, self._data))
        header = {
            "type": "bundle",
            "step": self._headers[0]["step"],
            "consumed": [one["consumed"] for one in self._headers],
            "indices": [one["indices"] for one in self._headers],
            "layouts": self._layouts,
            "arrays": [["numpy", "uint8", [size], "raw"]],
        }
        pieces = [pack_header(header) + BIN_HEAD.pack(BIN32, size), *self._data]
        self._headers, self._layouts, self._data, self._bytes = [], [], [], 0
        return pieces


def unbundle(frame: Frame) -> list[Batch]:
    """The batches, as their own frames would have given them. Each array gets memory of its own."""
    first, consumed, indices, layouts = map(frame.header.get, ("step", "consumed", "indices", "layouts"))
    if not (
        type(first) is int
        and _is_list_of(consumed, int)
        and _is_list_of(indices, list)
        and _is_list_of(layouts, bytes)
        and len(consumed) == len(indices) == len(layouts)
        and _is_list_of(frame.payloads, bytearray)
        and len(frame.payloads) == 1
    ):
        raise ProtocolError(f"The server's bundle frame cannot be read: {quoted(frame.header)}")
    (data,), start, batches = frame.payloads, 0, list[Batch]()
    share, rest = divmod(frame.size - len(data), len(layouts))  # Of the header.
    for step, (count, samples, layout) in enumerate(zip(consumed, indices, layouts, strict=True), first):
        entries, (bins, decoded, _) = read_layout(layout)
        if decoded > MAX_BATCH_BYTES:
            raise LimitError(f"The server declared a batch of {decoded:,} bytes; the limit is {MAX_BATCH_BYTES:,}.")
        payloads, begin = [], start
        for due, _ in bins:
            payloads.append(data[start : (start := start + due)])
        size, rest = start - begin + share + rest, 0
        batches.append(Batch(step, count, samples, (), 0, entries["tree"], entries["arrays"], payloads, size))
    if start != len(data):
        raise ProtocolError(f"The arrays of a bundle take {start:,} bytes, and it has {len(data):,}.")
    return batches


def _is_list_of(value: Any, kind: type) -> TypeGuard[list[Any]]:
    return type(value) is list and {*map(type, value)} == {kind}
