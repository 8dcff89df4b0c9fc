"""Pixels of more than 8 bits, and the range by which they become 8. Few such files use all that their type holds."""

import logging
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from batchwire.errors import SettingsError

logger = logging.getLogger(__name__)

Reopen = Callable[[], AbstractContextManager[Image.Image]]

_DIM = 2**14  # Values that all lie below this fill a quarter of 16 bits at most.
_DEEP_COLOUR = re.compile(r"((?:RGB[AX]?|LA);16)([BLN])")


def is_deep(file: Image.Image) -> bool:
    """Of a file that has not been loaded."""
    return file.mode.startswith(("I", "F")) or _colour_layout(file) is not None


class Depth:
    """The way from one dataset's deep pixels to 8 bits. `pixel_range` is the values that are black and white."""

    def __init__(self, pixel_range: tuple[float, float] | None) -> None:
        self.pixel_range = pixel_range
        self.is_judged = False  # The range has been found to suit the dataset, or its warning has been given.

    def has_a_say_in(self, file: Image.Image) -> bool:
        """Not in colour over all 16 bits, which Pillow brings to 8 by itself, and in half the time."""
        is_plain = self.is_judged and self.pixel_range is None
        return is_deep(file) and not (is_plain and _colour_layout(file))

    def judge(self, what: str, low: float, high: float) -> None:
        """Warns, once, if values from `low` to `high` come out nearly black or are clipped."""
        if self.is_judged:
            return
        if self.pixel_range is None and 0 < high < _DIM and low >= 0:
            logger.warning(
                "%s: the values go up to only %g, and white is 65535, so the images are nearly black. Give their "
                "range, as in --pixel-range 0:%d. If they are meant to be dark, give 0:65535.",
                *(what, high, 2 ** max(1, int(high).bit_length()) - 1),
            )
            self.is_judged = True
        elif self.pixel_range is not None and (low < self.pixel_range[0] or high > self.pixel_range[1]):
            logger.warning("%s: the values go from %g to %g. Those outside --pixel-range are clipped.", what, low, high)
            self.is_judged = True

    def to_8_bits(self, file: Image.Image, values: NDArray[Any], path: str) -> Image.Image:
        """`values` are those that `deep_values` gave for this file. Pillow's own conversion clips at 255."""
        if values.dtype.kind == "f" and np.isnan(values).any():
            raise SettingsError(f'{path} has pixels that are not a number. Replace them, or set on_error="skip".')
        low, high = float(values.min()), float(values.max())
        if self.pixel_range is None and (file.mode == "F" or low < 0 or high > 0xFFFF):
            black = np.floor(low)
            raise SettingsError(
                f"{path} has signed or 32-bit pixels, which have no set range. These go from {low:g} to {high:g}. Give "
                f"the values of black and white, as in --pixel-range={black:.0f}:{max(np.ceil(high), black + 1):.0f}."
            )
        self.judge(path, low, high)
        if self.pixel_range is None:
            levels = values >> 8
        else:
            black, white = self.pixel_range
            levels = np.rint((np.clip(values.astype(np.float64), black, white) - black) * (255 / (white - black)))
        image = Image.fromarray(levels.astype(np.uint8))
        if file.mode == "RGBA":
            image.putalpha(file.getchannel("A"))
        elif values.ndim == 3 and "transparency" in file.info:
            image.info["transparency"] = file.info["transparency"]
        return image


def deep_values(file: Image.Image, reopen: Reopen) -> NDArray[Any]:
    """The values of a deep image, without its transparency. `file` has been loaded, and `reopen` opens it anew."""
    values = np.asarray(file)
    if values.ndim == 2:
        return values
    # Pillow keeps only the high byte of a colour. Told of the other byte order, it keeps the low one.
    with reopen() as again:
        layout: Any = _colour_layout(again)
        is_big = layout[2] == "B" or (layout[2] == "N" and sys.byteorder == "big")
        # Grey with transparency has no other order, but as four bytes of RGBA its low byte is green.
        mode, channels = ("RGBA", [1, 1, 1]) if layout[1] == "LA;16" else (layout[1] + "BL"[is_big], [0, 1, 2])
        tiles: Any = again
        tiles.tile = [_with_raw_mode(tile, mode) for tile in tiles.tile]
        low = np.asarray(again)[:, :, channels]
    whole: NDArray[np.uint16] = values[:, :, :3].astype(np.uint16) << 8 | low
    return whole


def _colour_layout(file: Any) -> re.Match[str] | None:
    arguments = file.tile[0][3] if getattr(file, "tile", None) and file.format in ("PNG", "TIFF") else ""
    return _DEEP_COLOUR.fullmatch(arguments if isinstance(arguments, str) else str(arguments[0]))


def _with_raw_mode(tile: Any, mode: str) -> Any:
    fields = (*tile[:3], mode if isinstance(tile[3], str) else (mode, *tile[3][1:]))
    return tile._make(fields) if hasattr(tile, "_make") else fields  # Pillow 10 has plain tuples.
