"""Images as datasets of upright uint8 RGB tensors, and their collation."""

import copy
import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from batchwire.errors import SettingsError
from batchwire_server.collate.image_rows import stack_images
from batchwire_server.sampling.keys import digest
from batchwire_server.sources.images.cache import ImageCache
from batchwire_server.sources.images.decoder import ONE_SIZE, ImageDecoder, for_evaluation
from batchwire_server.sources.images.listing import Listing
from batchwire_server.sources.images.options import ImageOptions, later_options
from batchwire_server.transforms.holdout import Augmenting

# Files whose sizes are compared at start-up. A difference among the rest shows when a batch meets it.
_SIZES_CHECKED = 64
# Reading every image would take as long as an epoch, so the fingerprint holds all names and sizes, and these bytes.
_FILES_READ = 16
_BYTES_READ = 1 << 16


class Images(Augmenting):
    """A map-style dataset whose samples are `{"pixel_values": uint8 (3, height, width)}`.

    Random crops and flips draw from the global `random` module, which workers seed for each batch.
    """

    def __init__(self, options: ImageOptions) -> None:
        self._options, self._decoder = options, ImageDecoder(options)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def file(self, index: int) -> tuple[str, bytes | None]:
        """An image's path, or else its name and its bytes."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"pixel_values": self._pixels(range(len(self))[index])}

    def unaugmented(self) -> Self:
        plain = copy.copy(self)
        Images.__init__(plain, for_evaluation(self._options))
        plain._decoder.depth = self._decoder.depth
        return plain

    def spread(self, count: int) -> list[int]:
        """Up to `count` indices, evenly spaced."""
        count = min(count, len(self))
        return [step * len(self) // count for step in range(count)]

    def check(self) -> None:
        self._decoder.check([self.file(index) for index in self.spread(_SIZES_CHECKED)])

    def fingerprint(self, label_names: list[str] | None) -> str:
        """Holds no absolute path and no time, so that a moved or copied folder still matches its checkpoints."""
        options = self._options
        settings = [label_names, options.resize, options.crop, options.center_crop, options.flip]
        return digest(b"images", json.dumps([*settings, *later_options(options)]).encode(), *self._content())

    def _pixels(self, index: int) -> torch.Tensor:
        return self._decoder.pixels(*self.file(index))

    def _content(self) -> list[bytes]:
        """What the fingerprint holds of images that no other digest covers."""
        return []


class ImageFiles(Images):
    """The images of a listing."""

    def __init__(self, listing: Listing, options: ImageOptions) -> None:
        super().__init__(options)
        self.listing = listing
        self.cache: ImageCache | None = None

    def __len__(self) -> int:
        return len(self.listing)

    def file(self, index: int) -> tuple[str, None]:
        return self.listing.path(index), None

    def cache_in(self, cache_dir: Path, source: str) -> None:
        self.cache = ImageCache(self._decoder, self.listing, source, cache_dir)

    def unaugmented(self) -> Self:
        plain = super().unaugmented()
        plain.cache = self.cache and self.cache.for_decoder(plain._decoder)
        return plain

    def _pixels(self, index: int) -> torch.Tensor:
        return self.cache.pixels(index) if self.cache else super()._pixels(index)

    def _content(self) -> list[bytes]:
        parts = [self.listing.paths, self.listing.file_sizes.astype("<i8").tobytes()]
        for index in self.spread(_FILES_READ):
            with suppress(OSError), open(self.listing.path(index), "rb") as file:
                parts.append(file.read(_BYTES_READ))
        return parts


class ImageFolder(ImageFiles):
    """The images of class folders. Samples also have their class's id, as `labels`."""

    def __init__(self, listing: Listing, options: ImageOptions, label_names: Sequence[str] | None = None) -> None:
        super().__init__(listing, options)
        self.label_names = list(listing.class_names if label_names is None else label_names)
        ids = {name: label for label, name in enumerate(self.label_names)}
        self.classes, self.class_to_idx = self.label_names, ids  # As torchvision names them.
        if unknown := [name for name in listing.class_names if name not in ids]:
            raise SettingsError(
                f"{listing.root} has the classes {unknown[:10]}, which are not among the {len(ids)} of labels_from "
                f"({', '.join(self.label_names[:10])}). Add them there, or rename or remove these folders."
            )
        self.labels = np.array([ids[name] for name in listing.class_names], np.int64)[listing.classes]

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**super().__getitem__(index), "labels": int(self.labels[index])}


def check_one_size(images: Sequence[torch.Tensor]) -> None:
    sizes = sorted({f"{image.shape[2]}x{image.shape[1]}" for image in images})
    if len(sizes) > 1:
        raise SettingsError(f"This batch has images of {' and '.join(sizes)}. {ONE_SIZE}")


def collate_images(batch: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    check_one_size(images := [sample["pixel_values"] for sample in batch])
    return {"pixel_values": stack_images(images), "labels": torch.tensor([sample["labels"] for sample in batch])}


class ImageCollate:
    """Stacks images, and leaves their companions to `collate`."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, batch: Sequence[dict[str, Any]]) -> dict[str, Any]:
        check_one_size(images := [sample["pixel_values"] for sample in batch])
        others = [{key: value for key, value in sample.items() if key != "pixel_values"} for sample in batch]
        return {"pixel_values": stack_images(images), **(self._collate(others) if others[0] else {})}
