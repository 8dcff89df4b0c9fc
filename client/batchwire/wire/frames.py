"""The framing of a stream, and the writing of headers.

A stream is a plain sequence of msgpack objects. A frame is one map, then one `bin` for each entry of its `arrays`.
The map's first entry is always `size`, its own length in bytes as a uint32, and every `bin` has a 32-bit length.
So a reader knows each length before it reads, and can receive an array straight into its final buffer.
"""

import struct
import threading
from typing import Any, NamedTuple

import msgpack

MEDIA_TYPE = "application/msgpack"
COMPACT_ENCODINGS = ("mask", "narrow")  # See `codec.arrays`.
TYPES = "types"  # See `codec.types`.
PLACES = "places"  # The frames of a streamed dataset. See `messages.Places`.
ENCODINGS = (*COMPACT_ENCODINGS, TYPES, PLACES)  # Those that this client always asks for.
BUNDLES, RAGGED = "bundles", "ragged"  # See `bundles` and `codec.ragged`. A reader of the second knows `mask` too.
PALETTE = "palette"  # See `codec.palettes`.
PALETTE_STANDBY = "palette-standby"  # The reader knows that encoding, and will tell its session when it wants it.
MAX_BATCH_BYTES = 2**31  # Of one frame, on the wire and once decoded.

SIZE_KEY = b"\xa4size\xce"
HEAD = struct.Struct(">B6sI")  # fixmap marker, SIZE_KEY, size
BIN_HEAD = struct.Struct(">BI")
BIN32 = 0xC6
FIXMAP = 0x80
UNICODE_ERRORS = "surrogatepass"  # Python text may hold lone surrogates, such as undecodable file names.
LAYOUT_HEAD = bytes([FIXMAP + 2])  # It makes a map of what `pack_layout` gives.
LAYOUT_KEY = b"\xa4tree"
OVERFLOW_KEY = "more"
_MAX_ENTRIES = 12  # A fixmap holds 15, of which `size`, `tree` and `arrays` take three.

_packers = threading.local()


class Transit(NamedTuple):
    """The arrival of a frame that has a palette, or has arrays that might."""

    began: float  # With its header, by `time.perf_counter`.
    ended: float
    spared: int  # The bytes that palettes have saved.


class Frame(NamedTuple):
    """One frame as it was received. `messages.parse` says what it means."""

    header: dict[str, Any]
    payloads: list[Any]  # The bytes of each array.
    size: int  # On the wire, in bytes.
    transit: Transit | None = None


def pack_header(header: dict[str, Any], layout: bytes = b"") -> bytes:
    """The map of a frame. The entries that it has no room for go into a map of their own, so put new ones last."""
    if len(header) > _MAX_ENTRIES:
        entries = list(header.items())
        header = {**dict(entries[: _MAX_ENTRIES - 1]), OVERFLOW_KEY: dict(entries[_MAX_ENTRIES - 1 :])}
    body = _pack(header)
    return (
        HEAD.pack(body[0] + 1 + 2 * bool(layout), SIZE_KEY, HEAD.size + len(body) - 1 + len(layout)) + body[1:] + layout
    )


def pack_layout(tree: Any, specs: Any) -> bytes:
    """The last two entries of a `batch` frame's map. Most batches share them with many others."""
    return _pack({"tree": tree, "arrays": specs})[1:]


def _pack(value: Any) -> bytes:
    # One for each thread, since making a packer costs more than packing a header.
    if (packer := getattr(_packers, "own", None)) is None:
        packer = _packers.own = msgpack.Packer(unicode_errors=UNICODE_ERRORS)
    packed: bytes = packer.pack(value)
    return packed


def restamp(frame: bytes, old: tuple[int, int], new: tuple[int, int]) -> list[bytes | memoryview]:
    """The pieces of a `batch` frame at another (step, consumed), which are the first entries after its type."""
    before, after = (
        pack_header({"type": "batch", "step": step, "consumed": consumed}) for step, consumed in (old, new)
    )
    marker, _, size = HEAD.unpack_from(frame)
    head = HEAD.pack(marker, SIZE_KEY, size + len(after) - len(before))
    return [head + after[HEAD.size :], memoryview(frame)[len(before) :]]
