"""A cursor's `place` and `roster`, for shards and for mixes with a streamed part. Both are JSON.

A place is a function of the draws consumed, and of nothing that a rank did on the way, so all ranks hold the same.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from batchwire.errors import StateError
from batchwire.wire.settings import Batching, check_int
from batchwire_server.sampling.streams.chunks import Roster

LOOSE = "~"  # Before a check that may fail, since its state was loaded with strict=False.
MOST_IN_BLOCK = 2**22
_BATCHING = ("batch_size", "max_tokens", "bucket", "drop_last", "world_size")


class Mark(NamedTuple):
    """A group of a sharded dataset's rows."""

    lap: int
    after: float  # The window holds the chunks whose keys are above this one,
    until: float  # and up to this one.
    check: str  # A digest of what was read from them.
    group: int
    rows: int  # In the group.
    content: int  # A checksum of those rows, where they were prepared.

    @classmethod
    def read(cls, values: Any) -> Self:
        with readable():
            mark = cls(
                *(kind(value) for kind, value in zip((int, float, float, str, int, int, int), values, strict=True))
            )
            if not (-1 <= mark.after <= mark.until < 2**53 and mark.lap >= 0 and mark.group >= 0):
                raise ValueError("a mark is out of range")
            return mark


class Position(NamedTuple):
    """How far one part has been read."""

    mark: Any = None  # Of a group, in the terms of the part's feed. `None` is the first.
    row: int = 0  # Rows taken from the start of that group.


class Sorted(NamedTuple):
    """A block of draws that was arranged by length, and is consumed in part."""

    first: int  # The number of its first draw.
    counts: dict[str, int]  # Of each part's rows in it.
    ends: dict[str, Position]  # Of those parts, after it.
    lead: int  # Draws that were left unsorted, to fill the step that the block before began.
    check: str  # A digest of the lengths.
    origin: Batching


@dataclass(frozen=True)
class Place:
    """Each part's position. Within a sorted block, they are those at which the block began."""

    at: dict[str, Position]
    block: Sorted | None = None

    def text(self) -> str:
        if (block := self.block) is None:
            return _dumps({"at": self.at})
        origin = [getattr(block.origin, name) for name in _BATCHING]
        return _dumps({"at": self.at, "block": [*block[:-1], origin]})

    @classmethod
    def read(cls, text: str) -> Self:
        with readable():
            values = json.loads(text)
            at = _positions(values["at"])
            if "block" not in values:
                return cls(at)
            first, counts, ends, lead, check, origin = values["block"]
            for number in (lead, *counts.values(), sum(counts.values())):
                check_int("a block's size", number, 0, MOST_IN_BLOCK)
            cut = Batching(**dict(zip(_BATCHING, origin, strict=True)))
            return cls(
                at, Sorted(int(first), counts, _positions({name: ends[name] for name in counts}), lead, str(check), cut)
            )


@dataclass(frozen=True)
class Rosters:
    """Each sharded part's roster, and what the data was when they were last brought up to date."""

    digest: str  # The `order_digest`.
    parts: dict[str, Roster]
    weights: Any = None  # A mix's schedule, by name. It is kept only to say what has changed.

    def text(self) -> str:
        return _dumps({**vars(self), "parts": {name: roster.to_json() for name, roster in self.parts.items()}})

    @classmethod
    def read(cls, text: str | None) -> Self:
        with readable():
            values = json.loads(text or "")
            parts = {name: Roster.from_json(roster) for name, roster in values["parts"].items()}
            return cls(values["digest"], parts, values["weights"])


def _positions(values: dict[str, Any]) -> dict[str, Position]:
    positions = {name: Position(*position) for name, position in values.items()}
    for position in positions.values():
        check_int("row", position.row, 0)
    return positions


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


@contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise StateError(f"This state is damaged, or is not of a dataset of shards or a mix of them: {error}") from None
