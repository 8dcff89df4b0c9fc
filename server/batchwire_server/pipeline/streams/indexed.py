"""A map-style dataset as shards, which is how it takes part in a mix with a stream."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from batchwire_server.pipeline.streams.sharded import Record, Sharded
from batchwire_server.sampling.streams.facts import Shard, ShardFacts

# A window is 1,024 blocks from all over the dataset, so even one that is sorted by class is well shuffled.
_BLOCK = 512
_WINDOW = 2**19


class Indexed(Sharded):
    """Each shard is a block of indices, a "byte" each."""

    window_bytes = _WINDOW
    is_builtin = True

    def __init__(self, dataset: Any) -> None:
        self.dataset, size = dataset, len(dataset)
        self.shards = [
            Shard(f"samples from {first}", min(_BLOCK, size - first), splittable=False)
            for first in range(0, size, _BLOCK)
        ]

    def read(self, shard: int, start: int, stop: int) -> Iterator[Record]:
        first = shard * _BLOCK
        return (Record(index.to_bytes(8, "little")) for index in range(first + start, first + stop))

    def facts(self) -> ShardFacts:
        return replace(super().facts(), is_indexed=True)

    def load(self, row: bytes) -> Any:
        return self.dataset[int.from_bytes(row, "little")]
