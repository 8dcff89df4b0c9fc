"""The options of images, and of a folder or a table of them."""

import math
import re

from pydantic import Field, field_validator

from batchwire_server.sources.options import LabelOptions
from batchwire_server.sources.tables.options import TableOptions

_NUMBER = r"[-+]?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?"
_RANGE = re.compile(rf"\s*({_NUMBER})\s*(?::|\.\.|-|,)\s*({_NUMBER})\s*")


class ImageOptions(LabelOptions):
    """The options by which images are resized, cropped and flipped."""

    resize: int | None = Field(
        None, ge=1, description="Scale each image's shorter side to this. With no crop, keep the central square."
    )
    crop: int | None = Field(None, ge=1, description="Cut a square of this size at a random place.")
    center_crop: int | None = Field(None, ge=1, description="Cut a square of this size from the centre.")
    random_resized_crop: int | None = Field(
        None, ge=1, description="Cut a box of random area and shape, as torchvision does, and scale it to this square."
    )
    keep_shape: bool = Field(False, description="Resize without cutting, for images that all have one shape.")
    flip: bool = Field(False, description="Mirror half of the images at random.")
    pixel_range: str | None = Field(
        None, description="Black and white in images of more than 8 bits, such as 0:4095. Default: 0:65535."
    )

    @field_validator("pixel_range", mode="before")
    @classmethod
    def _low_and_high(cls, value: object) -> object:
        if value is None:
            return None
        found = _RANGE.fullmatch(":".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
        if found is None or not -math.inf < float(found[1]) < float(found[2]) < math.inf:
            raise ValueError("must be the value of black and the higher one of white, such as 0:4095")
        return f"{float(found[1])}:{float(found[2])}"


class ImageColumnOptions(TableOptions):
    """The options by which a table of images is read."""

    image_column: str | None = Field(None, description="The column of images, or of their file names.")

    @field_validator("image_column", mode="before")
    @classmethod
    def _by_position(cls, value: object) -> object:
        return str(value) if type(value) is int else value


class FolderOptions(ImageOptions):
    """The options of class folders."""

    cache_samples: bool = Field(False, description="Keep the decoded pixels of image files in the cache folder.")


class ImageSourceOptions(FolderOptions, ImageColumnOptions):
    """The options of images in class folders, or with a table."""

    images: str | None = Field(None, description="The folder of the images that a table names. Default: the table's.")


def wants_images(options: ImageOptions) -> bool:
    cuts = options.crop, options.center_crop, options.random_resized_crop, options.keep_shape
    return any([options.resize, *cuts, options.flip, options.pixel_range])


def black_and_white(pixel_range: str) -> tuple[float, float]:
    black, white = map(float, pixel_range.split(":"))
    return black, white


def later_options(options: ImageOptions) -> list[tuple[str, object]]:
    """What fingerprints hold only where it is set, so that those of checkpoints stay as they are."""
    return [(name, value) for name in ("random_resized_crop", "pixel_range") if (value := getattr(options, name))]
