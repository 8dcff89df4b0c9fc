"""Tensors that hold pictures, as thumbnails."""

import base64
import io
from contextlib import suppress
from typing import Any

import numpy as np

from batchwire.wire.codec.arrays import Array
from batchwire.wire.codec.fields import as_array
from batchwire.wire.codec.types.registry import kind_of

_SIDE = 128  # Pixels along a thumbnail's longer side.
_SMALLEST = 8  # Pixels along a side. Anything thinner is more likely boxes or coordinates.
_CHANNELS = (1, 3, 4)
_MASKS = 16  # The most that are shown of one field.


def as_pictures(values: Array, stacked: bool) -> Array | None:
    """A view as (pictures, height, width, channels). `stacked` says that the first dimension counts samples."""
    if values.dtype.kind not in "biuf" or not values.size:
        return None
    if not stacked and values.ndim < 4:
        values = values[None]
    if values.ndim == 3:
        values = values[..., None]
    elif values.ndim == 4 and values.shape[1] in _CHANNELS:
        values = values.transpose(0, 2, 3, 1)
    fits = values.ndim == 4 and values.shape[3] in _CHANNELS and min(values.shape[1:3]) >= _SMALLEST
    return values if fits else None


def known_pictures(leaf: Any) -> Array | None:
    """As `as_pictures`, for a Pillow image or a torchvision `Mask`, whose class says what it is."""
    tag = getattr(kind_of(leaf), "tag", None)
    if tag == "PIL" and min(leaf.size):
        is_shown_as_it_is = leaf.mode in ("L", "RGB", "I", "F") or leaf.mode.startswith("I;")
        with suppress(ValueError):  # Pillow cannot convert every mode.
            values = np.asarray(leaf if is_shown_as_it_is else leaf.convert("RGBA"))
            return np.atleast_3d(values)[None]
    if tag == "tv_tensor" and type(leaf).__name__ == "Mask" and leaf.ndim > 1 and leaf.numel():
        # As floats, which are stretched to fit: class ids would all look black as bytes.
        mask = as_array(leaf)
        return None if mask is None else mask.reshape(-1, *mask.shape[-2:], 1)[:_MASKS].astype(np.float32)
    return None


def thumbnails(pictures: Array) -> list[str]:
    """As data URLs. Bytes and floats from 0 to 1 are shown as they are, and other ranges are stretched to fit."""
    from PIL import Image

    stride = max(1, max(pictures.shape[1:3]) // (2 * _SIDE))
    pixels = pictures[:, ::stride, ::stride, :3]
    urls = []
    for picture in pixels if pixels.dtype == np.uint8 else _as_bytes(pixels):
        image = Image.fromarray(np.ascontiguousarray(picture[..., 0] if picture.shape[2] == 1 else picture))
        image.thumbnail((_SIDE, _SIDE))
        kind, file = "png" if max(image.size) <= _SIDE // 2 else "jpeg", io.BytesIO()
        image.save(file, kind, quality=85)
        urls.append(f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}")
    return urls


def _as_bytes(pixels: Array) -> Array:
    values = pixels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    with np.errstate(all="ignore"):
        return np.nan_to_num((values - low) / (high - low or 1) * 255).clip(0, 255).round().astype(np.uint8)
