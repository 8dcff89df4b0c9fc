"""A job's errors and skipped samples, and the reasons for skips that a trainer has yet to report."""

import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from batchwire.wire.params import Variant
from batchwire.wire.tracebacks import abridged

MOST_ERRORS = 20  # Different ones, of each job: the first few, which tend to be the cause, and the latest.
_FIRST_ERRORS = 5
MOST_SKIPS = 1000  # Different samples, the first of each job.
ERROR_CHARACTERS = 8000
_MOST_REASONS = 10_000  # Of the whole server. Each waits only from its batch's making until a loop takes that.


@dataclass
class Error:
    """One message, and how often it came."""

    number: int
    message: str
    dataset: str
    rank: int  # The first that met it.
    time: float
    count: int = 1


@dataclass(slots=True)
class Skip:
    """One bad sample, and how often it was left out."""

    dataset: str
    variant: Variant
    index: int | None  # None in a streamed dataset.
    reason: str  # Empty where this server does not know it.
    session: str
    rank: int
    epoch: int | None  # Of the latest batch that lacked it. None for what a stream left out before it was drawn.
    step: int | None
    count: int = 1


@dataclass(slots=True)
class Problems:
    """What has gone wrong in one job."""

    errors: dict[str, Error] = field(default_factory=dict)
    error_count: int = 0
    skips: dict[Hashable, Skip] = field(default_factory=dict)

    def add_error(self, message: str, dataset: str, rank: int) -> None:
        message = abridged(message, ERROR_CHARACTERS)
        self.error_count += 1
        if (known := self.errors.get(message)) is not None:
            known.count, known.time = known.count + 1, time.time()
            return
        self.errors[message] = Error(self.error_count, message, dataset, rank, time.time())
        if len(self.errors) > MOST_ERRORS:
            del self.errors[list(self.errors)[_FIRST_ERRORS]]

    def add_failure(self, message: str, dataset: str, rank: int) -> None:
        """A trainer's own account, unless it only repeats the error that a stream of this server gave it."""
        headline = message.partition("\n")[0]
        if not any(known.partition("\n")[0][:200] == headline.partition(": ")[2][:200] for known in self.errors):
            self.add_error(message, dataset, rank)

    def add_skip(self, key: Hashable, skip: Skip, has_room: bool) -> None:
        if (known := self.skips.get(key)) is not None:
            skip.count, skip.reason = skip.count + known.count, skip.reason or known.reason
        elif not has_room or len(self.skips) >= MOST_SKIPS:
            return
        self.skips[key] = skip


class Reasons:
    """Why samples were skipped, lately. A speculative prefetch has no session, so they go by what decides a batch."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, tuple[str, bool]] = OrderedDict()

    def add(self, key: Hashable, reason: str, is_streamed: bool) -> None:
        self._known[key] = reason, is_streamed
        self._known.move_to_end(key)
        if len(self._known) > _MOST_REASONS:
            self._known.popitem(last=False)

    def get(self, key: Hashable) -> tuple[str, bool | None]:
        """The reason, and whether the dataset is streamed."""
        return self._known.get(key, ("", None))
