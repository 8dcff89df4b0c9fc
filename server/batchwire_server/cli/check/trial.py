"""A trial of a target's batches in real workers, so that a sample which kills or hangs one is just another finding."""

import asyncio
import io
import json
from array import array
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import uvloop
from rich.progress import Progress

from batchwire.errors import BatchwireError, DataError, LimitError, SettingsError, UnavailableError
from batchwire.wire.messages import parse_batch
from batchwire.wire.settings import Cursor, Sampling
from batchwire_server.cli.serve import has_no_batching
from batchwire_server.config.server import ServerSettings
from batchwire_server.config.targets import Target
from batchwire_server.faults import CollationError, KilledWorkers
from batchwire_server.ipc.jobs import BatchResult, Description, Job, MakeBatches, Preview, ShowSample, name_batch
from batchwire_server.pool.launch import worker_pool
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.plan import Draws, Plan
from batchwire_server.sessions.service import Service

_COMPARED_BATCHES = 16  # Spread over the epoch, and kept for the second load to match.
_COMPARED_BYTES = 2**28
_CAUSES = (
    "Resumed runs, retries and replicas would get other data. Usual causes: a generator of your own that "
    "Pipeline(reseed=...) does not seed, state kept between samples, the clock, or the order of a set."
)


class Limits(NamedTuple):
    """The most batches to try, and the most faults to find."""

    batches: int | None
    faults: int


FaultKind = Literal["no epoch", "bad sample", "bad batch", "collation", "not repeatable"]


class Fault(NamedTuple):
    """One thing that is wrong with a dataset."""

    kind: FaultKind
    place: int  # The sample's index, or the batch's step.
    message: str


@dataclass
class Findings:
    """The results of one dataset's trial."""

    dataset: str
    size: int
    steps: int = 0
    tried: int = 0
    samples: int = 0
    seconds: "array[float]" = field(default_factory=lambda: array("d"))  # Of each batch that worked.
    bytes: int = 0
    compared: int = 0
    repeated: int = 0
    faults: set[Fault] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def check_targets(
    targets: Mapping[str, Target], settings: ServerSettings, sampling: Sampling, limits: Limits, progress: Progress
) -> list[Findings]:
    async def run() -> list[Findings]:
        async with _loaded(targets, settings) as service:
            checks = [_Check(dataset, sampling, limits) for dataset in service.datasets().values()]
            for one in checks:
                await one.try_epoch(service, progress)
        # A load of its own, as after a restart: forked workers would share whatever chance decided at import.
        async with _loaded(targets, settings) as service:
            for one in checks:
                await one.try_again(service)
        return [one.findings for one in checks]

    return uvloop.run(run())


@asynccontextmanager
async def _loaded(targets: Mapping[str, Target], settings: ServerSettings) -> AsyncIterator[Service]:
    async with worker_pool(targets, settings) as pool:
        await pool.start()
        yield Service(pool, settings)


async def _attempt(pool: Pool, job: Job) -> tuple[Any, bytes]:
    """A job's result, or the error that it ended in, and its payload. It may cost one worker."""
    try:
        result, payload = await pool.run(job, attempts=1)
    except UnavailableError:
        raise
    except BatchwireError as error:
        return error, b""
    return getattr(result, "error", None) or result, payload


class _Check:
    """The trial of one dataset."""

    def __init__(self, dataset: Description, sampling: Sampling, limits: Limits) -> None:
        self._dataset, self._sampling, self._limits = dataset, sampling, limits
        self.findings = Findings(dataset.name, dataset.defaults.size)
        self._plan: Plan | None = None
        self._kept: list[tuple[Draws, bytes]] = []
        if has_no_batching(dataset.defaults) and sampling.batch_size is None and sampling.max_tokens is None:
            # Batches of one would hide every fault of collation.
            self._sampling = replace(sampling, batch_size=32)
            self.findings.notes.append("Tried in batches of 32. Pass --batch-size if trainers will use another.")

    def _fault(self, kind: FaultKind, place: int, message: object) -> None:
        self.findings.faults.add(Fault(kind, place, str(message)))

    @property
    def _enough(self) -> bool:
        return len(self.findings.faults) >= self._limits.faults

    async def _make_plan(self, service: Service) -> Plan | None:
        dataset = service.dataset(self._dataset.name)
        settings = await service.resolve(dataset, self._sampling, Cursor())
        try:
            return await service.planner.plan(dataset, settings, Cursor())
        except (DataError, SettingsError) as error:
            self._fault("no epoch", 0, error)
            return None

    def _job(self, draws: Draws) -> MakeBatches:
        assert self._plan is not None
        return MakeBatches(dataset=self._dataset.name, seed=self._plan.settings.seed, epoch=0, batches=[draws])

    async def try_epoch(self, service: Service, progress: Progress) -> None:
        findings, pool = self.findings, service.pool
        plan = self._plan = await self._make_plan(service)
        if plan is None:
            return
        findings.steps = plan.rank_steps
        if not plan.rank_steps:
            self._fault("no epoch", 0, "With these settings an epoch has no batch.")
        total = min(plan.rank_steps, self._limits.batches or plan.rank_steps)
        batches, bar = plan.batches(0, total), progress.add_task(findings.dataset, total=total)
        every = max(1, -(-total // _COMPARED_BATCHES))

        async def task() -> None:
            while not self._enough and (draws := next(batches, None)):
                await self._try_batch(pool, draws, keep=draws.step % every == 0)
                findings.tried += 1
                findings.samples += len(draws.indices)
                progress.advance(bar)

        await asyncio.gather(*(task() for _ in range(2 * pool.most)))
        if self._enough:
            findings.notes.append(f"Stopped at --max-faults {self._limits.faults}. There may be more.")

    async def _try_batch(self, pool: Pool, draws: Draws, keep: bool) -> None:
        outcome, frame = await _attempt(pool, self._job(draws))
        if isinstance(outcome, BatchResult) and outcome.count:
            self.findings.seconds.append(outcome.seconds)
            self.findings.bytes += len(frame)
            for index, reason in outcome.skipped:
                self._fault("bad sample", index, f"Sample {index} {reason} (skipped when serving)")
            if keep and sum(len(kept) for _, kept in self._kept) < _COMPARED_BYTES:
                self._kept.append((draws, frame))
            return
        good = [index for index in draws.indices if self._enough or await self._try_sample(pool, index)]
        if len(good) < len(draws.indices):
            if good and not self._enough:  # The rest may have a fault of their own.
                await self._try_batch(pool, draws._replace(indices=good), keep=False)
        elif not self._enough:
            empty = f"Nothing in {name_batch(self._dataset.name, 0, draws)} could be loaded."
            kind: FaultKind = "collation" if isinstance(outcome, CollationError | LimitError) else "bad batch"
            self._fault(kind, draws.step, empty if isinstance(outcome, BatchResult) else _told(outcome))

    async def _try_sample(self, pool: Pool, index: int) -> bool:
        outcome, document = await _attempt(pool, ShowSample(self._dataset.name, index, Preview(1)))
        if isinstance(outcome, BatchwireError):
            self._fault("bad sample", index, _told(outcome))
        elif json.loads(document)["type"] == "NoneType":
            self._fault("bad sample", index, f"Sample {index} is None.")
        else:
            return True
        return False

    async def try_again(self, service: Service) -> None:
        if self._plan is None:
            return
        reasons = []
        if service.dataset(self._dataset.name).fingerprint != self._dataset.fingerprint:
            reasons.append("The fingerprint changes from one load to the next, so no checkpoint could be resumed.")
        plan = await self._make_plan(service)
        if plan is not None and (plan.cursor.order, plan.draws) != (self._plan.cursor.order, self._plan.draws):
            reasons.append("The sampler gives another order for the same seed and epoch.")
        differing: dict[int, list[str]] = {}
        # Last first, so that no batch follows the one that it followed before.
        for draws, first in sorted(self._kept, reverse=True):
            outcome, second = await _attempt(service.pool, self._job(draws))
            if isinstance(outcome, BatchwireError):
                self._fault("not repeatable", draws.step, f"Only the second time: {_told(outcome)}")
            elif second != first and (paths := _differences(first, second)):
                differing[draws.step] = paths
            else:
                self.findings.repeated += 1
            self.findings.compared += 1
        if differing:
            paths = list(dict.fromkeys(path for paths in differing.values() for path in paths))
            steps = ", ".join(map(str, sorted(differing)))
            reasons.append(f"These fields differ: {', '.join(paths[:16])}. Seen at steps {steps}.")
        for reason in reasons:
            self._fault("not repeatable", -1, f"{reason}\n{_CAUSES}")


def _told(error: BatchwireError) -> str:
    """The error's message. That of `KilledWorkers` is meant for a server, which tries several workers."""
    return f"On {error.job}, the worker {error.ending}" if isinstance(error, KilledWorkers) else str(error)


def _differences(first: bytes, second: bytes) -> list[str]:
    """The fields in which two frames differ."""
    if not second:
        return ["all"]
    one, other = _contents(first), _contents(second)
    return [path for path in one | other if one.get(path) != other.get(path)]


def _contents(frame_bytes: bytes) -> dict[str, Any]:
    from batchwire.wire.codec.decode import build_batch, decode_arrays
    from batchwire.wire.codec.fields import as_array, flatten, outline
    from batchwire.wire.reader import FrameReader

    message = parse_batch(FrameReader(io.BytesIO(frame_bytes).readinto).read())
    contents: dict[str, Any] = {"(indices)": message.indices}
    for path, leaf in flatten(build_batch(message, decode_arrays(message))):
        values = as_array(leaf)
        if values is not None:
            contents[path] = outline(leaf), repr(values.tolist()) if values.dtype.hasobject else values.tobytes()
        else:
            contents[path] = leaf if isinstance(leaf, set | frozenset) else repr(leaf)
    return contents
