"""`random_resized_crop`, and the short cuts of decoding, against Pillow's plain ways."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from batchwire.errors import SettingsError
from batchwire_server.collate.image_rows import ImageRows
from batchwire_server.sources.images import jpeg
from batchwire_server.sources.images.boxes import draw_box, shortest_side
from batchwire_server.sources.images.decoder import ImageDecoder
from batchwire_server.sources.images.options import ImageOptions
from tests.support.files import load, write
from tests.support.images import encoded, noise, of_every_kind
from tests.support.shards import tar

FILES = of_every_kind()


def served(data, seed, **options):
    """The image, or `None` if it is refused."""
    random.seed(seed)
    try:
        return ImageDecoder(ImageOptions(**options)).pixels("a.jpg", data).numpy()
    except SettingsError:
        return None


def plainly(data, seed, side, resize=None, scale=1):
    with Image.open(io.BytesIO(data)) as file:
        file.draft(None, (file.width // scale, file.height // scale))
        file.load()
        image = ImageOps.exif_transpose(file).convert("RGB")
    if resize:
        image = image.resize([one * resize // min(image.size) for one in image.size], Image.Resampling.BILINEAR)
    random.seed(seed)
    left, top, width, height = draw_box(*image.size)
    part = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None, :, top : top + height, left : left + width]
    pixels = torch.nn.functional.interpolate(part, side, mode="bilinear", antialias=True)[0].numpy()
    return pixels[:, :, ::-1] if random.random() < 0.5 else pixels


@pytest.mark.parametrize("name", FILES)
def test_the_crop_is_that_of_the_whole_upright_image(name):
    for seed in range(12):
        found = served(FILES[name], seed, random_resized_crop=24, flip=True)
        assert np.array_equal(found, plainly(FILES[name], seed, 24))


@pytest.mark.parametrize(("side", "scale"), [(37, 1), (36, 2), (18, 4), (9, 8), (2, 8)])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_photo_is_decoded_at_the_scale_that_its_smallest_box_allows(side, scale, orientation):
    data = encoded(noise(331, 267), orientation=orientation)
    for seed in range(6):
        found = served(data, seed, random_resized_crop=side, flip=True)
        assert np.array_equal(found, plainly(data, seed, side, scale=scale))


@pytest.mark.parametrize("options", [{"random_resized_crop": 4}, {"resize": 4, "crop": 4}])
def test_a_lossless_jpeg_is_decoded_at_full_scale(options):
    """Pillow writes none. In this one of 64 x 64, each pixel is one bit, which says that it is the predicted grey."""
    frame, codes = "ffc3 000b 08 0040 0040 01 011100", f"ffc4 0014 00 01{'00' * 15} 00"
    data = bytes.fromhex(f"ffd8 ffff {frame} {codes} ffda 0008 01 0100 010000 {'00' * 512} ffd9")
    assert np.array_equal(served(data, 0, **options), np.full((3, 4, 4), 128))
    assert jpeg.can_be_scaled(encoded(noise(8, 8), comment=data))


def test_resize_comes_first():
    data = FILES["turned-1.jpg"]
    assert np.array_equal(served(data, 0, resize=40, random_resized_crop=48, flip=True), plainly(data, 0, 48, 40))


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (300, 2), (2, 3), (500, 375)])
def test_boxes_lie_within_an_image_of_any_shape(size):
    random.seed(0)
    for left, top, width, height in (draw_box(*size) for _ in range(500)):
        assert 0 <= left < left + width <= size[0]
        assert 0 <= top < top + height <= size[1]
        assert min(width, height) >= shortest_side(*size)
    grey = encoded(Image.new("L", size, 90))
    assert np.array_equal(served(grey, 0, random_resized_crop=5), np.full((3, 5, 5), 90))


def test_no_rows_are_decoded_past_the_box(monkeypatch):
    calls, decode_into = [], jpeg.decode_into

    def noted(image, *rest):
        calls.append((image.height, decode_into(image, *rest)))
        return calls[-1][1]

    monkeypatch.setattr(jpeg, "decode_into", noted)
    for seed in range(10):
        served(FILES["thumbnail.jpg"], seed, random_resized_crop=24)
        random.seed(seed)
        box = draw_box(83, 61)
        assert calls[seed:] == [(min(61, box.top + box.height + jpeg.CONTEXT_ROWS), True)]


@pytest.mark.parametrize("name", ["turned-1.jpg", "restarts.jpg", "progressive.jpg"])
@pytest.mark.parametrize("options", [{"random_resized_crop": 24}, {"resize": 12, "crop": 8}])
def test_a_damaged_file_is_judged_as_by_a_whole_decode(monkeypatch, name, options):
    whole, draw = FILES[name], random.Random(0)
    files = [whole[:-cut] for cut in (1, 2, 3, 100, 1000)] + [whole + b"more"]
    for _ in range(60):
        at = draw.randrange(len(whole))
        files.append(whole[:at] + draw.choice([b"", b"\xff"]) + draw.randbytes(1) + whole[at + draw.randrange(4) :])
    found = [served(data, seed, **options) for seed, data in enumerate(files)]
    monkeypatch.setattr(jpeg, "decode_into", lambda *_: False)
    for seed, data in enumerate(files):
        assert np.array_equal(found[seed], served(data, seed, **options)), seed
    assert [one is None for one in found[2:6]] == [True, True, True, False]


@pytest.mark.parametrize("other", [{"crop": 8}, {"center_crop": 8}, {"keep_shape": True}])
def test_another_cut_is_refused(tmp_path, other):
    write(tmp_path, "photos/cat/a.jpg", FILES["grey.jpg"])
    with pytest.raises(SettingsError, match="exclude each other") as caught:
        load(tmp_path, "photos", random_resized_crop=8, **other)
    assert {"random_resized_crop", *other} <= set(str(caught.value).split())


def test_the_size_is_in_the_fingerprint(tmp_path):
    write(tmp_path, "photos/cat/a.jpg", FILES["grey.jpg"])
    write(tmp_path, "a.tar", tar([("a.jpg", FILES["grey.jpg"])]))
    sides = None, 8, 9
    assert len({load(tmp_path, "photos", random_resized_crop=side).fingerprint for side in sides}) == 3
    assert len({load(tmp_path, "a.tar", random_resized_crop=side).dataset.recipe for side in sides}) == 3


@pytest.mark.parametrize("options", [{"random_resized_crop": 8}, {"resize": 8}])
@pytest.mark.parametrize(("count", "order"), [(3, [0, 1, 2]), (5, [0, 1, 2]), (2, [0, 1, 2]), (3, [2, 0, 1]), (3, [1])])
def test_images_are_written_into_the_batch(tmp_path, options, count, order):
    """Skipping leaves rows unused, and a mix puts its parts' samples in another order."""
    for number in range(3):
        write(tmp_path, f"photos/cat/{number}.jpg", encoded(noise(20, 30, number)))
    pipeline = load(tmp_path, "photos", flip=True, **options)

    def batch():
        random.seed(0)
        samples = [pipeline.dataset[index] for index in range(3)]
        return pipeline.collate_fn([samples[index] for index in order])["pixel_values"].numpy()

    slot = np.zeros(count * 3 * 8 * 8, np.uint8)
    with ImageRows(count, lambda size: slot[:size].data):
        found = batch()
    assert np.array_equal(found, batch())
    assert np.shares_memory(found, slot) == (count >= 3 and order == [0, 1, 2])
