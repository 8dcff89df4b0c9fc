"""The `bundle` frame, which carries a run of small batches. A frame each would cost more than their arrays do."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeGuard

from batchwire.errors import LimitError, ProtocolError, quoted
from batchwire.wire.codec.arrays import Array, Spec
from batchwire.wire.codec.palette_layout import may_have_palette
from batchwire.wire.codec.ragged import Ragged
from batchwire.wire.frames import BIN32, BIN_HEAD, LAYOUT_HEAD, MAX_BATCH_BYTES, Frame, pack_header
from batchwire.wire.messages import Batch
from batchwire.wire.reader import LARGE_BYTES, SHARED_LAYOUT_BYTES, SHARED_LAYOUTS, read_layout

SMALL_BYTES = LARGE_BYTES // 4  # The most that one batch adds to a bundle.
_KEYS = ("step", "consumed", "indices", "layouts", "sizes")
_INDEX_BYTES = 9  # The most that msgpack takes for a number.


def has_room(decoded: int, max_bytes: int) -> bool:
    """Whether a small batch is well within the limit. Near it, the size of its own frame decides."""
    return decoded + 2 * SMALL_BYTES <= max_bytes


def pack_bundle(
    step: int,
    consumed: Sequence[int],
    indices: Sequence[list[int]],
    layouts: list[bytes],
    data: list[bytes],
    sizes: Sequence[int] = (),
) -> list[bytes]:
    """The pieces of a frame. `sizes` are those of its ragged arrays."""
    size = sum(map(len, data))
    header = {"type": "bundle", "step": step, "consumed": consumed, "indices": indices, "layouts": layouts}
    header |= {"sizes": sizes, "arrays": [["numpy", "uint8", [size], "raw"]]}
    return [pack_header(header) + BIN_HEAD.pack(BIN32, size), *data]


class Bundler:
    """The small batches that wait to be sent together, each of them the step after the one before."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._headers: list[dict[str, Any]] = []
        self._layouts: list[bytes] = []
        self._data: list[bytes] = []
        self._bytes = 0

    def add(
        self, header: dict[str, Any], layout: bytes, specs: Sequence[Spec], arrays: Sequence[Array], decoded: int
    ) -> list[bytes] | None:
        """What is to be sent now, or `None` if this batch needs a frame of its own. Its arrays are copied."""
        size = len(layout) + _INDEX_BYTES * len(header["indices"]) + sum([one.nbytes for one in arrays])
        if size > SMALL_BYTES or not has_room(decoded, self._max_bytes) or "skipped" in header:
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
        consumed, indices = ([one[name] for one in self._headers] for name in ("consumed", "indices"))
        pieces = pack_bundle(self._headers[0]["step"], consumed, indices, self._layouts, self._data)
        self._headers, self._layouts, self._data, self._bytes = [], [], [], 0
        return pieces


def unbundle(frame: Frame) -> list[Batch]:
    """The batches, as their own frames would have given them. Each array gets memory of its own."""
    first, consumed, indices, layouts, sizes = map(frame.header.get, _KEYS)
    if not (
        type(first) is int
        and _is_list_of(consumed, int)
        and _is_list_of(indices, list)
        and _is_list_of(layouts, bytes)
        and _is_list_of(sizes, int)
        and _is_list_of(frame.payloads, bytearray)
        and len(consumed) == len(indices) == len(layouts) >= len(frame.payloads) == 1
        and min(sizes, default=1) > 0
    ):
        raise ProtocolError(f"The server's bundle frame cannot be read: {quoted(frame.header)}")
    (data,), start, batches = frame.payloads, 0, list[Batch]()
    stated = iter(sizes)
    share, rest = divmod(frame.size - len(data), len(layouts))  # Of the header.
    for step, (count, samples, layout) in enumerate(zip(consumed, indices, layouts, strict=True), first):
        tree, specs, dues = (_shared_plan if len(layout) <= SHARED_LAYOUT_BYTES else _plan)(layout)
        payloads, begin = [], start
        for due in dues:
            end = start + (next(stated, LARGE_BYTES) if due is None else due)
            payloads.append(data[start:end])
            start = end
        size, rest = start - begin + share + rest, 0
        batches.append(Batch(step, count, samples, (), 0, tree, specs, payloads, size))
    if start != len(data) or any(stated):
        raise ProtocolError(f"The arrays of a bundle do not add up to its {len(data):,} bytes.")
    return batches


def _plan(layout: bytes) -> tuple[Any, list[Any], list[int | None]]:
    """The tree, the specs, and the bytes of each array that is not ragged."""
    entries, (bins, decoded, _) = read_layout(layout)
    if decoded > MAX_BATCH_BYTES:
        raise LimitError(f"The server declared a batch of {decoded:,} bytes; the limit is {MAX_BATCH_BYTES:,}.")
    specs = entries["arrays"]
    return (
        entries["tree"],
        specs,
        [None if Ragged.of(spec[3]) else due for spec, (due, _) in zip(specs, bins, strict=True)],
    )


_shared_plan = lru_cache(maxsize=SHARED_LAYOUTS)(_plan)


def _is_list_of(value: Any, kind: type) -> TypeGuard[list[Any]]:
    return type(value) is list and {*map(type, value)} <= {kind}
