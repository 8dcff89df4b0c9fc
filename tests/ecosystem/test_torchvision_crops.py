"""`random_resized_crop` against torchvision's `RandomResizedCrop`."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from batchwire_server.sources.images.boxes import draw_box
from batchwire_server.sources.images.decoder import ImageDecoder
from batchwire_server.sources.images.options import ImageOptions
from tests.support.images import of_every_kind

transforms = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")

DRAWS = 3000
FILES = of_every_kind()


def boxes_of_both(width, height, count):
    """Each as rows of left, top, width and height."""
    random.seed(0)
    torch.manual_seed(0)
    crop, image = transforms.RandomResizedCrop(8), torch.empty(3, height, width)
    theirs = np.array([crop.get_params(image, crop.scale, crop.ratio) for _ in range(count)])
    return np.array([draw_box(width, height) for _ in range(count)]), theirs[:, [1, 0, 3, 2]]


def measures(boxes):
    return [*boxes.T, boxes[:, 2] * boxes[:, 3], boxes[:, 2] / boxes[:, 3]]


@pytest.mark.parametrize("size", [(500, 375), (100, 600), (5, 4)])
def test_boxes_have_the_same_distribution(size):
    """By Kolmogorov and Smirnov's test, at a level of 1 in 1,000. A third of the tall image's boxes are fall-backs."""
    for ours, theirs in zip(*map(measures, boxes_of_both(*size, DRAWS)), strict=True):
        values = np.union1d(ours, theirs)
        below = [np.searchsorted(np.sort(one), values, "right") / DRAWS for one in (ours, theirs)]
        assert np.abs(below[0] - below[1]).max() < 1.95 * (2 / DRAWS) ** 0.5


@pytest.mark.parametrize("size", [(1000, 20), (21, 1000), (999, 7), (1, 200)])
def test_the_fall_back_is_the_same(size):
    ours, theirs = boxes_of_both(*size, 5)
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("side", [24, 100])
def test_the_pixels_are_those_of_v2_on_uint8_and_nearly_pillows(name, side):
    decoder = ImageDecoder(ImageOptions(random_resized_crop=side))
    with Image.open(io.BytesIO(FILES[name])) as file:
        file.load()
        image = ImageOps.exif_transpose(file).convert("RGB")
    for seed in range(3):
        random.seed(seed)
        found = decoder.pixels(name, FILES[name])
        random.seed(seed)
        left, top, width, height = draw_box(*image.size)
        box = top, left, height, width, [side, side]
        assert torch.equal(found, v2.functional.resized_crop(v2.functional.pil_to_tensor(image), *box))
        by_pillow = v2.functional.pil_to_tensor(v2.functional.resized_crop(image, *box))
        assert (found.int() - by_pillow).abs().max() <= 2
