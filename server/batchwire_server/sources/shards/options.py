"""The options of shards that are streamed."""

from pydantic import Field

from batchwire_server.sources.images.options import ImageColumnOptions, ImageOptions, wants_images


class ShardOptions(ImageOptions, ImageColumnOptions):
    """The options of tables and of images, and those of a stream."""

    stream: bool | None = Field(
        None, description="Read the files as they are served, with no conversion first. Default: only tar shards."
    )
    shuffle_mb: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="Megabytes of a stream's files whose samples are shuffled together. Default: 64, 128 for images.",
    )

    @property
    def asks_for_images(self) -> bool:
        return wants_images(self) or self.image_column is not None
