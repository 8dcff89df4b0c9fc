"""Pixels and masks as small image files."""

import base64
import colorsys
import io
from typing import Any

import numpy as np

from batchwire.wire.codec.arrays import Array

_SMALLEST = 8  # Pixels along a side. Anything thinner is more likely boxes or coordinates.
_CHANNELS = (1, 3, 4)
_LARGEST_PNG = 64  # Pixels along a side. A larger picture is a JPEG.
# Hues a golden angle apart, so that classes with close numbers look different. 0 is the background, and is clear.
_HUES = [colorsys.hsv_to_rgb(number * 0.381966 % 1, 0.85, 1) for number in range(255)]
_PALETTE = bytes([0, 0, 0, *(round(255 * part) for colour in _HUES for part in colour)])


def as_pictures(values: Array, stacked: bool, smallest: int = _SMALLEST) -> Array | None:
    """A view as (pictures, height, width, channels). `stacked` says that the first dimension counts samples."""
    if values.dtype.kind not in "biuf" or not values.size:
        return None
    if not stacked and values.ndim < 4:
        values = values[None]
    if values.ndim == 3:
        values = values[..., None]
    elif values.ndim == 4 and values.shape[1] in _CHANNELS:
        values = values.transpose(0, 2, 3, 1)
    fits = values.ndim == 4 and values.shape[3] in _CHANNELS and min(values.shape[1:3]) >= smallest
    return values if fits else None


def thumbnails(pictures: list[Array], side: int) -> tuple[list[str], bool]:
    """Data URLs, and whether the values were stretched to fit: all but bytes and floats from 0 to 1 are."""
    from PIL import Image

    stride = max(1, max(pictures[0].shape[:2]) // (2 * side))
    pixels, is_stretched = _as_bytes(np.stack([picture[::stride, ::stride, :3] for picture in pictures]))
    urls = []
    for picture in pixels:
        image = Image.fromarray(np.ascontiguousarray(picture[..., 0] if picture.shape[2] == 1 else picture))
        image.thumbnail((side, side))
        urls.append(_url(image, "png" if max(image.size) <= _LARGEST_PNG else "jpeg", quality=85))
    return urls, is_stretched


def mask_thumbnail(planes: Array, side: int) -> str:
    """One plane is a map of classes, and several are one object each. Each class or object gets a colour."""
    from PIL import Image

    height, width = planes.shape[1:]
    scale = min(1, side / max(height, width))
    rows, columns = (_centres(extent, max(1, round(extent * scale))) for extent in (height, width))
    small = np.nan_to_num(planes[:, rows[:, None], columns], posinf=0, neginf=0).astype(np.int64)
    numbers = small[0] if len(small) == 1 else ((small != 0) * np.arange(1, len(small) + 1)[:, None, None]).max(0)
    image = Image.fromarray(np.where(numbers == 0, 0, (numbers - 1) % 255 + 1).astype(np.uint8))
    image.putpalette(_PALETTE)
    return _url(image, "png", transparency=0)


def _centres(extent: int, count: int) -> Array:
    return ((np.arange(count) + 0.5) * extent / count).astype(np.int64)


def _url(image: Any, kind: str, **options: int) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _as_bytes(pixels: Array) -> tuple[Array, bool]:
    if pixels.dtype == np.uint8 and pixels.max() > 1:  # Bytes of only 0 and 1 would all look black.
        return pixels, False
    values = pixels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    with np.errstate(all="ignore"):
        scaled = np.nan_to_num((values - low) / (high - low or 1) * 255).clip(0, 255).round().astype(np.uint8)
    return scaled, (low, high) != (0, 1)
