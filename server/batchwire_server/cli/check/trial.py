"""A trial of a target's batches in real workers, so that a sample which kills or hangs one is just another finding."""

import asyncio
import json
from dataclasses import replace
from typing import Any, NamedTuple

from rich.progress import Progress

from batchwire.errors import BatchwireError, DataError, LimitError, SettingsError, UnavailableError
from batchwire.wire.frames import ENCODINGS
from batchwire.wire.settings import Cursor, Sampling
from batchwire_server.cli.announcement import has_no_batching
from batchwire_server.cli.check.findings import FaultKind, Findings
from batchwire_server.faults import CollationError, KilledWorkers
from batchwire_server.ipc.jobs import BatchResult, Description, Job, MakeBatches, Preview, ShowSample, name_batch
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.plan import Draws, Plan
from batchwire_server.sessions.service import Service

_KEPT_BATCHES = 16  # Spread over the epoch, for the second load and the real loader to match.
_KEPT_BYTES = 2**28


class Limits(NamedTuple):
    """The most batches to try, and the most faults to find."""

    batches: int | None
    faults: int


async def attempt(pool: Pool, job: Job) -> tuple[Any, bytes]:
    """A job's result, or the error that it ended in, and its payload. It may cost one worker."""
    try:
        result, payload = await pool.run(job, attempts=1)
    except UnavailableError:
        raise
    except BatchwireError as error:
        return error, b""
    return getattr(result, "error", None) or result, payload


def told(error: BatchwireError) -> str:
    """The error's message. That of `KilledWorkers` is meant for a server, which tries several workers."""
    return f"On {error.job}, the worker {error.ending}" if isinstance(error, KilledWorkers) else str(error)


class Trial:
    """The trial of one dataset."""

    def __init__(self, dataset: Description, sampling: Sampling, limits: Limits) -> None:
        self.dataset, self._sampling, self._limits = dataset, sampling, limits
        self.findings = Findings(dataset.name, dataset.defaults.size, warnings=[*dataset.warnings])
        self.findings.notes += dataset.notes
        self.plan: Plan | None = None
        self.kept: list[
            tuple[Draws, bytes]
        ] = []  # Each with its frame, or with none once the frames are too many bytes.
        if has_no_batching(dataset.defaults) and sampling.batch_size is None and sampling.max_tokens is None:
            # Batches of one would hide every fault of collation.
            self._sampling = replace(sampling, batch_size=32)
            self.findings.notes.append("Tried in batches of 32. Pass --batch-size if trainers will use another.")

    @property
    def _enough(self) -> bool:
        return len(self.findings.faults) >= self._limits.faults

    async def make_plan(self, service: Service) -> Plan | None:
        dataset = service.dataset(self.dataset.name)
        settings = await service.resolve(dataset, self._sampling, Cursor())
        try:
            return await service.planner.plan(dataset, settings, Cursor())
        except (DataError, SettingsError) as error:
            self.findings.fault("no epoch", 0, error)
            return None

    def job(self, draws: Draws) -> MakeBatches:
        assert self.plan is not None
        seed = self.plan.settings.seed
        return MakeBatches(dataset=self.dataset.name, seed=seed, epoch=0, batches=[draws], encodings=ENCODINGS)

    async def try_epoch(self, service: Service, progress: Progress) -> None:
        findings, pool = self.findings, service.pool
        plan = self.plan = await self.make_plan(service)
        if plan is None:
            return
        findings.steps = plan.rank_steps
        if not plan.rank_steps:
            self.findings.fault("no epoch", 0, "With these settings an epoch has no batch.")
        total = min(plan.rank_steps, self._limits.batches or plan.rank_steps)
        batches, bar = plan.batches(0, total), progress.add_task(findings.dataset, total=total)
        spread = {number * (total - 1) // (_KEPT_BATCHES - 1) for number in range(_KEPT_BATCHES)}

        async def task() -> None:
            while not self._enough and (draws := next(batches, None)):
                await self._try_batch(pool, draws, keep=draws.step in spread)
                findings.tried += 1
                findings.samples += len(draws.indices)
                progress.advance(bar)

        await asyncio.gather(*(task() for _ in range(2 * pool.most)))
        if total < plan.rank_steps and not self._enough:  # A short batch has faults that no other has.
            await self._try_batch(pool, plan.batch(plan.rank_steps - 1), keep=True)
        if self._enough:
            findings.notes.append(f"Stopped at --max-faults {self._limits.faults}. There may be more.")

    async def _try_batch(self, pool: Pool, draws: Draws, keep: bool) -> None:
        outcome, frame = await attempt(pool, self.job(draws))
        if isinstance(outcome, BatchResult) and outcome.count:
            self.findings.seconds.append(outcome.seconds)
            self.findings.bytes += len(frame)
            for index, reason in outcome.skipped:
                self.findings.fault("bad sample", index, f"Sample {index} {reason} (skipped when serving)")
            if keep:
                self.kept.append((draws, frame if sum(len(kept) for _, kept in self.kept) < _KEPT_BYTES else b""))
            return
        good = [index for index in draws.indices if self._enough or await self._try_sample(pool, index)]
        if len(good) < len(draws.indices):
            if good and not self._enough:  # The rest may have a fault of their own.
                await self._try_batch(pool, draws._replace(indices=good), keep=False)
        elif not self._enough:
            empty = f"Nothing in {name_batch(self.dataset.name, 0, draws)} could be loaded."
            kind: FaultKind = "collation" if isinstance(outcome, CollationError | LimitError) else "bad batch"
            self.findings.fault(kind, draws.step, empty if isinstance(outcome, BatchResult) else told(outcome))

    async def _try_sample(self, pool: Pool, index: int) -> bool:
        outcome, document = await attempt(pool, ShowSample(self.dataset.name, index, Preview(1)))
        if isinstance(outcome, BatchwireError):
            self.findings.fault("bad sample", index, told(outcome))
        elif json.loads(document)["type"] == "NoneType":
            self.findings.fault("bad sample", index, f"Sample {index} is None.")
        else:
            return True
        return False
