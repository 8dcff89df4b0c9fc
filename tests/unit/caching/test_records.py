"""Samples come back from their records as they were, or are named as what cannot be kept."""

import io
import threading
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from batchwire_server.caching.arrays import Unkeepable
from batchwire_server.caching.equality import difference
from batchwire_server.caching.records import pack, read
from batchwire_server.caching.samples import CachedSamples
from batchwire_server.faults import Uncacheable

Pair = namedtuple("Pair", "left right")
Colour = Enum("Colour", "RED BLUE")


@dataclass(frozen=True, slots=True)
class Boxed:
    box: object


class Tagged(torch.Tensor):
    pass


class Forgetful:
    def __init__(self, kept, lost=None):
        self.kept, self.lost = kept, lost

    def __reduce__(self):
        return Forgetful, (self.kept,)


def again(sample):
    _, packed = CachedSamples("data", []).packed(sample)
    return read(memoryview(b"".join(packed.pieces([]))))[1].sample({})


def noise(mode="RGB"):
    return Image.frombytes(mode, (9, 6), np.random.default_rng(0).bytes(9 * 6 * 4))


def opened(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Image.open(file)


def test_containers_and_values_keep_their_types():
    sample = {
        "pair": Pair([1, 2.5, True, None], ("a", b"b", float("nan"))),
        "more": [OrderedDict(b=np.float16(2), a={3}), defaultdict(list, a=[Path("x")]), Boxed(Colour.RED)],
        "objects": np.array([{"a": 1}, None]),
        "masked": np.ma.masked_less(np.arange(3), 1),
        "size": torch.Size([2]),
    }

    assert repr(again(sample)) == repr(sample)


VIEWS = {
    "whole": lambda x: x,
    "permuted": lambda x: x.swapaxes(0, 2),
    "cropped": lambda x: x[1:3, ::2, 1:],
    "one value": lambda x: x[1, 1, 1, ...],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.complex128, ">i2", "U3", "M8[s]"])
def test_arrays_and_tensors_keep_their_values_and_their_strides(view, dtype):
    is_tensor, values = isinstance(dtype, torch.dtype), np.arange(60).reshape(4, 5, 3)
    array = view(torch.from_numpy(values).to(dtype) if is_tensor else values.astype(dtype)[..., ::-1])

    copy = again(array)

    assert (type(copy), copy.dtype, copy.shape, copy.tolist()) == (type(array), dtype, array.shape, array.tolist())
    if 0 not in array.shape:
        assert copy.stride() == array.stride() if is_tensor else copy.strides == array.strides


def test_a_column_of_a_vast_array_takes_only_its_own_bytes(tmp_path):
    column = np.memmap(tmp_path / "vast", np.int32, "w+", shape=(4, 2**24))[:, :2]
    column[:] = np.arange(8).reshape(4, 2)

    copy = again(column)

    assert type(copy) is np.memmap and copy.tolist() == column.tolist() and not copy.flags.c_contiguous
    assert sum(map(len, pack(column, {}).blocks)) == 32 and copy.strides[0] < 100


def test_views_of_one_memory_still_overlap_and_a_subclass_keeps_its_attributes():
    tokens = torch.arange(5)
    (tagged := tokens[1:].as_subclass(Tagged)).canvas = (3, 4)

    inputs, targets, array = again((tokens[:-1], tagged, tokens.numpy()))
    inputs += 10

    assert (type(targets), targets.canvas, targets.tolist()) == (Tagged, (3, 4), [11, 12, 13, 4])
    assert array.tolist() == [10, 11, 12, 13, 4] and tokens.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "LAB", "I", "I;16", "F"])
def test_an_image_of_any_mode(mode):
    (image := noise(mode)).info["dpi"] = (3, 4)
    if mode == "P":
        image.putpalette(np.random.default_rng(1).bytes(1024), "RGBA")

    copy = again(image)

    assert copy == image and copy.resize((5, 5)).tobytes() == image.resize((5, 5)).tobytes()
    assert mode != "P" or copy.convert("RGBA") == image.convert("RGBA")


def test_a_mask_keeps_the_value_that_it_was_drawn_with():
    ImageDraw.Draw(mask := Image.new("1", (4, 4))).point((1, 1), fill=1)

    assert again(mask).getpixel((1, 1)) == mask.getpixel((1, 1))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
def test_a_file_that_was_only_opened_keeps_its_format_its_palette_and_its_exif(kind):
    (exif := Image.Exif())[274] = 6
    source, options = (noise().quantize(7), {"transparency": 2}) if kind in ("PNG", "GIF") else (noise(), {})
    image, copy = opened(source, kind, exif=exif, **options), again(opened(source, kind, exif=exif, **options))

    assert (type(copy), copy.format) == (type(image), kind)
    assert ImageOps.exif_transpose(copy).convert("RGBA") == ImageOps.exif_transpose(image).convert("RGBA")
    copy.paste(0, (0, 0, 2, 2))
    copy.close()


def test_a_draft_of_a_jpeg_that_has_been_decoded_whole_is_refused():
    with pytest.raises(Uncacheable, match="thumbnail"):
        again(opened(noise(), "JPEG")).thumbnail((2, 2))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: {"lock": threading.Lock()}, "a lock, which cannot be pickled"),
        (lambda: [lambda: 0], "<lambda>, which cannot be pickled"),
        (lambda: (0, Forgetful(1, 2)), r"after pickling, at sample\[1\].lost"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, requires_grad=True), "requires grad"),
        (lambda: opened(noise(), "GIF", save_all=True, append_images=[noise("L")]), "several frames"),
    ],
)
def test_what_would_not_come_back_is_named(make, named):
    with pytest.raises(Unkeepable, match=named):
        again(make())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (0.0, -0.0),
        ([1], [True]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (np.zeros(2, np.int32), np.zeros(2, np.float32)),
        (torch.zeros(2, 3), torch.zeros(3, 2)),
        (torch.eye(2), torch.eye(2).flip(0)),
        (Boxed(np.arange(3)), Boxed(np.arange(1, 4))),
        (noise(), noise().rotate(180)),
    ],
)
def test_the_least_difference_counts(one, other):
    assert difference(one, other) and difference(one, again(one)) is None
