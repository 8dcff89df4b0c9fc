"""Image files as RGB pixels, the way up that they are stored, and the turn that makes them upright."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from batchwire.errors import SettingsError
from batchwire_server.sources.images import jpeg

# Pixels in one image, before or after resizing: 320 MB once decoded. Checked from the header, before any decoding.
MAX_PIXELS = 80_000_000

Pixels = NDArray[np.uint8]  # (height, width, 3), or with a fourth channel that means nothing.

# By EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The same turns in steps: the stored rows are reversed, the stored columns are, and the two change places.
_ROWS_REVERSED, _COLUMNS_REVERSED, _SIDEWAYS = (3, 4, 6, 7), (2, 3, 7, 8), (5, 6, 7, 8)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


class Reader:
    """One opened image. `size` is that of the file, and `scaled_size` that of its pixels, `scale` times less."""

    def __init__(self, file: Image.Image, path: str, at_least: tuple[int, int] | None) -> None:
        """A lossy JPEG is decoded at 1/2, 1/4 or 1/8 scale where that leaves `at_least` this size."""
        self._file, self._path, self._jpeg, self.size = file, path, None, file.size
        data = None
        if file.format in ("JPEG", "MPO") and (source := getattr(file, "fp", None)):
            source.seek(0)
            data = source.read()
        drafted = file.draft(None, at_least) if at_least and data and jpeg.can_be_scaled(data) else None
        self.scale = round(self.size[0] / drafted[1][2]) if drafted else 1
        if data and file.mode in ("RGB", "L"):
            self._jpeg = data
        else:
            # A PNG's tag may follow its pixels, and Pillow turns a TIFF upright itself and then drops the tag.
            file.load()
            self.size = self.size if drafted else file.size
        tag = file.getexif().get(ExifTags.Base.Orientation, 1)
        self.orientation = int(tag) if tag in _TURNS else 1

    @property
    def scaled_size(self) -> tuple[int, int]:
        return self._file.size

    @property
    def upright_size(self) -> tuple[int, int]:
        """In scaled pixels."""
        width, height = self.scaled_size
        return (height, width) if self.orientation in _SIDEWAYS else (width, height)

    def image(self) -> Image.Image:
        if self._jpeg and jpeg.decode_into(image := Image.new("RGB", self.scaled_size, None), self._jpeg, self.scale):
            return image
        self._file.load()
        return _to_rgb(self._file, self._path)

    def upright_part(self, left: int, top: int, width: int, height: int) -> Pixels:
        """A part of the upright image, in scaled pixels."""
        if self.orientation in _SIDEWAYS:
            left, top, width, height = top, left, height, width
        if self.orientation in _ROWS_REVERSED:
            top = self.scaled_size[1] - top - height
        if self.orientation in _COLUMNS_REVERSED:
            left = self.scaled_size[0] - left - width
        if (rows := self._first_rows(top + height)) is None:
            return np.asarray(upright(self.image().crop((left, top, left + width, top + height)), self.orientation))
        part = rows.view(np.uint32)[top : top + height, left : left + width, 0]  # Whole pixels move faster.
        part = part[::-1] if self.orientation in _ROWS_REVERSED else part
        part = part[:, ::-1] if self.orientation in _COLUMNS_REVERSED else part
        part = part.T if self.orientation in _SIDEWAYS else part
        return (part if self.orientation == 1 else part.copy())[:, :, None].view(np.uint8)

    def _first_rows(self, count: int) -> Pixels | None:
        """At least this many rows of a JPEG, decoded straight into an array."""
        if self._jpeg is None:
            return None
        (width, height), data = self.scaled_size, None
        if (count := count + jpeg.CONTEXT_ROWS) < height:
            data = jpeg.top_of(self._jpeg, self.size, count * self.scale)
        rows = np.empty((count if data else height, width, 4), np.uint8)
        image = Image.frombuffer("RGBX", (width, len(rows)), rows, "raw", "RGBX", 0, 1)
        # An image that is no longer read-only has taken memory of its own.
        return rows if jpeg.decode_into(image, data or self._jpeg, self.scale) and image.readonly else None


@cache
def _formats() -> list[str]:
    """Pillow goes by content, not by name, and would hand a PostScript file called a.jpg to Ghostscript."""
    Image.init()
    return [name for name in ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM") if name in Image.OPEN]


@contextmanager
def opened(path: str, data: bytes | None = None) -> Iterator[Image.Image]:
    """The image with only its header read. Pillow's many kinds of error are translated here."""
    too_large = f"more than the limit of {MAX_PIXELS:,} pixels. Scale it down or remove it."
    try:
        with warnings.catch_warnings():
            # Pillow warns of sizes, which are checked here, and of damaged metadata, which does not touch the pixels.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            with Image.open(path if data is None else io.BytesIO(data), formats=_formats()) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise SettingsError(f"{path} is {image.width}x{image.height}, {too_large}")
                yield image
    except SettingsError:
        raise
    except Image.DecompressionBombError as error:
        raise SettingsError(f"{path} has {too_large}") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        # Pillow's own words would hold the buffer's address.
        cause = "its format is not known" if data is not None and isinstance(error, UnidentifiedImageError) else error
        raise SettingsError(
            f'{path} cannot be read as an image: {cause}. Replace or remove it, or set on_error="skip".'
        ) from error


def _to_rgb(image: Image.Image, path: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit scan white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise SettingsError(f"{path} has 32-bit pixels, which have no set range. Save it with 8 or 16 bits.")
        return Image.fromarray((values >> 8).astype(np.uint8)).convert("RGB")
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        # The colour under a transparent pixel is arbitrary, so show what a viewer would.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
