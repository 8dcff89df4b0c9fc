"""Doing jobs. One runner lives in each worker, wherever that worker is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchwire.errors import BatchwireError, DataError
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.workers import jobs
from batchwire_server.workers.batches import Write, make_batches
from batchwire_server.workers.columns import label_codes, read_lengths
from batchwire_server.workers.describe import describe
from batchwire_server.workers.loading import USER_FAILURES, Loading
from batchwire_server.workers.preview import preview_json
from batchwire_server.workers.probe import probe_digests
from batchwire_server.workers.shortcuts import flat_batches
from batchwire_server.workers.stacking import Lend, stack_in_plain_memory
from batchwire_server.workers.user_samplers import run_sampler, yields_lists


class Runner:
    def __init__(self, pipelines: Mapping[str, Pipeline], settings: ServerSettings) -> None:
        self._pipelines, self._settings = pipelines, settings
        self._loadings: dict[str, Loading] = {}
        self._flat = {name: flat_batches(pipeline) for name, pipeline in pipelines.items()}
        stack_in_plain_memory()

    def run(self, job: jobs.Job, write: Write, lend: Lend | None = None) -> Any:
        """The job's result, or the `BatchwireError` that it ended in."""
        try:
            return self._run(self._loading(job.dataset), job, write, lend)
        except BatchwireError as error:
            return error
        except USER_FAILURES as error:  # From an object's own __len__, __repr__, items() and the like.
            failure = Loading(job.dataset, self._pipelines[job.dataset]).failure("Code", error)
            return DataError(f"Working on {jobs.name_job(job)} failed. {failure}")

    def _loading(self, name: str) -> Loading:
        if name not in self._loadings:
            loading = Loading(name, self._pipelines[name], self._flat[name])
            loader = loading.pipeline.loader
            loading.list_keys = loader is not None and loading.unbatched and yields_lists(loading, loader.sampler)
            self._loadings[name] = loading
        return self._loadings[name]

    def _run(self, loading: Loading, job: jobs.Job, write: Write, lend: Lend | None) -> Any:
        match job:
            case jobs.MakeBatches():
                return make_batches(loading, job, write, int(self._settings.max_batch_mb * MB), lend)
            case jobs.Describe():
                return replace(describe(loading, job.probe), probe=probe_digests(loading) if job.probe else {})
            case jobs.RunSampler():
                loading.begin(job.epoch)
                return run_sampler(loading, job.served_as, job.seed, job.epoch, self._settings.max_draws)
            case jobs.ReadLabels():
                labels, some = loading.pipeline.labels, job.indices
                return label_codes(labels if some is None else labels[some.start : some.stop : some.step])
            case jobs.ReadLengths():
                return read_lengths(loading, job.indices)
            case jobs.ShowSample():
                loading.begin(0)
                loading.seed(0, 0, job.index)
                key = [job.index] if loading.list_keys else job.index
                sample = loading.call(f"Sample {job.index}", loading.dataset.__getitem__, key)
                place = {"dataset": job.dataset, "index": job.index}
                return write([preview_json(place, sample, loading.pipeline, job.preview)])
