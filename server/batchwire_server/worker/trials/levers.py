"""The options that would make a dataset's batches cheaper, and that it does not use. `loader.stats()` words them."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import Subset, TensorDataset

from batchwire_server.pipeline.reach import held_by
from batchwire_server.pipeline.transformed import Transformed, untransformed
from batchwire_server.sources.images.dataset import ImageFiles
from batchwire_server.sources.images.labelled.dataset import LabelledImages
from batchwire_server.transforms.mix import Mixture


def unused_levers(dataset: Any) -> tuple[str, ...]:
    """Of a map-style dataset."""
    return tuple(sorted(set(_levers(dataset))))


def _levers(dataset: Any) -> Iterator[str]:
    own = untransformed(dataset)
    while isinstance(own, Subset):
        own = own.dataset
    own = own.images if isinstance(own, LabelledImages) else own
    if isinstance(own, Mixture):
        for part in own.parts:
            yield from _levers(part)
    elif isinstance(own, ImageFiles):
        if own.cache is None:
            yield "cache-samples"
    elif _has_work_to_keep(own) and not (type(dataset) is Transformed and dataset.wants_cache):
        yield "cache"
        if _is_standard_recipe(dataset, own):
            yield "random-resized-crop"


def _has_work_to_keep(dataset: Any) -> bool:
    """Not samples that lie in memory, nor those of files, which the server has converted already."""
    package = type(dataset).__module__.partition(".")[0]
    return package not in ("builtins", "numpy", "batchwire_server") and type(dataset) is not TensorDataset


def _is_standard_recipe(dataset: Any, own: Any) -> bool:
    """Class folders under torchvision's or timm's random resized crop. By name, so that neither is imported."""
    is_folder = any(cls.__name__ == "ImageFolder" for cls in type(own).__mro__)
    return is_folder and any(type(one.value).__name__.startswith("RandomResizedCrop") for one in held_by(dataset))
