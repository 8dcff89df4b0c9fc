"""The boxes of a random resized crop, with the distribution of torchvision's `RandomResizedCrop` at its defaults."""

import math
import random
from typing import NamedTuple

_AREAS = 0.08, 1.0  # As shares of the image.
_RATIOS = 3 / 4, 4 / 3  # Width over height.
_LOG_RATIOS = math.log(_RATIOS[0]), math.log(_RATIOS[1])
_ATTEMPTS = 10


class Box(NamedTuple):
    """A part of an image, in whole pixels."""

    left: int
    top: int
    width: int
    height: int


def draw_box(width: int, height: int) -> Box:
    """Draws from the global `random` module. Where no attempt fits, it is the largest central box of a usual ratio."""
    for _ in range(_ATTEMPTS):
        area, ratio = width * height * random.uniform(*_AREAS), math.exp(random.uniform(*_LOG_RATIOS))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            return Box(random.randint(0, width - across), random.randint(0, height - down), across, down)
    across = round(height * _RATIOS[1]) if width / height > _RATIOS[1] else width
    down = round(width / _RATIOS[0]) if width / height < _RATIOS[0] else height
    return Box((width - across) // 2, (height - down) // 2, across, down)


def shortest_side(width: int, height: int) -> int:
    """The least that a box of this image measures, either way."""
    return min(width, height, int(math.sqrt(width * height * _AREAS[0] * _RATIOS[0])))
