"""What the HTTP process knows of a streamed dataset."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from batchwire_server.sampling.keys import digest

Schedule = tuple[tuple[int, tuple[float, ...]], ...]  # Each draw, from 0 up, with the parts' weights from there on.

CHUNKS_IN_WINDOW = 32  # Where shards can be split. Each chunk is one request, and one more place that a batch draws on.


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
    recipe: str = ""  # A digest of the options that decide the rows.
    is_indexed: bool = False  # The shards are consecutive blocks of a map-style dataset's indices, a "byte" each.
    versions: tuple[str, str] = ("", "")  # Digests of the shards' places, and of their versions. No state holds them.


@dataclass(frozen=True, kw_only=True)
class LaneFacts:
    """An iterable dataset, which is read in lanes."""

    lanes: int
    exact: bool = True  # Or else a fresh pass may stand in for a replay.
    repeats: bool = True  # The same seed gave the same samples at start-up, so a replay is worth trying.
    carries_over: bool = False  # A pass leaves something behind for the next, such as a count of epochs.
    forgets: bool = False  # It does, but a lane cannot keep that without the position of the pass.
    replays_work: bool = False  # The transform or the collate function keeps state, so a replay must run them.
    may_overlap: bool = False  # Start-up has not shown that the lanes divide the samples among them.
    content: str = ""  # Of the first samples, as the second part of a fingerprint.


@dataclass(frozen=True, kw_only=True)
class MixFacts:
    """A mix with a streamed part. It has no end."""

    parts: dict[str, ShardFacts | LaneFacts]
    schedule: Schedule


StreamFacts = ShardFacts | LaneFacts | MixFacts


def parts_of(facts: ShardFacts | MixFacts) -> dict[str, ShardFacts | LaneFacts]:
    """A dataset of shards is served as a mix's one part, which has no name."""
    return facts.parts if isinstance(facts, MixFacts) else {"": facts}


def order_digest(facts: ShardFacts | MixFacts) -> str:
    """Of all that the order rests on."""
    parts = {
        name: [part.shards, part.window_bytes, part.group_weight, part.recipe]
        if isinstance(part, ShardFacts)
        else part.lanes
        for name, part in parts_of(facts).items()
    }
    return digest(json.dumps([parts, facts.schedule if isinstance(facts, MixFacts) else None]).encode())
