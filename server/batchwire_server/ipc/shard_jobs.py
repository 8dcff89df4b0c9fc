"""The jobs that turn a sharded dataset's chunks into rows."""

from dataclasses import dataclass
from typing import NamedTuple

from batchwire_server.sampling.keys import Indices
from batchwire_server.sampling.streams.chunks import Chunk


@dataclass(frozen=True)
class ReadChunks:
    """The job that gives a `Read` for each chunk, with all their records as payload."""

    dataset: str
    part: str
    epoch: int
    chunks: tuple[Chunk, ...]
    names: str  # Of their shards, for messages.


class Read(NamedTuple):
    """What one chunk or one group gave."""

    sizes: Indices  # Of each record or row, in the payload.
    skips: list[str]
    weight: int = 0
    check: int = 0  # Of the records or the rows.


@dataclass(frozen=True)
class PrepareGroup:
    """The job that gives a `Read`, with the rows of these records as payload."""

    dataset: str
    part: str
    epoch: int
    seed: int
    records: list[bytes]
    names: str
