"""A server's jobs: which one each session belongs to, and how long each stays listed."""

import math
import time
from collections.abc import Hashable, Iterable
from weakref import WeakValueDictionary

from batchwire.errors import NotFoundError
from batchwire.wire.params import Variant
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc.jobs import Description
from batchwire_server.sessions.jobs.epochs import outline_of
from batchwire_server.sessions.jobs.job import Job
from batchwire_server.sessions.jobs.problems import Reasons, Skip
from batchwire_server.sessions.jobs.rank import Rank
from batchwire_server.sessions.jobs.reports import LoaderReport, SkipReport
from batchwire_server.sessions.session import EpochRead, Session

_REPORT_SECONDS = 2.0
_REPORTS_PER_SECOND = 100  # From all processes together. A larger crowd is told to report less often.
_LOST_SECONDS = 30.0  # A checkpoint may hold the GIL, and so the reports, for some seconds.
_JOIN_SECONDS = 60.0  # For which a job that has ended still takes in a late rank.
_FULL_SECONDS = 1.0  # For which a list that had no room is not searched again, or each report would search it.
_KEPT_SECONDS = 86_400.0
_MOST_ENDED = 100  # Jobs.
_MOST_ENDED_LOADERS = 32  # Of a process, which may make one for every epoch.
_MOST_SKIPS = 20_000  # Listed, of all jobs together.


class Board:
    """The list of jobs. Past twice `max_sessions` ranks, ended ones make room, and only sessions add to it."""

    def __init__(self, settings: ServerSettings) -> None:
        self.jobs: dict[str, Job] = {}
        self._settings, self._reasons = settings, Reasons()
        self._by_session: dict[str, Job] = {}
        self._by_process: dict[tuple[str, str], Job] = {}
        self._outlines = WeakValueDictionary[Hashable, Description]()
        self._live_processes = self._listed_skips = 0  # Both are counted anew by `tend`.
        self._full_until = 0.0

    @property
    def report_seconds(self) -> float:
        soonest = max(0.25, min(_REPORT_SECONDS, self._settings.session_timeout / 4))
        return max(soonest, self._live_processes / _REPORTS_PER_SECOND)

    def job(self, job_id: str) -> Job:
        if job_id not in self.jobs:
            raise NotFoundError(f"There is no job {job_id!r}. It may have ended long ago, or the server has restarted.")
        return self.jobs[job_id]

    def rank(self, session_id: str) -> Rank | None:
        job = self._by_session.get(session_id)
        return None if job is None else job.ranks[session_id]

    def attach(self, session: Session) -> None:
        """Lists a session. Until its trainer reports, it is grouped by the settings that a job's ranks share."""
        rank, settings, dataset = self.rank(session.id), session.settings, session.dataset.name
        if rank is not None and rank.figures.dataset != dataset:
            self._remove(session.id)
            rank = None
        if rank is None:
            self._make_room()
            rank = Rank(LoaderReport(name=session.id, process=session.id, session=session.id, dataset=""))
            rank.figures.dataset, rank.figures.host = dataset, session.client  # These need no checking.
            shared = dataset, session.variant, settings.seed, settings.cut, settings.sampler.name
            launch = shared if settings.cut.world_size > 1 else None
            self._place(rank, self._job_for(session.id, launch, settings.rank, math.inf, is_reported=False))
        if not rank.is_reported:
            rank.figures.state = "training"
        rank.session, rank.totals, rank.is_streamed = session, session.totals, session.dataset.stream is not None
        rank.refresh()

    def detach(self, session_id: str, *, is_closed: bool) -> None:
        if (rank := self.rank(session_id)) is not None:
            rank.detach(is_closed=is_closed)

    def take(self, reports: Iterable[LoaderReport]) -> None:
        """One process's reports."""
        now, every = time.monotonic(), self.report_seconds
        patience = max(min(_LOST_SECONDS, self._settings.session_timeout), 4 * every)
        for report in reports:
            if (rank := self.rank(report.session)) is None and not self._make_room():
                continue
            rank, skips, report.skips = rank or Rank(report), report.skips, []
            job = self._by_session[report.session] if rank.is_reported else self._adopt(rank, report)
            if report.error and (report.error != rank.figures.error or not rank.is_reported):
                job.problems.add_failure(report.error, report.dataset, report.rank)
            had_reported = rank.is_reported
            rank.take(report, now, patience)
            for skip in skips:
                self._count_taken(job, rank, skip)
            if had_reported:
                job.mark(now, every)

    def note_read(self, session: Session, read: EpochRead) -> bool:
        """Whether the session is listed, so that it is kept."""
        if (rank := self.rank(session.id)) is not None:
            key = read.dataset.name, read.dataset.fingerprint, read.variant
            outline = self._outlines.get(key) or self._outlines.setdefault(key, outline_of(read.dataset))
            rank.epochs.add(read._replace(dataset=outline))
        return rank is not None

    def note_error(self, session: Session, message: str) -> None:
        if (job := self._by_session.get(session.id)) is not None:
            job.problems.add_error(message, session.dataset.name, session.settings.rank)

    def note_skip(self, session: Session, read: EpochRead, index: int | None, reason: str) -> None:
        """A skip in what is being sent. One that has an index counts once its trainer reports it, if that one does."""
        dataset, is_streamed, cursor = read.dataset.name, read.dataset.stream is not None, read.cursor
        if index is not None:
            key = dataset, read.variant, cursor.seed, cursor.sampler, cursor.epoch, index
            self._reasons.add(key, reason, is_streamed)
        if (rank := self.rank(session.id)) is None or (index is not None and rank.is_reported):
            return
        rank.unplaced += index is None
        own, epoch = None if is_streamed else index, None if index is None else cursor.epoch
        skip = Skip(dataset, read.variant, own, reason, session.id, session.settings.rank, epoch, None)
        self._add_skip(self._by_session[session.id], skip, index)

    def tend(self) -> None:
        """Drops the oldest of what has ended."""
        now = time.monotonic()
        for job in self.jobs.values():
            if not job.is_reported:
                job.mark(now, _REPORT_SECONDS)
            if len(job.ranks) > _MOST_ENDED_LOADERS:
                self._drop_loaders(job, now)
        ended = self._ended(now)
        self._listed_skips = sum(len(job.problems.skips) for job in self.jobs.values())
        for place, job in enumerate(ended):
            is_in_the_way = job.problems.skips and self._listed_skips > _MOST_SKIPS / 2
            if len(ended) - place > _MOST_ENDED or now - job.heard > _KEPT_SECONDS or is_in_the_way:
                self._drop(job)
        ranks = (rank for job in self.jobs.values() for rank in job.ranks.values())
        self._live_processes = len({one.figures.process for one in ranks if one.is_reported and not one.has_ended(now)})

    def _count_taken(self, job: Job, rank: Rank, report: SkipReport) -> None:
        if report.number <= rank.skip_number:
            return
        rank.skip_number, figures, variant = report.number, rank.figures, Variant(report.params, report.code)
        for index in report.indices:
            key = figures.dataset, variant, report.seed, report.sampler, report.epoch, index
            reason, is_streamed = self._reasons.get(key)
            own = None if is_streamed or rank.is_streamed else index
            where = figures.session, figures.rank, report.epoch, report.step
            self._add_skip(job, Skip(figures.dataset, variant, own, reason, *where), index)

    def _add_skip(self, job: Job, skip: Skip, draw: int | None) -> None:
        """A stream's draws are numbered anew in each epoch."""
        which = skip.index if skip.index is not None else skip.reason if draw is None else (skip.epoch, draw)
        before = len(job.problems.skips)
        job.problems.add_skip((skip.dataset, skip.variant, which), skip, self._listed_skips < _MOST_SKIPS)
        self._listed_skips += len(job.problems.skips) - before

    def _adopt(self, rank: Rank, report: LoaderReport) -> Job:
        """Moves a rank to the job that its first report names, with what only the server knows of it."""
        job = self._by_process.get((report.process, report.name))
        if job is None:
            launch = (report.name, report.launch) if report.launch else None
            job = self._job_for(report.name, launch, report.member, report.age, is_reported=True)
            self._by_process[report.process, report.name] = job
            job.processes.append(report.process)
        if (earlier := self._by_session.get(report.session)) is not None:
            problems, own = earlier.problems, rank.figures.rank
            for message in [message for message, error in problems.errors.items() if error.rank == own]:
                problems.error_count -= problems.errors.pop(message).count
                job.problems.add_error(message, report.dataset, own)
            for key in [key for key, skip in problems.skips.items() if skip.session == report.session]:
                if (skip := problems.skips.pop(key)).epoch is None:
                    job.problems.add_skip(key, skip, has_room=True)
            earlier.members.discard(own)
            self._remove(report.session, keeps_count=False)
        self._place(rank, job)
        return job

    def _job_for(self, name: str, launch: Hashable, member: int, age: float, *, is_reported: bool) -> Job:
        """Runs may follow each other under one launcher's id. So a process begins another job where its number is
        taken, or where the job has been silent for all of its `age`.
        """
        now = time.monotonic()
        same = (job for job in reversed(self.jobs.values()) if job.launch == launch)
        job = None if launch is None else next(same, None)
        since = now - min(age + self.report_seconds, _JOIN_SECONDS if job and job.has_ended(now) else math.inf)
        if job is None or member in job.members or all(rank.heard < since for rank in job.ranks.values()):
            job = Job(name, launch, is_reported)
            self.jobs[job.id] = job
        job.members.add(member)
        return job

    def _place(self, rank: Rank, job: Job) -> None:
        job.ranks[rank.figures.session], self._by_session[rank.figures.session] = rank, job

    def _remove(self, session_id: str, keeps_count: bool = True) -> None:
        job = self._by_session.pop(session_id)
        job.past_skipped += job.ranks.pop(session_id).skipped * keeps_count
        if not job.ranks:
            self._drop(job)

    def _drop(self, job: Job) -> None:
        del self.jobs[job.id]
        self._listed_skips -= len(job.problems.skips)
        for session_id in job.ranks:
            del self._by_session[session_id]
        for process in job.processes:
            del self._by_process[process, job.name]

    def _drop_loaders(self, job: Job, now: float) -> None:
        counts: dict[str, int] = {}
        for session_id, rank in reversed(list(job.ranks.items())):
            if rank.session is None and rank.has_ended(now):
                count = counts[rank.figures.process] = counts.get(rank.figures.process, 0) + 1
                if count > _MOST_ENDED_LOADERS:
                    self._remove(session_id)

    def _ended(self, now: float) -> list[Job]:
        """In the order of their going: the oldest first, and those with errors last. A listed session may come back."""
        unused = (job for job in self.jobs.values() if not any(rank.session for rank in job.ranks.values()))
        ended = [job for job in unused if job.has_ended(now)]
        return sorted(ended, key=lambda job: (bool(job.problems.errors), job.heard))

    def _make_room(self) -> bool:
        """For one more rank. It frees an eighth at a time, since it has to look at them all."""
        most, now = 2 * self._settings.max_sessions, time.monotonic()
        if len(self._by_session) >= most and now >= self._full_until:
            ranks = (rank for job in self.jobs.values() for rank in job.ranks.values())
            ended = sorted((rank for rank in ranks if rank.has_ended(now)), key=lambda rank: rank.heard)
            self._full_until = 0 if ended else now + _FULL_SECONDS
            for rank in ended[: most // 8 + 1]:
                self._remove(rank.figures.session)
        return len(self._by_session) < most
