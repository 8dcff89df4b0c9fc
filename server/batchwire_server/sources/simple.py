"""A dataset over samples that are already in memory."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from torch.utils.data import Dataset

Sample = TypeVar("Sample")


class SimpleDataset(Dataset[Sample]):
    """A dataset that serves the given samples, such as `(tokens, label)` pairs, as they are."""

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
