"""Several datasets end to end, with the weights by which the sampler draws from them."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from batchwire_server.sources.simple import fetch


class Mixture:
    """Index `i` is sample `i` of the parts joined in order. The weights act through the order of draws alone."""

    def __init__(self, parts: Sequence[Any], weights: Sequence[float], epoch_size: int | None = None) -> None:
        self.parts = list(parts)
        self.sizes: list[int] = [len(part) for part in self.parts]
        self.weights: list[float] = [float(weight) for weight in weights]
        self.epoch_size: int = sum(self.sizes) if epoch_size is None else int(epoch_size)
        self._starts = [0, *accumulate(self.sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        part, inner = self._locate(index)
        return self.parts[part][inner]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        located = [self._locate(index) for index in indices]
        wanted: dict[int, list[int]] = {}
        for part, inner in located:
            wanted.setdefault(part, []).append(inner)
        samples = {part: iter(fetch(self.parts[part], inners)) for part, inners in wanted.items()}
        return [next(samples[part]) for part, _ in located]

    def set_epoch(self, epoch: int) -> None:
        for part in self.parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _locate(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return part, index - self._starts[part]
