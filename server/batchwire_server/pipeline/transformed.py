"""A map-style dataset with the function that `Pipeline(transform=...)` runs on each of its samples."""

import copy
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any


class Transformed:
    """A dataset's samples, each passed through a function. Other attributes are the dataset's."""

    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self.untransformed, self.sample_transform = dataset, transform

    def __len__(self) -> int:
        return len(self.untransformed)

    def __getitem__(self, key: Any) -> Any:
        return apply_transform(self.sample_transform, self.untransformed[key])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        fetch_many = getattr(self.untransformed, "__getitems__", None)
        # Anything but a list may be a batch that is collated already, whose items are its columns.
        if fetch_many and isinstance(samples := fetch_many(indices), list) and len(samples) == len(indices):
            return [apply_transform(self.sample_transform, sample) for sample in samples]
        return [self[index] for index in indices]

    def __getattr__(self, name: str) -> Any:
        # With a `set_epoch` here, the server would leave that of the transform uncalled.
        if name in ("untransformed", "set_epoch") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.untransformed, name)


def apply_transform(transform: Callable[[Any], Any] | None, sample: Any) -> Any:
    """`None` stays, as the mark of a bad sample. A dict or list is copied first, since the dataset may hold it."""
    if transform is None or sample is None:
        return sample
    return transform(copy.copy(sample) if isinstance(sample, dict | list | UserDict) else sample)


def untransformed(dataset: Any) -> Any:
    """The user's own dataset, which is the one that their samplers and loaders hold."""
    return untransformed(dataset.untransformed) if type(dataset) is Transformed else dataset
