"""Image files as RGB pixels, the way up that they are stored, and the turn that makes them upright."""

import io
import logging
import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from batchwire.errors import SettingsError
from batchwire_server.sources.images import jpeg
from batchwire_server.sources.images.depth import Depth, deep_values, is_deep
from batchwire_server.sources.images.metadata import without_metadata

logger = logging.getLogger(__name__)

# Pixels in one image, before or after resizing: 320 MB once decoded. Checked from the header, before any decoding.
MAX_PIXELS = 80_000_000

Pixels = NDArray[np.uint8]  # (height, width, 3), or with a fourth channel that means nothing.

# What Pillow's parsers let out on damaged bytes.
_FAULTS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    struct.error,
    TypeError,
    LookupError,
    ArithmeticError,
    RuntimeError,
)
_DEPTHS_JUDGED = 16  # Deep images that are decoded at start-up.
_MOST_NAMED = 5  # Files with damaged metadata, in each process.
_named: set[str] = set()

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

    def __init__(self, file: Image.Image, path: str, at_least: tuple[int, int] | None, depth: Depth) -> None:
        """A lossy JPEG is decoded at 1/2, 1/4 or 1/8 scale where that leaves `at_least` this size."""
        self._file, self._path, self._jpeg, self.size = file, path, None, file.size
        self._depth = depth if depth.has_a_say_in(file) else None
        source = getattr(file, "fp", None)
        self._data = source.getvalue() if isinstance(source, io.BytesIO) else None  # Without it, `path` has the bytes.
        data = None
        if file.format in ("JPEG", "MPO") and source:
            source.seek(0)
            data = source.read()
        drafted = file.draft(None, at_least) if at_least and data and jpeg.can_be_scaled(data) else None
        self.scale = round(self.size[0] / drafted[1][2]) if drafted else 1
        if data and file.mode in ("RGB", "L"):
            self._jpeg = data
        else:
            # A PNG's tag may follow its pixels, and Pillow turns a TIFF upright itself and then drops the tag.
            try:
                file.load()
            except _FAULTS:
                if data or (bare := _bare(path, self._data, load=True)) is None:
                    raise
                self._file, self._data = bare
            self.size = self.size if drafted else self._file.size
        self.orientation = _orientation(self._file, path)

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
        if self._depth is None:
            return _to_rgb(self._file)
        return _to_rgb(self._depth.to_8_bits(self._file, self.deep_values(), self._path))

    def deep_values(self) -> NDArray[Any]:
        """Those of an image of more than 8 bits."""
        return deep_values(self._file, partial(opened, self._path, self._data))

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


def judge_depth(images: Iterable[tuple[str, bytes | None]], depth: Depth) -> None:
    """Judges the first deep ones together, since one image of a dataset that fills 16 bits may well be dark."""
    ranges: list[tuple[float, float, str]] = []
    for path, data in images:
        with suppress(SettingsError), opened(path, data) as file:  # A bad file is on_error's business.
            if len(ranges) < _DEPTHS_JUDGED and is_deep(file) and file.mode != "F":
                values = Reader(file, path, None, depth).deep_values()
                ranges.append((float(values.min()), float(values.max()), path))
    if ranges:
        lows, highs, paths = zip(*ranges, strict=True)
        depth.judge(paths[0] + f" and {len(paths) - 1} more" * (len(paths) > 1), min(lows), max(highs))
        depth.is_judged |= depth.pixel_range is None and max(highs) > 0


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
            with _open(path, data) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise SettingsError(f"{path} is {image.width}x{image.height}, {too_large}")
                yield image
    except SettingsError:
        raise
    except Image.DecompressionBombError as error:
        raise SettingsError(f"{path} has {too_large}") from error
    except _FAULTS as error:
        # Pillow's own words would hold the buffer's address.
        cause = "its format is not known" if data is not None and isinstance(error, UnidentifiedImageError) else error
        raise SettingsError(
            f'{path} cannot be read as an image: {cause}. Replace or remove it, or set on_error="skip".'
        ) from error


def _open(path: str, data: bytes | None) -> Image.Image:
    try:
        return Image.open(path if data is None else io.BytesIO(data), formats=_formats())
    except _FAULTS:
        if (bare := _bare(path, data, load=False)) is None:
            raise
        return bare[0]


def _bare(path: str, data: bytes | None, *, load: bool) -> tuple[Image.Image, bytes] | None:
    """The image without its metadata, and its bytes, if that was all that was wrong."""
    try:
        if (bare := without_metadata(Path(path).read_bytes() if data is None else data)) is None:
            return None
        image = Image.open(io.BytesIO(bare.data), formats=_formats())
        if load:
            image.load()
    except _FAULTS:
        return None
    if bare.exif:
        image.info["exif"] = bare.exif
    _warn_of_metadata(path)
    return image, bare.data


def _orientation(file: Image.Image, path: str) -> int:
    try:
        tag = file.getexif().get(ExifTags.Base.Orientation, 1)
        return int(tag) if tag in _TURNS else 1
    except _FAULTS:
        _warn_of_metadata(path)
        return 1


def _warn_of_metadata(path: str) -> None:
    if len(_named) < _MOST_NAMED and path not in _named:
        _named.add(path)
        more = " Further such files are not named." * (len(_named) == _MOST_NAMED)
        logger.warning("%s has damaged metadata. Its pixels are served, but may not be upright.%s", path, more)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        # The colour under a transparent pixel is arbitrary, so show what a viewer would.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
