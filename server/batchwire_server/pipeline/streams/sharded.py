"""The interface of a dataset of shards.

A chunk is a range of a shard's bytes. `read` turns a chunk into records, which are shuffled with those of the other
chunks of a window. `prepare` turns a group of records into rows, as tokenizing and packing do. `load` turns a row into
a sample, in the worker that makes its batch. Records and rows are bytes, since they pass through the HTTP process.

Checkpoints count records and rows, and hold checksums of them, so the same chunk must give the same bytes, of the same
weights, in every release.
"""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from batchwire.errors import DataError
from batchwire_server.sampling.keys import digest
from batchwire_server.sampling.streams.facts import Shard, ShardFacts

WINDOW_MB = 64.0
GROUP_WEIGHT = 2**18  # About a tenth of a second of tokenizing.


class Record(NamedTuple):
    """One sample as it was read."""

    data: bytes
    weight: int = 1024  # The work of preparing it, in characters of text or their like.


class BadRecord(NamedTuple):
    """One sample that cannot be used. It is skipped or raised, as `on_error` says."""

    message: str  # Names the shard, the place in it and the cause.
    is_fault: bool = True  # Else the options leave it out, so it is skipped and counted whatever `on_error` says.


class DamagedShard(DataError):
    """A fault in a shard's own bytes, which every read would meet. Under `on_error="skip"` its chunk is left out.

    A failure to fetch the bytes is never one, since skipping it would give one worker other batches than the next.
    """


class Sharded(IterableDataset[Any], ABC):
    """A dataset of shards. It must hold no connection and no thread from before a fork."""

    shards: Sequence[Shard]
    recipe: str = ""  # Names whatever decides the rows besides the shards' bytes. It goes into the fingerprint.
    versions = ("", "")  # As in `ShardFacts`.
    window_bytes: int = int(WINDOW_MB * 2**20)
    group_weight: int | None = None  # Set where `prepare` does anything.
    unit_bytes: int = 0  # The usual size of what cannot be split within a splittable shard, such as a row group.
    is_builtin: bool = False  # `read` runs no user code: threads may share it, and its records' bytes never vary.

    @abstractmethod
    def read(self, shard: int, start: int, stop: int) -> Iterator[Record | BadRecord]:
        """The records that begin in a range of a shard's stored bytes. Ranges that tile a shard give each once."""

    def prepare(self, records: list[bytes]) -> Sequence[bytes | BadRecord]:
        """The rows of a group of records: as many, or fewer, or more."""
        return records

    def load(self, row: bytes) -> Any:
        return pickle.loads(row)

    def peek(self, record: bytes) -> Any:
        """Where `read` is the user's: the sample that it yielded."""
        return self.load(record)

    def facts(self) -> ShardFacts:
        return ShardFacts(
            shards=tuple(self.shards),
            window_bytes=self.window_bytes,
            group_weight=self.group_weight,
            recipe=digest(self.recipe.encode(errors="replace")),
            versions=self.versions,
        )

    def __iter__(self) -> Iterator[Any]:
        """Every sample in order, for a local `DataLoader`, whose workers divide the shards. A server never calls it."""
        worker = get_worker_info()
        for shard in range(worker.id if worker else 0, len(self.shards), worker.num_workers if worker else 1):
            group, weight = [], 0
            for record in self.read(shard, 0, self.shards[shard].size):
                if isinstance(record, BadRecord):
                    raise DataError(record.message)
                group.append(record.data)
                if (weight := weight + record.weight) >= (self.group_weight or 0):
                    yield from self._samples(group)
                    group, weight = [], 0
            yield from self._samples(group)

    def _samples(self, records: list[bytes]) -> Iterator[Any]:
        for row in self.prepare(records) if records else ():
            if not isinstance(row, BadRecord):
                yield self.load(row)
            elif row.is_fault:
                raise DataError(row.message)
