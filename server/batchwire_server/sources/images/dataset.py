"""Class folders of images, as a dataset of upright uint8 RGB tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchwire.errors import SettingsError
from batchwire_server.collate.image_rows import stack_images
from batchwire_server.sources.images.cache import ImageCache
from batchwire_server.sources.images.decoder import ONE_SIZE, ImageDecoder
from batchwire_server.sources.images.listing import Listing
from batchwire_server.sources.images.options import ImageOptions

# Files whose sizes are compared at start-up. A difference among the rest shows when a batch meets it.
_SIZES_CHECKED = 64


class ImageFolder:
    """A map-style dataset over class folders. Samples are `{"pixel_values": uint8 (3, height, width), "labels": int}`.

    Random crops and flips draw from the global `random` module, which workers seed for each batch.
    """

    def __init__(self, listing: Listing, options: ImageOptions, label_names: Sequence[str] | None = None) -> None:
        self._decoder = ImageDecoder(options)
        self.cache: ImageCache | None = None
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

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        pixels = self.cache.pixels(index) if self.cache else self._decoder.pixels(self.listing.path(index))
        return {"pixel_values": pixels, "labels": int(self.labels[index])}

    def cache_in(self, cache_dir: Path, source: str) -> None:
        self.cache = ImageCache(self._decoder, self.listing, source, cache_dir)

    def spread(self, count: int) -> list[int]:
        """Up to `count` indices, evenly spaced."""
        count = min(count, len(self))
        return [step * len(self) // count for step in range(count)]

    def check_sizes(self) -> None:
        """Refuses at start-up a folder whose images plainly cannot be stacked."""
        self._decoder.check_sizes((self.listing.path(index), None) for index in self.spread(_SIZES_CHECKED))


def check_one_size(images: Sequence[torch.Tensor]) -> None:
    sizes = sorted({f"{image.shape[2]}x{image.shape[1]}" for image in images})
    if len(sizes) > 1:
        raise SettingsError(f"This batch has images of {' and '.join(sizes)}. {ONE_SIZE}")


def collate_images(batch: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    check_one_size(images := [sample["pixel_values"] for sample in batch])
    return {"pixel_values": stack_images(images), "labels": torch.tensor([sample["labels"] for sample in batch])}
