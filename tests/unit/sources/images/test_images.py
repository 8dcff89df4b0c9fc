import random
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from batchwire.errors import SettingsError
from batchwire_server.sources.images.dataset import ImageFolder, collate_images
from batchwire_server.sources.images.listing import list_images
from batchwire_server.sources.images.options import ImageOptions
from batchwire_server.sources.images.source import recognizes


def gradient(width, height):
    """Red rises to the right and green downwards, so any turn or shift shows."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.dstack([x, y, np.full_like(x, 80)]).astype(np.uint8))


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or gradient(4, 4)).save(path, **options)


def load(root, **options):
    return ImageFolder(list_images(root), ImageOptions(**options))[0]["pixel_values"].permute(1, 2, 0).numpy()


def distance(pixels, expected):
    assert pixels.shape == np.asarray(expected).shape
    return np.abs(pixels.astype(int) - np.asarray(expected)).max()


def test_strays_are_counted_and_do_not_shift_labels(tmp_path, caplog):
    for name in ["dog/b.PNG", "cat/deep/a.png", "cat/.ipynb_checkpoints/a.png", ".ipynb_checkpoints/a.png"]:
        save(tmp_path / name)
    save(tmp_path / "__MACOSX/cat/a.png")
    (tmp_path / "annotations").mkdir()
    for name in ["cat/._a.jpg", "cat/Thumbs.db", "SOURCE.txt", "annotations/a.xml"]:
        (tmp_path / name).write_text("stray")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    dataset = ImageFolder(list_images(tmp_path), ImageOptions())
    assert (dataset.label_names, dataset.labels.tolist()) == (["cat", "dog"], [0, 1])
    assert [dataset.listing.path(0), dataset.listing.path(1)] == [f"{tmp_path}/cat/deep/a.png", f"{tmp_path}/dog/b.PNG"]
    assert dataset.listing.ignored == 8
    assert "ignored 8 entries" in caplog.text
    assert "annotations holds no images" in caplog.text


def test_accents_name_the_same_class_however_they_are_stored(tmp_path):
    save(tmp_path / "cafe\u0301/a.png")
    assert ImageFolder(list_images(tmp_path), ImageOptions(), label_names=["tea", "caf\u00e9"])[-1]["labels"] == 1


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("gray.png", Image.new("L", (8, 8), 90), (90, 90, 90)),
        ("deep.png", Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), (90, 90, 90)),
        ("opaque.png", Image.new("RGBA", (8, 8), (200, 30, 60, 255)), (200, 30, 60)),
        ("clear.png", Image.new("RGBA", (8, 8), (200, 30, 60, 0)), (255, 255, 255)),
        ("print.jpg", Image.new("CMYK", (8, 8), (55, 225, 195, 0)), (200, 30, 60)),
        ("palette.gif", Image.new("RGB", (8, 8), (200, 30, 60)), (200, 30, 60)),
        ("bits.bmp", Image.new("1", (8, 8), 1), (255, 255, 255)),
    ],
)
@pytest.mark.parametrize("resize", [None, 2])
def test_every_colour_mode_becomes_rgb(tmp_path, name, image, colour, resize):
    save(tmp_path / "a" / name, image)
    pixels = load(tmp_path, resize=resize)
    assert pixels.dtype == np.uint8
    assert distance(pixels, Image.new("RGB", (resize or 8,) * 2, colour)) <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
def test_rotated_photos_come_out_upright(tmp_path, orientation, ending):
    stored = gradient(128, 64)
    exif = stored.getexif()
    exif[0x0112] = orientation
    save(tmp_path / f"a/photo.{ending}", stored, exif=exif)
    upright = ImageOps.exif_transpose(stored)
    assert distance(load(tmp_path), upright) <= 12
    small = upright.resize((upright.width // 4, upright.height // 4), Image.Resampling.BILINEAR)
    assert distance(load(tmp_path, resize=16), small) <= 12


def test_fast_jpeg_decoding_gives_the_picture_of_a_full_decode(tmp_path):
    save(tmp_path / "a/photo.jpg", gradient(1003, 757), quality=95)
    with Image.open(tmp_path / "a/photo.jpg") as image:
        assert distance(load(tmp_path, resize=40), image.resize((52, 40), Image.Resampling.BILINEAR)) <= 3
        assert distance(load(tmp_path), image) == 0


@pytest.mark.parametrize("resize", [None, 6])
def test_crops_and_flips_cover_every_choice_and_follow_the_seed(tmp_path, resize):
    image = gradient(7, 6) if resize is None else gradient(14, 12)
    save(tmp_path / "a/a.png", image)
    whole = np.asarray(image.resize((7, 6), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    crops = [whole[:, y : y + 5, x : x + 5][:, :, ::step] for y in range(2) for x in range(3) for step in (1, -1)]
    dataset = ImageFolder(list_images(tmp_path), ImageOptions(resize=resize, crop=5, flip=True))

    def draw(seed):
        random.seed(seed)
        return [dataset[0]["pixel_values"].numpy().tobytes() for _ in range(80)]

    assert draw(0) == draw(0) != draw(1)
    assert set(draw(0)) == {crop.tobytes() for crop in crops}


@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = tmp_path / "a/huge.png"
    save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(SettingsError, match=r"huge\.png .* limit of 80,000,000 pixels"):
        load(tmp_path)


def test_a_thin_image_cannot_be_resized_past_the_limit(tmp_path):
    save(tmp_path / "a/thin.png", gradient(5000, 1))
    with pytest.raises(SettingsError, match="after resizing, past the limit"):
        load(tmp_path, resize=224)
    assert load(tmp_path, resize=224, crop=224).shape == (224, 224, 3)


@pytest.mark.parametrize("kept", [0, 20, 900])
def test_a_broken_file_is_named(tmp_path, kept):
    path = tmp_path / "a/broken.jpg"
    save(path, gradient(200, 200))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SettingsError, match=r"broken\.jpg cannot be read.*on_error"):
        load(tmp_path)


def test_a_crop_must_fit(tmp_path):
    save(tmp_path / "a/small.png")
    with pytest.raises(SettingsError, match=r"small\.png is 4x4, less than crop=5"):
        load(tmp_path, crop=5)
    with pytest.raises(SettingsError, match="crop=5 does not fit"):
        load(tmp_path, resize=4, crop=5)


def test_a_batch_of_mixed_sizes_says_what_to_set():
    with pytest.raises(SettingsError, match=r"2x2 and 3x2.*set resize"):
        collate_images([{"pixel_values": torch.zeros(3, 2, width), "labels": 0} for width in (2, 3)])


def test_folders_without_classes_are_explained(tmp_path):
    save(tmp_path / "train/cat/a.png")
    save(tmp_path / "val/cat/a.png")
    with pytest.raises(SettingsError, match=r"splits \['train', 'val'\], not classes"):
        list_images(tmp_path)
    with pytest.raises(SettingsError, match="Put each class in a folder"):
        list_images(tmp_path / "train/cat")


def test_shards_with_a_picture_are_not_an_image_folder(tmp_path):
    assert not recognizes(tmp_path)
    save(tmp_path / "plots/a.png")
    (tmp_path / "0.csv").touch()
    assert recognizes(tmp_path)
    assert not recognizes(tmp_path / "plots/a.png")
    (tmp_path / "1.csv").touch()
    assert not recognizes(tmp_path)
