"""The shapes of the answers about jobs. The page, `status` and the metrics all read these, so they agree."""

from collections import Counter
from typing import Any, Self

from pydantic import BaseModel, Field

from batchwire.stats import Bottleneck
from batchwire_server.api.models import printable
from batchwire_server.sessions.jobs.job import Job, Slowness, slowest
from batchwire_server.sessions.jobs.problems import MOST_SKIPS, Error, Skip
from batchwire_server.sessions.jobs.rank import Rank, Rates, State

LISTED_JOBS = 50
LISTED_LOADERS = 8


class _Figures(BaseModel):
    """What a rank and a whole loader both have. Where the job does not report, counts are of what was sent."""

    session: str
    params_text: str = Field(description="For `params` in a URL.")
    code: str
    epoch: int = Field(description="Of the data, as the batch route takes it.")
    step: int = Field(description="Steps that the loop has taken in that epoch. The latest batch is `step - 1`.")
    steps: int | None
    looping: bool = Field(description="It is training, inside a loop that has batches left.")
    batches: int = Field(description="In all loops.")
    batches_per_second: float | None = Field(
        description="Over the last 10 seconds or so. Once it has ended, in all loops. Null until its second report."
    )
    samples_per_second: float | None
    bytes_per_second: float | None
    wait_share: float | None = Field(description="The share of that time in which the loop waited for data.")
    bottleneck: Bottleneck | None = Field(description="As `loader.stats()` says. Null without two reports.")
    shared: int = Field(description="Batches sent that had been computed for another job.")
    skipped: int


class RankInfo(_Figures):
    """One loader on one rank."""

    rank: int
    host: str
    state: State
    silent_seconds: float

    @classmethod
    def of(cls, rank: Rank, now: float) -> Self:
        figures, state = rank.figures, rank.state(now)
        return cls(
            **{name: getattr(figures, name) for name in ("session", "code", "epoch", "step", "steps", "batches")},
            params_text=figures.params,
            looping=figures.looping and state == "training",
            **_pace([rank], [_rates(rank, state)]),
            shared=rank.totals.shared,
            skipped=rank.skipped,
            rank=figures.rank,
            host=printable(figures.host),
            state=state,
            silent_seconds=max(0, now - rank.heard),
        )


def _pace(ranks: list[Rank], rates: list[Rates | None]) -> dict[str, Any]:
    """The sums of the rates, and the longest wait. A sum that lacks a rank would be too low, so there is none."""
    known = [one for one in rates if one is not None]
    if len(known) < len(rates):
        return dict.fromkeys(
            ("batches_per_second", "samples_per_second", "bytes_per_second", "wait_share", "bottleneck")
        )
    sums = Rates(*map(sum, zip(*known, strict=True)))
    return {
        "batches_per_second": sums.batches,
        "samples_per_second": sums.samples,
        "bytes_per_second": sums.bytes,
        "wait_share": max(one.waited for one in known) if ranks[0].is_reported else None,
        "bottleneck": max(ranks, key=lambda rank: rank.wait_share).bottleneck,
    }


def _rates(rank: Rank, state: State) -> Rates | None:
    figures = rank.figures
    if state == "training" or not rank.is_reported or figures.seconds < 1e-6:
        return rank.rates()
    return Rates._make(
        [*(one / figures.seconds for one in (figures.batches, figures.samples, figures.bytes)), rank.wait_share]
    )


class SlowestRank(BaseModel):
    """The rank that holds up a loader's others."""

    rank: int
    host: str
    why: Slowness = Field(description="It has ended, is `behind` the others, or else `waits` most for data.")
    wait_share: float | None


class LoaderSummary(_Figures):
    """A loader over all its ranks: the place of the last, the sums of their rates, and the longest wait."""

    key: str = Field(description="Names it within its job.")
    dataset: str
    world_size: int
    states: dict[State, int] = Field(description="How many of its ranks are in each. Others have not been heard from.")
    slowest: SlowestRank | None = Field(description="Null where no rank is behind or waits for data.")

    @classmethod
    def of(cls, ranks: list[Rank], now: float, /, **more: Any) -> Self:
        states = [rank.state(now) for rank in ranks]
        is_live = "training" in states  # Then a rank that has ended adds nothing to the throughput.
        rates = [_rates(rank, one) for rank, one in zip(ranks, states, strict=True) if one == "training" or not is_live]
        last = min(ranks, key=lambda rank: (rank.figures.epoch, rank.figures.step))
        own: dict[str, Any] = RankInfo.of(last, now).model_dump(include=set(_Figures.model_fields)) | {
            "looping": any(rank.figures.looping and one == "training" for rank, one in zip(ranks, states, strict=True)),
            **_pace(ranks, rates),
            "shared": sum(rank.totals.shared for rank in ranks),
            "skipped": sum(rank.skipped for rank in ranks),
        }
        return cls(
            **own,
            key=min(ranks, key=lambda rank: rank.began).figures.session,
            dataset=printable(last.figures.dataset),
            world_size=last.figures.world_size,
            states=Counter(states),
            slowest=_slowest(ranks, now) if len(ranks) > 1 and last.is_reported else None,
            **more,
        )


def _slowest(ranks: list[Rank], now: float) -> SlowestRank | None:
    if (found := slowest(ranks, now)) is None:
        return None
    rank, why = found
    info = RankInfo.of(rank, now)
    return SlowestRank(rank=info.rank, host=info.host, why=why, wait_share=info.wait_share)


class LoaderInfo(LoaderSummary):
    """A loader with each of its ranks."""

    ranks: list[RankInfo]


class _JobFacts(BaseModel):
    """What the listing and a single job both have."""

    id: str
    name: str
    state: State = Field(description="`idle` is only for a job that does not report, and has asked for nothing lately.")
    reported: bool = Field(description="False for an earlier client or plain HTTP. Figures are then of what was sent.")
    created: float = Field(description="Unix time.")
    silent_seconds: float
    seconds_since_batch: float | None = Field(description="Since any loop took one, as of the latest report.")
    host: str = Field(description="Of its first rank.")
    hosts: int
    skipped: int = Field(description="Each time that a bad sample was left out of a batch that a loop took.")
    errors: int
    history: list[tuple[float, float, float]] = Field(
        description="Unix time, samples a second, and the largest share of waiting on any rank. The oldest first."
    )


def _facts(job: Job, now: float) -> dict[str, Any]:
    for rank in job.ranks.values():
        rank.refresh()
    ranks = job.ranks.values()
    return {
        "id": job.id,
        "name": printable(job.name),
        "state": job.state(now),
        "reported": job.is_reported,
        "created": job.created,
        "silent_seconds": max(0, now - job.heard),
        "seconds_since_batch": job.heard - max(rank.last_batch for rank in ranks) if job.is_reported else None,
        "host": printable(min(ranks, key=lambda rank: rank.figures.rank).figures.host),
        "hosts": len({rank.figures.host for rank in ranks}),
        "skipped": job.skipped,
        "errors": job.problems.error_count,
        "history": [(round(when, 1), round(rate, 2), round(share, 3)) for when, rate, share in job.history],
    }


class JobSummary(_JobFacts):
    """A job in the listing, whose size does not grow with the ranks."""

    loaders: list[LoaderSummary] = Field(description=f"At most {LISTED_LOADERS}: those in use, and then the latest.")
    loader_count: int

    @classmethod
    def of(cls, job: Job, now: float) -> Self:
        facts, loaders = _facts(job, now), job.loaders()
        order = sorted(range(len(loaders)), key=lambda at: (all(rank.has_ended(now) for rank in loaders[at]), -at))
        listed = [LoaderSummary.of(loaders[at], now) for at in sorted(order[:LISTED_LOADERS])]
        return cls(**facts, loaders=listed, loader_count=len(loaders))


class JobInfo(_JobFacts):
    """A job with all its loaders and ranks."""

    loaders: list[LoaderInfo]

    @classmethod
    def of(cls, job: Job, now: float) -> Self:
        facts = _facts(job, now)
        loaders = [LoaderInfo.of(ranks, now, ranks=[RankInfo.of(one, now) for one in ranks]) for ranks in job.loaders()]
        return cls(**facts, loaders=loaders)


class JobList(BaseModel):
    """A server's jobs."""

    jobs: list[JobSummary] = Field(description="Those that are running first, and then the latest.")
    states: dict[State, int] = Field(description="How many jobs are in each, also past `limit`.")

    @classmethod
    def of(cls, jobs: list[Job], now: float, limit: int) -> Self:
        def order(job: Job) -> tuple[bool, float]:
            return (True, -job.heard) if job.has_ended(now) else (False, -job.created)

        listed = [JobSummary.of(job, now) for job in sorted(jobs, key=order)[:limit]]
        return cls(jobs=listed, states=Counter(job.state(now) for job in jobs))


class JobError(BaseModel):
    """An error that ended a stream or a trainer."""

    number: int = Field(description="Names it within its job.")
    time: float = Field(description="Unix time, when it last came.")
    message: str = Field(description="With its traceback.")
    dataset: str
    rank: int = Field(description="The first that met it.")
    count: int

    @classmethod
    def of(cls, error: Error) -> Self:
        texts = {"message": printable(error.message), "dataset": printable(error.dataset)}
        return cls.model_validate(vars(error) | texts)


class JobSkip(BaseModel):
    """A bad sample, with the latest batch that lacked it."""

    dataset: str
    params_text: str
    code: str
    index: int | None = Field(description="Null in a streamed dataset.")
    count: int
    reason: str = Field(description="Empty where another replica made the batch, or the server has restarted since.")
    traceback: str
    session: str
    rank: int
    epoch: int | None = Field(description="Null for what a stream left out before it was drawn.")
    step: int | None

    @classmethod
    def of(cls, skip: Skip) -> Self:
        texts = {"dataset": skip.dataset, "reason": skip.reason, "traceback": getattr(skip.reason, "traceback", "")}
        own = {name: getattr(skip, name) for name in ("index", "count", "session", "rank", "epoch", "step")}
        own |= {name: printable(text) for name, text in texts.items()}
        return cls(**own, params_text=skip.variant.params, code=skip.variant.code)


class JobSkips(BaseModel):
    """A job's bad samples."""

    skips: list[JobSkip] = Field(description=f"The first {MOST_SKIPS:,} different ones.")
    unlisted: int = Field(description="Skips that are counted, and are not among these.")
