"""Metadata that is damaged, and pixels of more than 8 bits."""

import random
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, features

from batchwire.errors import SettingsError
from batchwire_server.sources.images import reading
from batchwire_server.sources.images.decoder import ImageDecoder
from batchwire_server.sources.images.options import ImageOptions
from tests.support.files import load, write
from tests.support.images import encoded, noise

IMAGE = noise(24, 16)
JPEG, PNG = encoded(IMAGE, dpi=(72, 72)), encoded(IMAGE, "PNG")
CUT_EXIF = b"Exif\0\0II*\0\x08"
WAYS = [
    {},
    {"resize": 4, "center_crop": 4},
    {"crop": 8},
    {"random_resized_crop": 8},
    {"resize": 12, "random_resized_crop": 8},
]


def with_segment(marker, content, jpeg=JPEG):
    return jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content + jpeg[2:]


def chunk(kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def tiff_with(tag, kind, count, value):
    data = bytearray(encoded(IMAGE, "TIFF", tiffinfo={33432: "c"}))
    struct.pack_into("<HHII", data, data.index(struct.pack("<HH", 33432, 2)), tag, kind, count, value)
    return bytes(data)


def damaged():
    """By name: a file, and the same without the damage."""
    cmyk, webp = encoded(IMAGE.convert("CMYK"), dpi=(72, 72)), encoded(IMAGE, "WEBP", orientation=1)
    turned, turned_png, tiff = encoded(IMAGE, orientation=6), encoded(IMAGE, "PNG", 6), encoded(IMAGE, "TIFF")
    chunks = {
        "checksum": chunk(b"tEXt", b"a\0b", 0),
        "exif": chunk(b"eXIf", CUT_EXIF[6:]),
        "exif as text": chunk(b"tEXt", b"Raw profile type exif\0\nexif\n5\nnot hex"),
        "large text": chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))),
        "profile": chunk(b"iCCP", b"a\0\x07b"),
        "resolution": chunk(b"pHYs", b"\0"),
        "gamma": chunk(b"gAMA", b""),
    }
    found = {
        "exif": (with_segment(0xE1, CUT_EXIF), JPEG),
        "exif of cmyk": (with_segment(0xE1, CUT_EXIF, cmyk), cmyk),
        "not exif": (with_segment(0xE1, b"Exif\0\0nonsense"), JPEG),
        "profile": (with_segment(0xE2, b"ICC_PROFILE\0"), JPEG),
        "profile of cmyk": (with_segment(0xE2, b"ICC_PROFILE\0", cmyk), cmyk),
        "profile of a turned photo": (with_segment(0xE2, b"ICC_PROFILE\0", turned), turned),
        "jfif": (with_segment(0xE0, b"JFIF"), JPEG),
        "adobe": (with_segment(0xEE, b"Adobe"), JPEG),
        "photoshop": (with_segment(0xED, b"Photoshop 3.0\x008BIM\x04\x04"), JPEG),
        "more pictures": (with_segment(0xE2, b"MPF\0II*\0\x08"), JPEG),
        "xmp": (with_segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0\xff<"), JPEG),
        **{f"png {name}": (PNG[:33] + one + PNG[33:], PNG) for name, one in chunks.items()},
        **{f"png {name}, last": (PNG[:-12] + one + PNG[-12:], PNG) for name, one in chunks.items()},
        "png cut in its last text": (PNG[:-12] + chunk(b"tEXt", b"a\0" + b"b" * 40)[:20], PNG),
        "turned png": (turned_png[:-12] + chunks["large text"] + turned_png[-12:], turned_png),
        "webp exif": (encoded(IMAGE, "WEBP", exif=CUT_EXIF), webp),
        "webp cut in its exif": (webp[:-10], webp),
        "tiff exif": (tiff_with(34665, 2, 1, 0), tiff),
        "tiff exif elsewhere": (tiff_with(34665, 9, 1, 2**31), tiff),
        "tiff xmp": (tiff_with(700, 3, 1, 7), tiff),
    }
    if "avif" in features.get_supported():
        avif = encoded(IMAGE, "AVIF", exif=b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0")
        found["avif exif"] = avif.replace(b"II*\0\x08\0\0\0", b"II*\0\xff\xff\xff\xff"), avif
    return found


DAMAGED = damaged()


@pytest.mark.parametrize("name", DAMAGED)
def test_metadata_never_refuses_pixels(tmp_path, name):
    data, sound = DAMAGED[name]
    path = str(write(tmp_path, "a.jpg", data))
    for options in WAYS:
        decoder = ImageDecoder(ImageOptions(**options))
        decoder.check([(path, None)])
        results = []
        for decode in (
            lambda decoder: decoder.pixels("sound", sound),
            lambda decoder: decoder.pixels(path),
            lambda decoder: decoder.pixels("in a shard", data),
            lambda decoder: decoder.finish(decoder.repeatable(path), path),
        ):
            random.seed(0)
            results.append(decode(decoder).tolist())
        assert results == results[:1] * 4, options


def test_a_few_files_with_damaged_metadata_are_named(caplog, monkeypatch):
    monkeypatch.setattr(reading, "_named", set())
    for number in [0, *range(8)]:
        ImageDecoder(ImageOptions()).pixels(f"{number}.jpg", DAMAGED["jfif"][0])
    assert re.findall(r"(\d)\.jpg has damaged metadata", caplog.text) == list("01234")


@pytest.mark.parametrize("name", ["profile", "png checksum"])
def test_damaged_pixels_are_refused_whatever_the_metadata(name):
    with pytest.raises(SettingsError, match="cannot be read as an image"):
        ImageDecoder(ImageOptions()).pixels("a", DAMAGED[name][0][:-60])


def png_of(values, colour_type):
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return PNG[:8] + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + PNG[-12:]


def tiff_of(values, order, deflated):
    pixels = values.astype(f"{order}u2").tobytes()
    pixels = zlib.compress(pixels) if deflated else pixels
    tags = {
        256: values.shape[1],
        257: len(values),
        258: 16,
        259: 8 if deflated else 1,
        262: 2,
        273: 110,
        277: 3,
        279: len(pixels),
    }
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return (
        struct.pack(f"{order}2sHIH", b"II" if order == "<" else b"MM", 42, 8, len(tags)) + entries + bytes(4) + pixels
    )


LEVELS = np.arange(256).reshape(16, 16)
COLOURS = np.dstack([LEVELS, LEVELS.T, 255 - LEVELS])
OPAQUE = np.full((16, 16), 0xFFFF)


def twelve(levels):
    return np.rint(levels * 4095 / 255)


@pytest.mark.parametrize(
    ("data", "expected", "advised"),
    [
        (png_of(twelve(LEVELS), 0), LEVELS, "0:4095"),
        (png_of(np.dstack([twelve(LEVELS), OPAQUE]), 4), LEVELS, "0:4095"),
        (png_of(twelve(COLOURS), 2), COLOURS, "0:4095"),
        (png_of(np.dstack([twelve(COLOURS), OPAQUE]), 6), COLOURS, "0:4095"),
        *((tiff_of(twelve(COLOURS), order, deflated), COLOURS, "0:4095") for order in "<>" for deflated in (0, 1)),
        (encoded(Image.fromarray(twelve(LEVELS).astype(np.uint16)), "TIFF"), LEVELS, "0:4095"),
        (encoded(Image.fromarray(LEVELS.astype(np.int32)), "TIFF"), LEVELS, "0:255"),
    ],
    ids=range(10),
)
def test_dark_deep_images_get_a_warning_whose_range_mends_them(tmp_path, caplog, data, expected, advised):
    write(tmp_path, "scans/a/1.png", data)
    dark = load(tmp_path, "scans", label="")
    assert dark.dataset[0]["pixel_values"].max() < 16
    assert re.findall(r"nearly black.*--pixel-range (\S+)\. ", caplog.text) == [advised]
    caplog.clear()
    mended = load(tmp_path, "scans", label="", pixel_range=advised)
    assert (mended.dataset[0]["pixel_values"].permute(1, 2, 0).numpy() == np.atleast_3d(expected)).all()
    assert (caplog.text, mended.fingerprint == dark.fingerprint) == ("", False)


@pytest.mark.parametrize(
    "values", [(LEVELS / 255).astype("f4"), (LEVELS * 8 - 1000).astype("i4"), (LEVELS << 12).astype("i4")]
)
def test_pixels_with_no_set_range_are_refused_with_one_that_works(values):
    data = encoded(Image.fromarray(values), "TIFF")
    with pytest.raises(SettingsError) as refusal:
        ImageDecoder(ImageOptions()).pixels("a", data)
    advised = re.search(r"--pixel-range=(\S+)\.$", str(refusal.value))[1]
    assert ImageDecoder(ImageOptions(pixel_range=advised)).pixels("a", data)[0].tolist() == LEVELS.tolist()


def test_one_dark_image_among_bright_ones_gets_no_warning_but_clipping_does(tmp_path, caplog):
    write(tmp_path, "scans/a/1.png", png_of(LEVELS, 0))
    write(tmp_path, "scans/b/1.png", png_of(LEVELS * 257, 0))
    write(tmp_path, "scans/b/2.png", encoded(Image.fromarray(LEVELS.astype(np.uint8)), "PNG"))
    assert [int(sample["pixel_values"].max()) for sample in load(tmp_path, "scans").dataset] == [0, 255, 255]
    assert not caplog.text
    windowed = load(tmp_path, "scans", pixel_range=[0, 510]).dataset
    assert [int(sample["pixel_values"][0, 0, 2]) for sample in windowed] == [1, 255, 2]
    assert caplog.text.count("from 0 to 65535. Those outside --pixel-range are clipped") == 1


@pytest.mark.parametrize("text", ["4095", "9:9", "a:b", "0:1e999", [1, 2, 3]])
def test_a_range_needs_two_ends(text):
    with pytest.raises(ValueError, match="such as 0:4095"):
        ImageOptions(pixel_range=text)
