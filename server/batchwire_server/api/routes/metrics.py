"""The server's metrics, as JSON and for Prometheus. Counters are read when asked, so batches pay nothing."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Self

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field

from batchwire_server.api.job_metrics import job_metrics
from batchwire_server.api.models import printable
from batchwire_server.api.routes import CatalogDep
from batchwire_server.variants.catalog import Catalog

router = APIRouter(tags=["operations"])

VERSION = version("batchwire")
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_PER_DATASET = {  # By the field of `Totals`.
    "batches": ("batches", "Batches sent to trainers."),
    "samples": ("samples", "Samples in those batches."),
    "bytes": ("sent_bytes", "Bytes of those batches on the wire."),
    "shared": ("shared_batches", "Batches sent that had been computed for another job."),
    "skipped": ("skipped_samples", "Bad samples left out of batches that were sent."),
    "errors": ("stream_errors", "Streams that ended in an error."),
}
_NOT_NUMBERS = {"version", "code", "reloads", "changed_files", "reload_error"}
_COUNTERS = ("worker_restarts", "workers_outgrown", "worker_busy_seconds", "taken_back")


class ServerState(BaseModel):
    """The workers, the queue and the buffers at one moment. Each number is also a metric of the same name."""

    version: str
    workers: int = Field(description="Workers that are ready or busy.")
    workers_wanted: int = Field(description="Workers that the pool is meant to have.")
    workers_busy: int = Field(description="Workers that have a job.")
    worker_busy_seconds: float = Field(description="Time that workers spent on finished jobs.")
    worker_restarts: int = Field(description="Workers that died or hung.")
    workers_outgrown: int = Field(description="Workers that were replaced for growing past worker_growth_mb.")
    queued_jobs: int = Field(description="Jobs that wait for a worker.")
    buffered_bytes: int = Field(description="All the memory that counts against memory_mb.")
    buffer_limit_bytes: int = Field(description="The most that may be buffered.")
    cache_bytes: int = Field(description="The part of the buffered bytes that is kept for other jobs to share.")
    spare_bytes: int = Field(description="The part of the buffered bytes that is kept a few seconds for later batches.")
    taken_back: int = Field(description="Results that were dropped to make room, and are made again when wanted.")
    sessions: int = Field(description="Sessions that are listed.")
    streams: int = Field(description="Streams that are open.")
    variants: int = Field(description="Loads besides the first: for trainers' parameters, and of earlier code.")
    reloads: bool = Field(description="The server loads its code again when that changes.")
    code: str = Field(description="The newest version of the code that is served, under --reload.")
    changed_files: list[str] = Field(description="Files whose code on disk is not the code that is served.")
    reload_error: str | None = Field(description="Why the code on disk cannot be served.")

    @classmethod
    def of(cls, catalog: Catalog) -> Self:
        pools, budget, shared = catalog.pools, catalog.commons.budget, catalog.commons.shared
        return cls(
            version=VERSION,
            workers=sum(pool.alive for pool in pools),
            workers_wanted=sum(pool.size for pool in pools),
            workers_busy=sum(pool.busy for pool in pools),
            worker_busy_seconds=catalog.past_busy_seconds + sum(pool.busy_seconds for pool in pools),
            worker_restarts=catalog.past_restarts + sum(pool.restarts for pool in pools),
            workers_outgrown=catalog.past_outgrown + sum(pool.outgrown for pool in pools),
            queued_jobs=sum(pool.queued for pool in pools),
            buffered_bytes=budget.used,
            buffer_limit_bytes=budget.total,
            cache_bytes=0 if shared is None else shared.cache.bytes,
            spare_bytes=budget.slots.spare_bytes,
            taken_back=budget.taken_back,
            sessions=len(catalog.commons.sessions),
            streams=budget.streams,
            variants=len(catalog.variants),
            reloads=catalog.settings.reload,
            code=catalog.code,
            changed_files=list(map(printable, catalog.changed_files)),
            reload_error=catalog.reload_error and printable(catalog.reload_error),
        )


class _Counters(Collector):
    """The Prometheus collector of one server."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def collect(self) -> Iterator[Metric]:
        catalog, commons = self._catalog, self._catalog.commons
        yield InfoMetricFamily("batchwire_build", "The server's release.", {"version": VERSION})
        for name, value in ServerState.of(catalog).model_dump(exclude=_NOT_NUMBERS).items():
            family = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
            yield family(f"batchwire_{name}", ServerState.model_fields[name].description or "", value)
        for session in commons.sessions.values():
            session.wait_for(session.waiting_for)  # Counts a wait that is still going on.
        totals = {name: commons.totals[name] for pool in catalog.pools for name in pool.datasets} | commons.totals
        for field, (name, meaning) in _PER_DATASET.items():
            counter = CounterMetricFamily(f"batchwire_{name}", meaning, labels=["dataset"])
            for dataset, counts in totals.items():
                counter.add_metric([dataset], getattr(counts, field))
            yield counter
        waits = CounterMetricFamily(
            "batchwire_wait_seconds", "Time that streams waited for either side.", labels=["dataset", "waiting_for"]
        )
        for dataset, counts in totals.items():
            waits.add_metric([dataset, "workers"], counts.workers_seconds)
            waits.add_metric([dataset, "trainer"], counts.trainer_seconds)
        yield waits
        yield from job_metrics(commons.board)


@router.get("/v1/server")
async def server_state(catalog: CatalogDep) -> ServerState:
    """Workers, queue and buffers at this moment."""
    return ServerState.of(catalog)


@router.get("/metrics", response_class=Response, responses={200: {"content": {_TEXT_FORMAT: {}}}})
async def metrics(catalog: CatalogDep) -> Response:
    """Prometheus metrics. The `process_` ones are those of the HTTP process alone."""
    registry = CollectorRegistry()
    registry.register(_Counters(catalog))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), media_type=_TEXT_FORMAT)
