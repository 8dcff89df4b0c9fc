"""What the HTTP process knows of a streamed dataset."""

from dataclasses import dataclass
from typing import NamedTuple

Schedule = tuple[tuple[int, tuple[float, ...]], ...]  # Each draw, from 0 up, with the parts' weights from there on.


class Shard(NamedTuple):
    """One file of a sharded dataset. Its name and size are its identity in checkpoints."""

    name: str  # Without the folder that the source names, so that moving the data changes nothing.
    size: int  # As stored, in bytes.
    splittable: bool  # Any range of its bytes can be read alone.


@dataclass(frozen=True, kw_only=True)
class ShardFacts:
    """A dataset of shards, which is read a window at a time."""

    shards: tuple[Shard, ...]
    window_bytes: int  # As stored, of the chunks whose samples are shuffled together.
    group_weight: int | None  # Of the records that one job prepares. `None` where records are rows as they are.


@dataclass(frozen=True, kw_only=True)
class LaneFacts:
    """An iterable dataset, which is read in lanes."""

    lanes: int


@dataclass(frozen=True, kw_only=True)
class MixFacts:
    """A mix with a streamed part. It has no end."""

    parts: dict[str, ShardFacts | LaneFacts]
    schedule: Schedule


StreamFacts = ShardFacts | LaneFacts | MixFacts
