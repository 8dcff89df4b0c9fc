"""The options of an image folder."""

from pydantic import Field

from batchwire_server.sources.options import LabelOptions


class ImageOptions(LabelOptions):
    """The options by which images are resized, cropped and flipped."""

    resize: int | None = Field(
        None, ge=1, description="Scale each image's shorter side to this. With no crop, keep the central square."
    )
    crop: int | None = Field(None, ge=1, description="Cut a square of this size at a random place.")
    center_crop: int | None = Field(None, ge=1, description="Cut a square of this size from the centre.")
    keep_shape: bool = Field(False, description="Resize without cutting, for images that all have one shape.")
    flip: bool = Field(False, description="Mirror half of the images at random.")
