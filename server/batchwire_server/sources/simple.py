"""A dataset over samples that are already in memory, and the way to read several samples from any dataset."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch.utils.data import Dataset

Sample = TypeVar("Sample")


class SimpleDataset(Dataset[Sample]):
    """Serves the given samples, such as `(tokens, label)` pairs, as they are."""

    def __init__(self, list_of_samples: Iterable[Sample]) -> None:
        # A copy, so that a later change to the caller's list cannot change the size under a running epoch.
        self._samples = list(list_of_samples)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        return self._samples[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        samples = self._samples
        return [samples[index] for index in indices]


def fetch(dataset: Any, indices: list[int]) -> list[Any]:
    """The samples at `indices`, in one call where the dataset offers that."""
    if read_many := getattr(dataset, "__getitems__", None):
        return list(read_many(indices))
    return [dataset[index] for index in indices]
