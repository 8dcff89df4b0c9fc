"""torchvision's tv_tensors, and Pillow's images."""

import enum
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch

from batchwire.wire.codec.types.kind import ITSELF, Fields, Kind, Parts, load
from batchwire.wire.codec.types.objects import TensorSubclass

_TV_TENSORS = "torchvision.tv_tensors"
_EMPTY_SIDE = 2**16  # The longest side that an image of no pixels may have. Pillow sets memory aside for each row.


class TvTensor(TensorSubclass):
    """A tv_tensor. Its attributes are whichever its version of torchvision gives it."""

    tag = "tv_tensor"
    classes: ClassVar = dict.fromkeys(("Image", "Video", "Mask", "BoundingBoxes", "KeyPoints", "TVTensor"), _TV_TENSORS)

    def parts(self, value: Any) -> Parts:
        parts = super().parts(value)
        if self._is_boxes(type(value)) and isinstance(parts.get("format"), enum.Enum):
            parts["format"] = parts["format"].name
        return parts

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        if self._is_boxes(cls):
            parts["format"] = load(_TV_TENSORS, "BoundingBoxFormat")[parts["format"]]
        return super().build(cls, parts, device)

    def stays_on_cpu(self, part: str) -> bool:
        return part == "canvas_size"

    def _is_boxes(self, cls: type) -> bool:
        return getattr(self.known_base(cls), "__name__", None) == "BoundingBoxes"


class PillowImage(Kind):
    """An image as its pixels, its palette and its `info`, which holds any transparency."""

    tag = "PIL"
    classes: ClassVar = {"Image": "PIL.Image"}
    subclasses = "base"  # One for each file format.
    extensible = False

    def parts(self, value: Any) -> Parts:
        pixels = np.frombuffer(value.tobytes(), np.uint8)  # First, since loading a file may change the rest.
        palette = None
        if value.mode in ("P", "PA") and value.palette is not None:
            palette = value.palette.mode, bytes(value.getpalette(value.palette.mode))
        info = {key: plain for key, entry in value.info.items() if (plain := _plain(entry)) is not None}
        return {"mode": value.mode, "size": value.size, "pixels": pixels, "palette": palette, "info": info}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        (width, height), pixels = parts["size"], parts["pixels"]
        if max(width, 1) * max(height, 1) > 8 * pixels.nbytes + _EMPTY_SIDE:
            raise ValueError("an image with too few pixels for its size")
        image = load("PIL.Image", "frombytes")(parts["mode"], (width, height), pixels.tobytes())
        if parts["palette"] is not None:
            mode, colours = parts["palette"]
            image.putpalette(colours, mode)
        image.info.update(parts["info"])
        return image

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        parts = self.parts(value)
        details = {"mode": value.mode, "palette": parts["palette"], "transparency": value.info.get("transparency")}
        return {ITSELF: value}, {name: detail for name, detail in details.items() if detail is not None}


def _plain(entry: Any) -> Any:
    """`None` for a decoder's own objects, which some formats leave in `info`."""
    if isinstance(entry, tuple | list):
        items = [_plain(item) for item in entry]
        return None if None in items else tuple(items) if isinstance(entry, tuple) else items
    if isinstance(entry, int | str | bytes):
        return entry
    return float(entry) if isinstance(entry, Real) else None
