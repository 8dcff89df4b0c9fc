"""Class folders of images, as a dataset of upright uint8 RGB tensors."""

import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image

from batchwire.errors import SettingsError
from batchwire_server.sources.images.listing import Listing
from batchwire_server.sources.images.options import ImageOptions

# Pixels in one image, before or after resizing: 320 MB once decoded. Checked from the header, before any decoding.
MAX_PIXELS = 80_000_000
# Files whose sizes are compared at start-up. A difference among the rest shows when a batch meets it.
_SIZES_CHECKED = 64

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ONE_SIZE = "A batch needs one size: set resize, such as resize=224, and leave out keep_shape."


class ImageFolder:
    """A map-style dataset over class folders. Samples are `{"pixel_values": uint8 (3, height, width), "labels": int}`.

    Random crops and flips draw from the global `random` module, which workers seed for each batch.
    """

    def __init__(self, listing: Listing, options: ImageOptions, label_names: Sequence[str] | None = None) -> None:
        resize, crop = options.resize, options.crop or options.center_crop
        if resize is not None and crop is not None and crop > resize:
            raise SettingsError(f"crop={crop} does not fit in images of resize={resize}. Raise resize or lower crop.")
        self.listing = listing
        self.label_names = list(listing.class_names if label_names is None else label_names)
        ids = {name: label for label, name in enumerate(self.label_names)}
        self.classes, self.class_to_idx = self.label_names, ids  # As torchvision names them.
        if unknown := [name for name in listing.class_names if name not in ids]:
            raise SettingsError(
                f"{listing.root} has the classes {unknown[:10]}, which are not among the {len(ids)} of labels_from "
                f"({', '.join(self.label_names[:10])}). Add them there, or rename or remove these folders."
            )
        self.labels = np.array([ids[name] for name in listing.class_names], np.int64)[listing.classes]
        self._resize, self._crop, self._centered, self._flip = resize, crop, bool(options.center_crop), options.flip

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        pixels = np.asarray(self._load(index)).transpose(2, 0, 1)
        if self._flip and random.random() < 0.5:
            pixels = pixels[:, :, ::-1]
        return {"pixel_values": torch.from_numpy(pixels.copy()), "labels": int(self.labels[index])}

    def spread(self, count: int) -> list[int]:
        """Up to `count` indices, evenly spaced."""
        count = min(count, len(self))
        return [step * len(self) // count for step in range(count)]

    def check_sizes(self) -> None:
        """Refuses at start-up a folder whose images plainly cannot be stacked."""
        if self._crop is not None:
            return
        stored_sizes = set()
        paths_by_size: dict[tuple[int, int], str] = {}
        for index in self.spread(_SIZES_CHECKED):
            try:
                with _opened(self.listing.path(index)) as image:
                    stored_size = image.size
                if stored_size not in stored_sizes:
                    paths_by_size.setdefault(self._load(index).size, self.listing.path(index))
                    stored_sizes.add(stored_size)
            except SettingsError:
                continue  # A bad file is on_error's business.
            if len(paths_by_size) > 1:
                found = " and ".join(f"{path} is {width}x{height}" for (width, height), path in paths_by_size.items())
                if self._resize is None:
                    raise SettingsError(f"{found}. {_ONE_SIZE}")
                raise SettingsError(f"After resizing, {found}. A batch needs one size: leave out keep_shape.")

    def _load(self, index: int) -> Image.Image:
        path = self.listing.path(index)
        with _opened(path) as file:
            drafted = None
            full_size = file.size
            if self._resize is not None:
                # JPEG can decode at 1/2, 1/4 or 1/8 scale. Staying at twice the target leaves the filtering to resize.
                drafted = file.draft(None, (2 * self._resize, 2 * self._resize))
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
        if self._resize is not None:
            width, height = (side * self._resize // min(size) for side in size)
        left, top, right, bottom = 0, 0, width, height
        if self._crop is not None:
            if self._crop > min(width, height):
                raise SettingsError(f"{path} is {width}x{height}, less than crop={self._crop}. Set resize as well.")
            spare = width - self._crop, height - self._crop
            left, top = (round(side / 2) if self._centered else random.randint(0, side) for side in spare)
            right, bottom = left + self._crop, top + self._crop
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


def collate_images(batch: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    images = [sample["pixel_values"] for sample in batch]
    sizes = sorted({f"{image.shape[2]}x{image.shape[1]}" for image in images})
    if len(sizes) > 1:
        raise SettingsError(f"This batch has images of {' and '.join(sizes)}. {_ONE_SIZE}")
    return {"pixel_values": torch.stack(images), "labels": torch.tensor([sample["labels"] for sample in batch])}


@cache
def _formats() -> list[str]:
    """Pillow goes by content, not by name, and would hand a PostScript file called a.jpg to Ghostscript."""
    Image.init()
    return [name for name in ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM") if name in Image.OPEN]


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    """The image with only its header read. Pillow's many kinds of error are translated here."""
    too_large = f"more than the limit of {MAX_PIXELS:,} pixels. Scale it down or remove it."
    try:
        with warnings.catch_warnings():
            # Pillow warns of sizes, which are checked here, and of damaged metadata, which does not touch the pixels.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            with Image.open(path, formats=_formats()) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise SettingsError(f"{path} is {image.width}x{image.height}, {too_large}")
                yield image
    except SettingsError:
        raise
    except Image.DecompressionBombError as error:
        raise SettingsError(f"{path} has {too_large}") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise SettingsError(
            f'{path} cannot be read as an image: {error}. Replace or remove it, or set on_error="skip".'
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
