"""JPEG files decoded in one call, into given memory, and only down to a given row.

Pillow's `load` feeds its decoder in pieces, and cannot stop early. A decoder that is told of a lower height stops
there, and then reads the remaining markers as it otherwise would. So a damaged file fares alike at any height.
"""

import re
import struct
from collections.abc import Iterator

from PIL import Image

_BASELINE = (0xC0, 0xC1)  # Frame headers. A progressive file is smoothed by what lies further down.
_LOSSLESS = (0xC3, 0xC7, 0xCB, 0xCF)
_SCAN, _END = 0xDA, b"\xff\xd9"
_BEFORE_PIXELS = {*_BASELINE, _SCAN, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # With tables and metadata.
_SEGMENT = struct.Struct(">BBH")  # 0xFF, the marker, and the length.
_ANY_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]..", re.DOTALL)  # Decoders pass over what lies between two.
_FRAME = struct.Struct(">BHH")  # The precision, the height and the width.

CONTEXT_ROWS = 2  # A row's colour is interpolated from the rows below it, so this many at the end of a part are off.


def segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, the start and the end of each segment before the first scan."""
    at = 2
    while found := _ANY_SEGMENT.search(data, at):
        _, marker, length = _SEGMENT.unpack(found[0])
        if marker == _SCAN:
            return
        yield marker, found.start(), (at := found.start() + 2 + max(length, 2))


def can_be_scaled(data: bytes) -> bool:
    """libjpeg decodes a lossless file at full size whatever it is asked for, and some Pillows let that overflow."""
    return not any(marker in _LOSSLESS for marker, _, _ in segments(data))


def top_of(data: bytes, size: tuple[int, int], height: int) -> bytearray | None:
    """The file of this size with a lower height in its header. `None` unless it is a plain baseline one, and whole."""
    at, frames = 2, []
    while at + _SEGMENT.size + _FRAME.size <= len(data):
        fill, marker, length = _SEGMENT.unpack_from(data, at)
        if fill != 0xFF or marker not in _BEFORE_PIXELS:
            break
        if marker in _BASELINE:
            frames.append(at + _SEGMENT.size)
        at += 2 + length
        if marker == _SCAN:
            # A whole decode would fail at a file's early end, which this one never reaches.
            is_whole = data.rfind(_END, at) >= 0
            if is_whole and len(frames) == 1 and _FRAME.unpack_from(data, frames[0]) == (8, size[1], size[0]):
                _FRAME.pack_into(top := bytearray(data), frames[0], 8, height, size[0])
                return top
            break
    return None


def decode_into(image: Image.Image, data: bytes | bytearray, scale: int) -> bool:
    """Fills an RGB or RGBX image of the file's size over `scale`. If that fails, `load` can say why."""
    try:
        image.frombytes(data, "jpeg", "RGB", "", scale, 0)
    except (ValueError, OSError):
        return False
    return True
