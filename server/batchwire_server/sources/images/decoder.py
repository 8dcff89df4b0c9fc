"""Image files as upright uint8 RGB tensors, resized, cropped and flipped."""

import logging
import random
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from batchwire.errors import SettingsError
from batchwire_server.collate.image_rows import empty_image
from batchwire_server.sources.images.boxes import draw_box, shortest_side
from batchwire_server.sources.images.depth import Depth
from batchwire_server.sources.images.options import ImageOptions, black_and_white
from batchwire_server.sources.images.reading import MAX_PIXELS, Pixels, Reader, judge_depth, opened, upright
from batchwire_server.sources.storage.urls import shown

logger = logging.getLogger(__name__)

Options = TypeVar("Options", bound=ImageOptions)

ONE_SIZE = "A batch needs one size: set resize, such as resize=224, and leave out keep_shape."
_CUTS = ("crop", "center_crop", "random_resized_crop", "keep_shape")
_CENTRAL_SHARE = 0.875  # Of the shorter side, which the standard recipe evaluates on: 224 of 256.


def with_cut(options: Options) -> Options:
    """The options with the cut that they imply."""
    if len(cuts := [name for name in _CUTS if getattr(options, name)]) > 1:
        raise SettingsError(f"{' and '.join(cuts)} exclude each other. Keep one.")
    if not options.resize or cuts:
        return options
    # Whatever the shapes, so that the batch's shape never depends on which files happen to be there.
    logger.info("%s: serving the central square of each image. keep_shape serves all of it.", shown(options.source))
    return options.model_copy(update={"center_crop": options.resize})


def for_evaluation(options: Options) -> Options:
    """The options that give images of the same size with nothing left to chance."""
    changes: dict[str, object] = {"flip": False, "crop": None, "random_resized_crop": None}
    if side := options.random_resized_crop:
        changes["resize"] = round(side / _CENTRAL_SHARE)
    return options.model_copy(update=changes | {"center_crop": side or options.crop or options.center_crop})


class Stored(NamedTuple):
    """What a file says of its pixels: its size, how many times smaller they were decoded, and which way up they are."""

    width: int
    height: int
    scale: int
    orientation: int


class Decoded(NamedTuple):
    """The half of an image's work that no random draw touches."""

    pixels: Pixels
    stored: Stored


class ImageDecoder:
    """The decoder of an image at `path`, or of `data` that `path` only names in messages.

    Random crops and flips draw from the global `random` module, which workers seed for each batch.
    """

    def __init__(self, options: ImageOptions) -> None:
        resize, crop = options.resize, options.crop or options.center_crop
        if resize is not None and crop is not None and crop > resize:
            raise SettingsError(f"crop={crop} does not fit in images of resize={resize}. Raise resize or lower crop.")
        self.resize, self.crop, self._centered, self._flip = resize, crop, bool(options.center_crop), options.flip
        self._box_side, self._crops_at_random = options.random_resized_crop, bool(options.crop)
        self.depth = Depth(black_and_white(options.pixel_range) if options.pixel_range else None)
        if self._box_side is not None and self._box_side**2 > MAX_PIXELS:
            raise SettingsError(f"random_resized_crop={self._box_side} is past the limit of {MAX_PIXELS:,} pixels.")

    def pixels(self, path: str, data: bytes | None = None) -> torch.Tensor:
        if self._box_side is None:
            return self._written(self.load(path, data))
        if self.resize is not None:
            return self._from_box(np.asarray(self.load(path, data)))
        with opened(path, data) as file:
            reader = self._reader(file, path)
            part = reader.upright_part(*draw_box(*reader.upright_size))
        return self._written(self._scaled(part))

    @property
    def repeatable_options(self) -> tuple[object, ...]:
        """All that `repeatable` depends on, beside the file."""
        cut = self.crop if self._centered else None
        return self.resize, cut, self._crops_at_random, None if self.resize else self._box_side, self.depth.pixel_range

    def repeatable(self, path: str) -> Decoded:
        """Upright and resized, but for a random `crop`: Pillow rounds a part of an image otherwise than the whole."""
        with opened(path) as file:
            reader = self._reader(file, path)
            image, stored = reader.image(), Stored(*reader.size, reader.scale, reader.orientation)
            if self._box_side is not None and self.resize is None:
                image = upright(image, stored.orientation)
            elif not self._crops_at_random:
                image = self._fit(image, stored, path)
            return Decoded(np.asarray(image), stored)

    def finish(self, decoded: Decoded, path: str) -> torch.Tensor:
        """What `pixels` gives, from the same random draws."""
        if self._box_side is not None:
            return self._from_box(decoded.pixels)
        if self._crops_at_random:
            return self._written(self._fit(Image.fromarray(decoded.pixels), decoded.stored, path))
        return self._written(decoded.pixels)

    def check(self, images: Sequence[tuple[str, bytes | None]]) -> None:
        """Refuses at start-up images that plainly cannot be stacked, and warns of those that come out too dark."""
        judge_depth(images, self.depth)
        if self.crop is not None or self._box_side is not None:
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
        """The upright image after `resize` and a square crop."""
        with opened(path, data) as file:
            reader = self._reader(file, path)
            # All rows, even for a crop: Pillow orders its two passes by the image's size, and so rounds otherwise.
            return self._fit(reader.image(), Stored(*reader.size, reader.scale, reader.orientation), path)

    def _reader(self, file: Image.Image, path: str) -> Reader:
        """The scale follows from the image and the options alone, so that all crops are cut from the same pixels."""
        if self.resize is not None:
            return Reader(file, path, (2 * self.resize,) * 2, self.depth)  # This leaves the filtering to resize.
        # Even the smallest box is not enlarged because of it.
        most = shortest_side(*file.size) // self._box_side if self._box_side else 1
        return Reader(file, path, (file.width // most, file.height // most) if most > 1 else None, self.depth)

    def _fit(self, image: Image.Image, stored: Stored, path: str) -> Image.Image:
        """Resizing and cropping treat all sides alike, so the turn can wait until the image is small."""
        width, height = size = stored.width, stored.height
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
            return upright(image.crop((left, top, right, bottom)), stored.orientation)
        if (right - left) * (bottom - top) > MAX_PIXELS:
            advice = "Lower resize, or leave it out." if self._box_side else "Leave out keep_shape, or lower resize."
            raise SettingsError(
                f"{path} would be {width}x{height} after resizing, past the limit of {MAX_PIXELS:,} pixels. {advice}"
            )
        # Only the part that the crop keeps is scaled.
        x, y = stored.width / stored.scale, stored.height / stored.scale
        box = (left * x / width, top * y / height, min(right * x / width, x), min(bottom * y / height, y))
        return upright(image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, box), stored.orientation)

    def _from_box(self, whole: Pixels) -> torch.Tensor:
        left, top, width, height = draw_box(whole.shape[1], whole.shape[0])
        return self._written(self._scaled(whole[top : top + height, left : left + width]))

    def _scaled(self, part: Pixels) -> Pixels:
        """As torchvision's v2 transforms scale uint8. torch's kernel is fast only for dense, channels-last input."""
        dense = np.empty((1, *part.shape), np.uint8)
        dense[0] = part
        image = torch.from_numpy(dense.transpose(0, 3, 1, 2))
        scaled = torch.nn.functional.interpolate(image, self._box_side, mode="bilinear", antialias=True)
        pixels: Pixels = scaled.numpy()[0].transpose(1, 2, 0)
        return pixels

    def _written(self, image: Image.Image | Pixels) -> torch.Tensor:
        """One copy puts the channels first, flips, and fills the batch."""
        if not isinstance(image, np.ndarray):
            image = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)
        result = empty_image(*image.shape[:2])
        _split_channels(image, result.numpy(), mirrored=self._flip and random.random() < 0.5)
        return result


def _split_channels(image: Pixels, planes: NDArray[np.uint8], mirrored: bool) -> None:
    if image.shape[2] == 3 or mirrored or not image.flags.c_contiguous:
        planes[:] = image[:, :: -1 if mirrored else 1, :3].transpose(2, 0, 1)
        return
    # NumPy narrows words to their low bytes with vector instructions, but gathers every fourth byte one by one.
    values, flat = image.reshape(-1), planes.reshape(3, -1)
    for channel in range(3):
        np.copyto(flat[channel, :-1], values[channel : channel - 4].view("<u4"), "unsafe")
    flat[:, -1] = values[-4:-1]
