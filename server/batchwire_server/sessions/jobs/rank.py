"""One loader on one rank: its trainer's latest report, or else what the server has sent it."""

import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from batchwire.stats import Bottleneck, find_bottleneck
from batchwire_server.sessions.jobs.epochs import Epochs
from batchwire_server.sessions.jobs.reports import LoaderReport
from batchwire_server.sessions.session import Session, Totals

State = Literal["training", "finished", "stopped", "failed", "lost", "idle"]

_MARKS = 6  # Reports that recent rates reach over: about 10 seconds.
_SHORTEST_SECONDS = 0.2  # That a rate is taken over. Opening or closing any loader sends a report out of turn.
_IDLE_SECONDS = 10  # Small batches are sent far ahead, so a busy trainer may have no stream open for a while.


class Rates(NamedTuple):
    """Growth per second. That of `waited` is a share of the time."""

    batches: float = 0.0
    samples: float = 0.0
    bytes: float = 0.0
    waited: float = 0.0


class Mark(NamedTuple):
    """What is kept of a recent report."""

    heard: float
    place: tuple[int, int]  # The epoch and the step.
    clock: float  # The trainer's.
    counts: Rates  # Not yet per second.


@dataclass(eq=False, slots=True)
class Rank:
    """It outlives its session, and keeps nothing of it that is large."""

    figures: LoaderReport
    is_reported: bool = False
    session: Session | None = None  # While that is listed.
    totals: Totals = field(default_factory=Totals)  # The latest session's.
    epochs: Epochs = field(default_factory=Epochs)
    is_streamed: bool = False
    heard: float = field(default_factory=time.monotonic)
    began: float = field(default_factory=time.monotonic)
    patience: float = 0.0  # The silence after which it is lost.
    unplaced: int = 0  # Skips in a stream that belong to no batch, so that only the server can count them.
    skip_number: int = 0  # Of the latest `SkipReport`.
    marks: tuple[Mark, ...] = ()

    def take(self, report: LoaderReport, now: float, patience: float) -> None:
        if not self.is_reported or (report.state == "training" and self.figures.state != "training"):
            self.began, self.marks = now, ()
        self.figures, self.is_reported, self.heard, self.patience = report, True, now, patience
        counts = Rates(report.batches, report.samples, report.bytes, report.waited)
        self.marks = (*self.marks, Mark(now, (report.epoch, report.step), report.clock, counts))[-_MARKS:]

    def refresh(self) -> None:
        """Takes the figures of a trainer that reports none from its session."""
        if self.is_reported or (session := self.session) is None:
            return
        own, settings, totals = self.figures, session.settings, session.totals
        own.epoch, own.step, own.steps = session.cursor.epoch, session.step, session.steps
        own.batches, own.samples, own.bytes, own.skipped = totals.batches, totals.samples, totals.bytes, totals.skipped
        own.rank, own.world_size, (own.params, own.code) = settings.rank, settings.cut.world_size, session.variant
        self.heard = time.monotonic() if session.streams else session.last_used

    def detach(self, *, is_closed: bool) -> None:
        self.refresh()
        if not self.is_reported and self.session is not None and (is_closed or self.session.has_failed):
            self.figures.state = "failed" if self.session.has_failed else "finished"
        self.session = None

    def state(self, now: float) -> State:
        if self.figures.state != "training":
            return self.figures.state
        if self.is_reported:
            return "lost" if now - self.heard > self.patience else "training"
        if (session := self.session) is None:
            return "idle"
        if session.has_failed and not session.streams:
            return "failed"
        is_busy = session.streams or (session.totals.batches and now - session.last_used < _IDLE_SECONDS)
        return "training" if is_busy else "idle"

    def has_ended(self, now: float) -> bool:
        return self.state(now) != "training" if self.is_reported else self.session is None

    @property
    def last_batch(self) -> float:
        """When its loop took one."""
        return self.heard - self.figures.since_batch

    @property
    def skipped(self) -> int:
        return self.figures.skipped + self.unplaced * self.is_reported

    def rates(self, reports: int = _MARKS) -> Rates | None:
        """Over the latest reports, or the last seconds of sending. One report alone gives none."""
        if not self.is_reported:
            sent = {} if self.session is None else self.session.recent_rates()
            return Rates(*(sent.get(name, 0.0) for name in ("batches", "samples", "bytes")))
        *_, until, after = self.marks[-1]
        if not (earlier := [mark for mark in self.marks if until - mark.clock >= _SHORTEST_SECONDS]):
            return None
        *_, since, before = earlier[1 - reports :][0]
        *counts, waited = (max(0.0, (new - old) / (until - since)) for old, new in zip(before, after, strict=True))
        return Rates._make([*counts, min(1.0, waited)])

    @property
    def wait_share(self) -> float:
        """Over all its loops, as in `loader.stats()`."""
        return min(1.0, self.figures.waited / self.figures.seconds) if self.figures.seconds else 0.0

    @property
    def bottleneck(self) -> Bottleneck | None:
        """Only a trainer can tell whether it waits, and its first report is from before its first step."""
        if not self.is_reported or not self.figures.seconds:
            return None
        if self.figures.state == "training" and self.rates() is None:
            return None
        if self.session is not None:
            self.session.wait_for(self.session.waiting_for)  # Counts a wait that is still going on.
        figures, totals = self.figures, self.totals
        return find_bottleneck(figures.waited, figures.seconds, totals.workers_seconds, totals.trainer_seconds)
