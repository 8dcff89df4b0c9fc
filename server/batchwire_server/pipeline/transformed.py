"""A map-style dataset with the function that `Pipeline(transform=...)` runs on each of its samples."""

import copy
from collections import UserDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from batchwire_server.pipeline.reach import Inert, Wrapper


class Transformed(Wrapper):
    """A dataset's samples, each passed through a function. Other attributes are the dataset's.

    With `cache`, the server puts a function in `sample_cache` that gives the samples in the dataset's place.
    """

    def __init__(self, dataset: Any, transform: Callable[[Any], Any] | None, cache: bool = False) -> None:
        self.untransformed, self.sample_transform, self.wants_cache = dataset, transform, cache
        self.sample_cache: Inert[Callable[[Any], Any]] = Inert()

    def __len__(self) -> int:
        return len(self.untransformed)

    def __getitem__(self, key: Any) -> Any:
        sample = self.sample_cache[0](key) if self.sample_cache else self.untransformed[key]
        if self.wants_cache and not self.sample_cache:  # As `mix` and `packed` look at it, before the cache is open.
            with suppress(Exception):
                sample = copy.deepcopy(sample)
        return apply_transform(self.sample_transform, sample)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if not self.wants_cache and (samples := load_together(self.untransformed, indices)) is not None:
            return [apply_transform(self.sample_transform, sample) for sample in samples]
        return [self[index] for index in indices]

    def __getattr__(self, name: str) -> Any:
        # With a `set_epoch` here, the server would leave that of the transform uncalled.
        if name in ("untransformed", "set_epoch") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.untransformed, name)


def load_together(dataset: Any, indices: Sequence[int]) -> list[Any] | None:
    """The samples, where the dataset has a `__getitems__` that gives them."""
    fetch_many = getattr(dataset, "__getitems__", None)
    # Anything but a list may be a batch that is collated already, whose items are its columns.
    if fetch_many and isinstance(samples := fetch_many(indices), list) and len(samples) == len(indices):
        return samples
    return None


def apply_transform(transform: Callable[[Any], Any] | None, sample: Any) -> Any:
    """`None` stays, as the mark of a bad sample. A dict or list is copied first, since the dataset may hold it."""
    if transform is None or sample is None:
        return sample
    return transform(copy.copy(sample) if isinstance(sample, dict | list | UserDict) else sample)


def untransformed(dataset: Any) -> Any:
    """The user's own dataset, which is the one that their samplers and loaders hold."""
    return untransformed(dataset.untransformed) if type(dataset) is Transformed else dataset
