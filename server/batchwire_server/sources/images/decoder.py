"""Image files as upright uint8 RGB tensors, resized, cropped and flipped."""

import io
import logging
import random
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from batchwire.errors import SettingsError
from batchwire_server.sources.images.options import ImageOptions
from batchwire_server.sources.storage.urls import shown

logger = logging.getLogger(__name__)

Options = TypeVar("Options", bound=ImageOptions)

# Pixels in one image, before or after resizing: 320 MB once decoded. Checked from the header, before any decoding.
MAX_PIXELS = 80_000_000

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ONE_SIZE = "A batch needs one size: set resize, such as resize=224, and leave out keep_shape."


def with_cut(options: Options) -> Options:
    """The options with the cut that they imply."""
    if len(cuts := [name for name in ("crop", "center_crop", "keep_shape") if getattr(options, name)]) > 1:
        raise SettingsError(f"{' and '.join(cuts)} exclude each other. Keep one.")
    if not options.resize or cuts:
        return options
    # Whatever the shapes, so that the batch's shape never depends on which files happen to be there.
    logger.info("%s: serving the central square of each image. keep_shape serves all of it.", shown(options.source))
    return options.model_copy(update={"center_crop": options.resize})


class ImageDecoder:
    """The decoder of an image at `path`, or of `data` that `path` only names in messages.

    Random crops and flips draw from the global `random` module, which workers seed for each batch.
    """

    def __init__(self, options: ImageOptions) -> None:
        resize, crop = options.resize, options.crop or options.center_crop
        if resize is not None and crop is not None and crop > resize:
            raise SettingsError(f"crop={crop} does not fit in images of resize={resize}. Raise resize or lower crop.")
        self.resize, self.crop, self._centered, self._flip = resize, crop, bool(options.center_crop), options.flip

    def pixels(self, path: str, data: bytes | None = None) -> torch.Tensor:
        pixels = np.asarray(self.load(path, data)).transpose(2, 0, 1)
        if self._flip and random.random() < 0.5:
            pixels = pixels[:, :, ::-1]
        return torch.from_numpy(pixels.copy())

    def check_sizes(self, images: Iterable[tuple[str, bytes | None]]) -> None:
        """Refuses at start-up images that plainly cannot be stacked."""
        if self.crop is not None:
            return
        stored_sizes = set()
        paths_by_size: dict[tuple[int, int], str] = {}
        for path, data in images:
            try:
                with opened(path, data) as image:
                    stored_size = image.size
                if stored_size not in stored_sizes:
                    paths_by_size.setdefault(self.load(path, data).size, path)
                    stored_sizes.add(stored_size)
            except SettingsError:
                continue  # A bad file is on_error's business.
            if len(paths_by_size) > 1:
                found = " and ".join(f"{path} is {width}x{height}" for (width, height), path in paths_by_size.items())
                if self.resize is None:
                    raise SettingsError(f"{found}. {ONE_SIZE}")
                raise SettingsError(f"After resizing, {found}. A batch needs one size: leave out keep_shape.")

    def load(self, path: str, data: bytes | None = None) -> Image.Image:
        with opened(path, data) as file:
            drafted = None
            full_size = file.size
            if self.resize is not None:
                # JPEG can decode at 1/2, 1/4 or 1/8 scale. Staying at twice the target leaves the filtering to resize.
                drafted = file.draft(None, (2 * self.resize, 2 * self.resize))
            file.load()
            # Read after loading, because Pillow turns a TIFF upright itself and then drops the tag.
            turn = _UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
            image = _to_rgb(file, path)
            if drafted is None:
                image = self._fit(image, image.size, image.size, path)
            else:
                image = self._fit(image, full_size, drafted[1][2:], path)
            # Resizing and cropping treat all sides alike, so the turn can wait until the image is small.
            return image if turn is None else image.transpose(turn)

    def _fit(self, image: Image.Image, size: tuple[int, int], extent: Sequence[float], path: str) -> Image.Image:
        """Resizes and crops. `size` is that of the file, and `extent` what it came to in `image`."""
        width, height = size
        if self.resize is not None:
            width, height = (side * self.resize // min(size) for side in size)
        left, top, right, bottom = 0, 0, width, height
        if self.crop is not None:
            if self.crop > min(width, height):
                raise SettingsError(f"{path} is {width}x{height}, less than crop={self.crop}. Set resize as well.")
            spare = width - self.crop, height - self.crop
            left, top = (round(side / 2) if self._centered else random.randint(0, side) for side in spare)
            right, bottom = left + self.crop, top + self.crop
        if (width, height) == size:
            return image.crop((left, top, right, bottom))
        if (right - left) * (bottom - top) > MAX_PIXELS:
            raise SettingsError(
                f"{path} would be {width}x{height} after resizing, past the limit of {MAX_PIXELS:,} pixels. "
                "Leave out keep_shape, or lower resize."
            )
        # Only the part that the crop keeps is scaled.
        x, y = extent
        box = (left * x / width, top * y / height, min(right * x / width, x), min(bottom * y / height, y))
        return image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, box)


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
