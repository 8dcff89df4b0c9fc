"""A place in a pass over an iterable dataset, and the dealing of its batches. Checkpoints hold places as text."""

import re
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, Self

from batchwire.errors import StateError

_TEXT = re.compile(r"lanes:(\d{1,16}):(\d{1,5}):((?:\d{1,16}x\d{1,4},?){1,4096}):([0-9a-f]{1,16})(\??)")


@dataclass(frozen=True, slots=True)
class Place:
    """What has been taken from each lane. It counts samples, so that a pass can go on with another batch size."""

    draws: int  # In the epoch. After a fresh pass, they are more than the lanes have given.
    turn: int  # The lane to ask next.
    taken: tuple[int, ...]
    digest: int = 0  # Those of all lanes, XORed.
    is_lenient: bool = field(default=False, compare=False)  # Another digest is only worth a warning.

    @classmethod
    def start(cls, lanes: int, draws: int = 0) -> Self:
        return cls(draws, 0, (0,) * lanes)

    @classmethod
    def parse(cls, text: str, lanes: int, name: str) -> Self:
        advice = "To go on from the next epoch, call set_epoch on a new loader and load no state."
        if (found := _TEXT.fullmatch(text)) is None:
            raise StateError(f"The state is not of an iterable dataset, which {name!r} is. {advice}")
        runs = [tuple(map(int, run.split("x")[:2])) for run in found[3].split(",") if run]
        draws, saved = int(found[1]), sum(count for _, count in runs)
        if not draws:
            return cls.start(lanes)
        if saved != lanes:
            raise StateError(
                f"The state is from the middle of a pass in {saved} lanes, and {name!r} has {lanes}, which give "
                f"another order. Serve Pipeline(..., lanes={saved}) until the epoch ends. {advice}"
            )
        taken = tuple(value for value, count in runs for _ in range(count))
        return cls(draws, int(found[2]) % lanes, taken, int(found[4], 16), bool(found[5]))

    def __str__(self) -> str:
        runs = ",".join(f"{value}x{len(list(run))}" for value, run in groupby(self.taken))
        return f"lanes:{self.draws}:{self.turn}:{runs}:{self.digest:x}{'?' * self.is_lenient}"

    def after(self, lane: int, size: int, taken: int, change: int) -> "Place":
        """Once a lane has given one more batch. `change` is the XOR of its digests before and after."""
        counts = (*self.taken[:lane], taken, *self.taken[lane + 1 :])
        return Place(self.draws + size, (lane + 1) % len(counts), counts, self.digest ^ change)


def loosened(mark: Any) -> Any:
    """A feed's mark, for `strict=False`."""
    is_lanes = isinstance(mark, list) and len(mark) == 2 and isinstance(mark[1], str) and _TEXT.fullmatch(mark[1])
    return [mark[0], f"{mark[1].removesuffix('?')}?"] if is_lanes else mark


class Dealing(NamedTuple):
    """The division of batches into steps: one for each rank, in turn."""

    ranks: int = 1
    drop_last: bool = False

    @property
    def sight(self) -> int:
        """The batches that show a step, and whether another follows."""
        return self.ranks + (self.ranks if self.drop_last else 1)

    def steps(self, batches: int) -> int:
        return batches // self.ranks if self.drop_last else -(-batches // self.ranks)
