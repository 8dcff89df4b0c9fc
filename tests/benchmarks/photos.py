"""The workload `imagenet`: JPEG files for a random resized crop and a flip.

Each loader draws its own boxes. So that any of them can be checked, a photo's colour changes evenly from left to right
and from top to bottom, which tells where a crop was taken.
"""

import io
import math
import os
import random

import numpy as np
from PIL import Image

from tests.benchmarks.processes import scratch
from tests.benchmarks.results import require
from tests.benchmarks.workloads import SIDE, Images

WIDTH, HEIGHT = 500, 375
EPOCH = 40 * Images.batch_size
OTHER_DECODER = 8  # The mean difference allowed to a peer that decodes and scales in its own way.

_DISTINCT = 64
_RAMP = 110  # The change in red across a photo, and in green down it.
_AREAS, _RATIOS = (0.08, 1), (3 / 4, 4 / 3)  # torchvision's defaults.
_SLACK = 1.05  # Sides are rounded to whole pixels.
_SAME = 1  # A mean difference that only rounding makes. A box that is one pixel off makes more.
_MOVES = np.vstack([np.eye(4), [[1, 0, 1, 0], [0, 1, 0, 1]]])  # Of one edge, or of the whole box.
_CHECKED = 12  # Images of each batch. Among 24, all are flipped alike once in eight million checks.


def original(index):
    """That sample's file, of about 110 KB as ImageNet's are: noise at several scales, the finest in colour."""
    if not (path := scratch() / f"photo-{index % _DISTINCT}.jpg").exists():
        draw = np.random.default_rng(index % _DISTINCT)
        pixels = 0.2 * draw.integers(0, 256, (HEIGHT, WIDTH, 3))
        for step, weight in ((64, 0.3), (16, 0.25), (4, 0.25)):
            noise = Image.fromarray(draw.integers(0, 256, (HEIGHT // step, WIDTH // step), np.uint8))
            pixels += weight * np.asarray(noise.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))[..., None]
        pixels[..., 0] += _RAMP * np.linspace(-0.5, 0.5, WIDTH)
        pixels[..., 1] += _RAMP * np.linspace(-0.5, 0.5, HEIGHT)[:, None]
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=93)
    return path


def _paths(count):
    return [scratch() / f"photos-{count}" / f"{index:07}" / "photo.jpg" for index in range(count)]


def folder(count=EPOCH):
    """An image folder of hard links to the originals. Each has a class of its own, so its label is its index."""
    root = scratch() / f"photos-{count}"
    if not root.exists():
        for index, path in enumerate(_paths(count)):
            path.parent.mkdir(parents=True)
            os.link(original(index), path)
    return root


def boxes(count):
    """(left, top, width, height), distributed as torchvision's are, for peers that have no such transform."""
    draw, found = random.Random(0), []
    while len(found) < count:
        area, ratio = WIDTH * HEIGHT * draw.uniform(*_AREAS), math.exp(draw.uniform(*map(math.log, _RATIOS)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= WIDTH and height <= HEIGHT:
            found.append((draw.randint(0, WIDTH - width), draw.randint(0, HEIGHT - height), width, height))
    return found


def _edges(pixels):
    """Roughly the (left, top, right, bottom) that an image shows of its photo. Mirrored, left is the greater."""
    red, green, blue = pixels.astype(np.float32).transpose(2, 0, 1)
    places = (np.arange(SIDE) + 0.5) / SIDE
    lines = [np.polyfit(places, ramp, 1) for ramp in ((red - blue).mean(0), (green - blue).mean(1))]
    return (np.array([np.polyval(line, end) for end in (0, 1) for line in lines]) / _RAMP + 0.5) * ([WIDTH, HEIGHT] * 2)


def _shift(pixels, expected):
    """How far (right, down) the detail of `pixels` lies in `expected`, by phase correlation."""
    ours, theirs = (np.fft.rfft2(image[..., 2]) for image in (pixels, expected))
    cross = theirs * ours.conj()
    likeness = np.fft.irfft2(cross / (np.abs(cross) ** 0.75 + 1))
    return (np.array(np.unravel_index(likeness.argmax(), likeness.shape))[::-1] + SIDE // 2) % SIDE - SIDE // 2


def trace(pixels, index):
    """The box that a channels-last image shows of that photo, whether it is flipped, and how far off it is.

    That is the mean difference of its values from Pillow's antialiased ones.
    """
    seen = _edges(pixels)
    if flipped := bool(seen[0] > seen[2]):
        seen = _edges(pixels := pixels[:, ::-1])
    photo, differences = Image.open(io.BytesIO(original(index).read_bytes())), {}

    def attempt(edges):
        left, top = np.clip(np.round(edges[:2]), 0, [WIDTH - 1, HEIGHT - 1]).astype(int).tolist()
        right, bottom = np.clip(np.round(edges[2:]), [left + 1, top + 1], [WIDTH, HEIGHT]).astype(int).tolist()
        box = left, top, right, bottom
        expected = np.asarray(photo.crop(box).resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        differences[box] = float(np.abs(expected.astype(np.int16) - pixels).mean())
        return box, expected

    box, expected = attempt(seen)
    for _ in range(2):
        box, expected = attempt(box + seen - _edges(expected))  # The photo's noise misleads about both images alike.
    # Another decoder rounds colours in its own way, which misplaces the box by a few pixels.
    size = np.subtract(box[2:], box[:2])
    attempt(box + np.tile(_shift(pixels, expected) * size / SIDE, 2))
    box = None
    while box != (box := min(differences, key=differences.get)) and differences[box] > _SAME:
        for move in (*_MOVES, *-_MOVES):
            attempt(box + move)
    return box, flipped, differences[box]


class ImageNet(Images):
    checked_batches = 2
    tolerance = _SAME

    def __init__(self):
        self.paths = list(map(str, _paths(EPOCH)))

    def __len__(self):
        return EPOCH

    def verify(self, batches):
        seen, traced = [], []
        for images, labels in batches:
            forms = f"{images.dtype}{list(images.shape)} and {labels.dtype}{list(labels.shape)}"
            size = self.batch_size
            require(forms == f"uint8{[size, 3, SIDE, SIDE]} and int64{[size]}", f"A batch is {forms}.")
            rows = np.linspace(0, size - 1, _CHECKED).astype(int)
            traced += [trace(images[row].transpose(1, 2, 0), labels[row]) for row in rows]
            seen += labels.tolist()
        corners, flips, differences = zip(*traced, strict=True)
        require(max(differences) <= self.tolerance, f"An image is {max(differences):.1f} from a crop of its photo.")
        for left, top, right, bottom in corners:
            width, height = right - left, bottom - top
            require(
                width * height * _SLACK >= _AREAS[0] * WIDTH * HEIGHT
                and max(width / height, height / width) <= _RATIOS[1] * _SLACK,
                f"A box is {width}x{height}.",
            )
        require(len(set(corners)) > len(corners) // 2, "The boxes are not random.")
        require(len(set(flips)) == 2, "The flips are not random.")
        self.verify_order(seen)
