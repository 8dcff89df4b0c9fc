"""The jobs as Prometheus metrics, from the figures that the page shows."""

import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from batchwire_server.api.job_models import LISTED_JOBS, JobList
from batchwire_server.sessions.jobs.board import Board
from batchwire_server.sessions.jobs.rank import State

_JOB = ["id", "name"]  # Prometheus keeps the label `job` for itself.
_LOADER = [*_JOB, "dataset", "loader"]
_PER_LOADER = {
    "epoch": "The epoch of the loader's last rank.",
    "step": "Steps that the loop of the loader's last rank has taken in its epoch.",
    "samples_per_second": "Samples that the loops of all ranks took lately.",
    "wait_share": "The recent share of time spent waiting for data, on the rank that waited most.",
}


def job_metrics(board: Board) -> Iterator[Metric]:
    """Only a job that reports has figures here, since another's would mean something else."""
    listing = JobList.of(list(board.jobs.values()), time.monotonic(), LISTED_JOBS)
    counts = GaugeMetricFamily("batchwire_jobs", "Training jobs that are listed.", labels=["state"])
    for state in get_args(State):
        counts.add_metric([state], listing.states.get(state, 0))
    states = GaugeMetricFamily("batchwire_job_state", "1 for the job's state.", labels=[*_JOB, "state"])
    skipped = CounterMetricFamily("batchwire_job_skipped_samples", "Bad samples, as loops took batches.", labels=_JOB)
    errors = CounterMetricFamily("batchwire_job_errors", "Errors of streams and of trainers.", labels=_JOB)
    verdicts = GaugeMetricFamily("batchwire_job_bottleneck", "1 for the slow side.", labels=[*_LOADER, "bottleneck"])
    gauges = {key: GaugeMetricFamily(f"batchwire_job_{key}", text, labels=_LOADER) for key, text in _PER_LOADER.items()}
    for job in (job for job in listing.jobs if job.reported):
        states.add_metric([job.id, job.name, job.state], 1)
        skipped.add_metric([job.id, job.name], job.skipped)
        errors.add_metric([job.id, job.name], job.errors)
        for loader in (loader for loader in job.loaders if "training" in loader.states):
            labels = [job.id, job.name, loader.dataset, loader.key]
            verdicts.add_metric([*labels, loader.bottleneck or "unknown"], 1)
            for key, gauge in gauges.items():
                if (value := getattr(loader, key)) is not None:
                    gauge.add_metric(labels, value)
    yield from (counts, states, skipped, errors, verdicts, *gauges.values())
