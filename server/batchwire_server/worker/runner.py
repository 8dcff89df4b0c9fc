"""Doing jobs. One runner lives in each worker, wherever that worker is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchwire.errors import BatchwireError, DataError
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.ipc import jobs
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.worker.batches import Write, make_batches
from batchwire_server.worker.columns import label_codes, read_lengths
from batchwire_server.worker.describe import describe
from batchwire_server.worker.preview.document import preview_json
from batchwire_server.worker.probe import probe_digests
from batchwire_server.worker.shortcuts import flat_batches
from batchwire_server.worker.stacking import Lend, stack_in_plain_memory
from batchwire_server.worker.user_samplers import run_sampler, yields_lists


class Runner:
    def __init__(self, pipelines: Mapping[str, Pipeline], settings: ServerSettings) -> None:
        self._pipelines, self._settings = pipelines, settings
        self._fetchers: dict[str, Fetcher] = {}
        self._flat = {name: flat_batches(pipeline) for name, pipeline in pipelines.items()}
        stack_in_plain_memory()

    def run(self, job: jobs.Job, write: Write, lend: Lend | None = None) -> Any:
        """The job's result, or the `BatchwireError` that it ended in."""
        try:
            return self._run(self._fetcher(job.dataset), job, write, lend)
        except BatchwireError as error:
            return error
        except USER_FAILURES as error:  # From an object's own __len__, __repr__, items() and the like.
            failure = Fetcher(job.dataset, self._pipelines[job.dataset]).failure("Code", error)
            return DataError(f"Working on {jobs.name_job(job)} failed. {failure}")

    def _fetcher(self, name: str) -> Fetcher:
        if name not in self._fetchers:
            fetcher = Fetcher(name, self._pipelines[name], self._flat[name])
            loader = fetcher.pipeline.loader
            fetcher.list_keys = loader is not None and fetcher.unbatched and yields_lists(fetcher, loader.sampler)
            self._fetchers[name] = fetcher
        return self._fetchers[name]

    def _run(self, fetcher: Fetcher, job: jobs.Job, write: Write, lend: Lend | None) -> Any:
        match job:
            case jobs.MakeBatches():
                return make_batches(fetcher, job, write, int(self._settings.max_batch_mb * MB), lend)
            case jobs.Describe():
                return replace(describe(fetcher, job.probe), probe=probe_digests(fetcher) if job.probe else {})
            case jobs.RunSampler():
                fetcher.begin(job.epoch)
                return run_sampler(fetcher, job.served_as, job.seed, job.epoch, self._settings.max_draws)
            case jobs.ReadLabels():
                labels, some = fetcher.pipeline.labels, job.indices
                return label_codes(labels if some is None else labels[some.start : some.stop : some.step])
            case jobs.ReadLengths():
                return read_lengths(fetcher, job.indices)
            case jobs.ShowSample():
                fetcher.begin(0)
                fetcher.seed(0, 0, job.index)
                key = [job.index] if fetcher.list_keys else job.index
                sample = fetcher.call(f"Sample {job.index}", fetcher.dataset.__getitem__, key)
                place = {"dataset": job.dataset, "index": job.index}
                return write([preview_json(place, sample, fetcher.pipeline, job.preview)])
