"""The options of images, and of a folder of them."""

from pydantic import Field

from batchwire_server.sources.options import LabelOptions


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


class FolderOptions(ImageOptions):
    """The options of an image folder."""

    cache_samples: bool = Field(False, description="Keep an image folder's decoded pixels in the cache folder.")


def later_options(options: ImageOptions) -> list[tuple[str, int]]:
    """What fingerprints hold only where it is set, so that those of checkpoints stay as they are."""
    return [("random_resized_crop", options.random_resized_crop)] if options.random_resized_crop else []
