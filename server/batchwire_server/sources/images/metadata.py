"""Image files without their metadata, for those whose metadata stops Pillow from reading the pixels."""

import re
import struct
from typing import NamedTuple

from batchwire_server.sources.images.jpeg import segments

_PNG, _PNG_END = b"\x89PNG\r\n\x1a\n", b"\0\0\0\0IEND\xaeB`\x82"
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_WEBP_PIXELS = (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF")
_WEBP_HAS_METADATA = 0b101100  # The flags of a colour profile, EXIF and XMP.
_JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE}
_JPEG_COLOURS = re.compile(rb"\xff\xe0..JFIF\0.{9}|\xff\xee..Adobe.{7}", re.DOTALL)  # They say what the channels are.
_AVIF_EXIF = re.compile(rb"(infe(?:\x02.{7}|\x03.{9}))Exif", re.DOTALL)
# Descriptions, resolution and dates. Every tag from XMP's on is metadata too.
_TIFF_METADATA, _TIFF_XMP = {269, 270, 271, 272, 282, 283, 285, 296, 305, 306, 315, 316, 330}, 700


class Bare(NamedTuple):
    """A file with only what its pixels need, and the EXIF that was taken out, which may still say which way is up."""

    data: bytes
    exif: bytes | None = None


def without_metadata(data: bytes) -> Bare | None:
    """`None` where there is none to take out."""
    bare = Bare(data)
    if data.startswith(b"\xff\xd8"):
        bare = _jpeg(data)
    elif data.startswith(_PNG):
        bare = _png(data)
    elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        bare = _webp(data)
    elif data.startswith((b"II*\0", b"MM\0*")):
        bare = _tiff(data)
    elif data[4:8] == b"ftyp":  # AVIF says which way is up outside its EXIF, and readers pass over an unknown item.
        bare = Bare(_AVIF_EXIF.sub(rb"\1none", data, count=1))
    return None if bare.data == data else bare


def _jpeg(data: bytes) -> Bare:
    kept, exif, at = [], None, 0
    for marker, start, stop in segments(data):
        if marker in _JPEG_METADATA and not _JPEG_COLOURS.match(data, start, stop):
            kept.append(data[at:start])
            at = stop
            if exif is None and data.startswith(b"Exif\0\0", start + 4):
                exif = data[start + 4 : stop]
    return Bare(b"".join([*kept, data[at:]]), exif)


def _png(data: bytes) -> Bare:
    kept, exif, at = [_PNG], None, len(_PNG)
    while at + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IEND":
            break
        if kind in _PNG_PIXELS:
            kept.append(data[at : at + size + 12])
            if len(kept[-1]) < size + 12:  # The end's own bytes must not pass for the pixels that are missing.
                return Bare(b"".join(kept), exif)
        elif kind == b"eXIf":
            exif = data[at + 8 : at + 8 + size]
        at += size + 12
    return Bare(b"".join([*kept, _PNG_END]), exif)


def _webp(data: bytes) -> Bare:
    kept, exif, at = bytearray(b"WEBP"), None, 12
    while at + 8 < len(data):
        kind, size = struct.unpack_from("<4sI", data, at)
        chunk = bytearray(data[at : (at := at + 8 + size + size % 2)])
        if kind == b"VP8X" and size:
            chunk[8] &= ~_WEBP_HAS_METADATA
        if kind in _WEBP_PIXELS:
            kept += chunk
        elif kind == b"EXIF":
            exif = bytes(chunk[8:])
    return Bare(b"RIFF" + struct.pack("<I", len(kept)) + kept, exif)


def _tiff(data: bytes) -> Bare:
    """The first directory is written again in its place, so every offset holds."""
    order = "<" if data.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(f"{order}I", data, 4)
        (count,) = struct.unpack_from(f"{order}H", data, start)
        entries = [struct.unpack_from(f"{order}H10s", data, start + 2 + 12 * at) for at in range(count)]
    except struct.error:
        return Bare(data)
    kept = [struct.pack(f"{order}H10s", *one) for one in entries if one[0] < _TIFF_XMP and one[0] not in _TIFF_METADATA]
    if len(kept) == count:
        return Bare(data)
    directory = b"".join([struct.pack(f"{order}H", len(kept)), *kept, bytes(4)])
    return Bare(data[:start] + directory + data[start + len(directory) :])
