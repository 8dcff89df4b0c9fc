"""A session: one trainer's settings, and counters for people to look at. Losing one loses no place in the data."""

import logging
import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from batchwire.wire.messages import UNKNOWN, EpochLayout
from batchwire.wire.params import Variant
from batchwire.wire.settings import Cursor
from batchwire.wire.tracebacks import abridged
from batchwire_server.ipc.jobs import BatchResult, Description
from batchwire_server.sampling.resolve import Resolved

logger = logging.getLogger("batchwire")

Party = Literal["workers", "trainer"]

_RECENT = 20  # Errors, and skipped samples, kept per session.
_RATE_SECONDS = 5.0  # Rates cover between one and two spans of this length.


@dataclass
class Totals:
    """Counts of what has been sent, and of how long streams waited for either side."""

    batches: int = 0
    samples: int = 0
    bytes: int = 0
    skipped: int = 0
    shared: int = 0  # Batches that were computed for another job.
    errors: int = 0
    workers_seconds: float = 0.0
    trainer_seconds: float = 0.0


class EpochRead(NamedTuple):
    """All that decides the batches of one of a session's epochs."""

    dataset: Description
    variant: Variant
    settings: Resolved
    cursor: Cursor


@dataclass(eq=False, slots=True)
class Session:
    """One trainer, as the server knows it."""

    id: str
    dataset: Description
    settings: Resolved
    dataset_totals: Totals
    client: str = ""
    variant: Variant = field(default_factory=Variant)
    created: float = field(default_factory=time.time)
    last_used: float = field(default_factory=time.monotonic)
    streams: int = 0
    cursor: Cursor = field(default_factory=Cursor)  # Where the latest stream began.
    step: int = 0  # Sent, which is ahead of what the training loop has taken.
    steps: int | None = None
    waiting_for: Party | None = None
    palette: bool = False  # As the latest stream or the latest switch has asked.
    has_failed: bool = False  # Its latest stream ended in an error.
    unfit: int = 0  # Batches whose floats did not fit a palette.
    totals: Totals = field(default_factory=Totals)
    errors: tuple[tuple[float, str], ...] = ()
    skipped: tuple[tuple[int, str], ...] = ()
    _waiting_since: float = 0.0
    _marks: tuple[tuple[float, Totals], ...] = ()

    def begin(self, layout: EpochLayout, step: int) -> None:
        self.has_failed = False
        self.cursor, self.step, self.steps = layout.cursor, step, None if layout.steps == UNKNOWN else layout.steps

    def wait_for(self, party: Party | None) -> None:
        now = time.monotonic()
        for totals in (self.totals, self.dataset_totals):
            if self.waiting_for == "workers":
                totals.workers_seconds += now - self._waiting_since
            elif self.waiting_for == "trainer":
                totals.trainer_seconds += now - self._waiting_since
        self.waiting_for, self._waiting_since = party, now
        if not self._marks or now - self._marks[-1][0] > _RATE_SECONDS:
            self._marks = (*self._marks[-1:], (now, Totals(**vars(self.totals))))

    def sending(self, result: BatchResult, size: int) -> None:
        """Counts batches that are about to go out, after which it is the trainer's turn."""
        self.wait_for("trainer")
        self.unfit += result.unfit
        if result.skipped:
            self.skipped = (*self.skipped, *result.skipped)[-_RECENT:]
        for index, reason in result.skipped:
            logger.warning("%s: skipped sample %d, which %s", self.dataset.name, index, reason)
        for totals in (self.totals, self.dataset_totals):
            totals.batches += result.count
            totals.shared += result.count * result.shared
            totals.samples += result.samples
            totals.bytes += size
            totals.skipped += len(result.skipped)

    def count_skip(self, reason: str) -> None:
        """Of something that a stream left out before it had a draw number."""
        self.skipped = (*self.skipped, (-1, reason))[-_RECENT:]
        self.totals.skipped += 1
        self.dataset_totals.skipped += 1

    def count_error(self, message: str) -> None:
        self.has_failed = True
        self.errors = (*self.errors, (time.time(), abridged(message, 4000)))[-_RECENT:]
        self.totals.errors += 1
        self.dataset_totals.errors += 1

    def recent_rates(self) -> dict[str, float]:
        """Each total's growth per second over the last few seconds."""
        self.wait_for(self.waiting_for)
        since, before = self._marks[0]
        seconds = max(time.monotonic() - since, 1e-3)
        return {name: (value - getattr(before, name)) / seconds for name, value in vars(self.totals).items()}
