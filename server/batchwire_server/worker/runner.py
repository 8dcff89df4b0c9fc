"""The runner of jobs. One lives in each worker, wherever that worker is."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from batchwire.errors import BatchwireError, DataError, SettingsError
from batchwire_server.caching.samples import unused
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.faults import Uncacheable
from batchwire_server.ipc import jobs
from batchwire_server.ipc.lane_jobs import LaneJob
from batchwire_server.ipc.loading import Stock, TakeStock
from batchwire_server.ipc.shard_jobs import PrepareGroup, ReadChunks
from batchwire_server.pipeline.definition import Pipeline, has_lanes
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.streams.at_hand import first_samples
from batchwire_server.pipeline.torch_internals import Reserve, stack_in_plain_memory
from batchwire_server.sources.python.offer import Offer
from batchwire_server.sources.python.pinning import imported
from batchwire_server.worker.batches import Write, flat_batches, make_batches
from batchwire_server.worker.columns import name_length, read_labels, read_lengths
from batchwire_server.worker.comparison.batches import compare_batch, repeat_batch
from batchwire_server.worker.comparison.order import compare_order
from batchwire_server.worker.label_counts import count_labels
from batchwire_server.worker.lanes.describe import describe_lanes
from batchwire_server.worker.lanes.host import LaneHost
from batchwire_server.worker.lanes.trial import first_rows
from batchwire_server.worker.preview.document import preview_json
from batchwire_server.worker.sampler_runs import draw_epoch, follow_sampler
from batchwire_server.worker.streams.describe import describe_windowed, is_windowed
from batchwire_server.worker.streams.reading import prepare_group, read_chunks
from batchwire_server.worker.targets import as_called
from batchwire_server.worker.trials.describe import describe
from batchwire_server.worker.trials.earlier import name_earlier
from batchwire_server.worker.user_samplers import yields_lists


class Runner:
    """A worker's pipelines, and the dispatch of each job to them."""

    def __init__(
        self, pipelines: Mapping[str, Pipeline], settings: ServerSettings, offers: Mapping[str, Offer] = {}
    ) -> None:
        self._pipelines, self._settings, self._offers = pipelines, settings, offers
        self.between_samples: Callable[[], None] = lambda: None  # As a fetcher's.
        self.on_progress: Callable[[], None] = lambda: None
        self._fetchers: dict[str, Fetcher] = {}
        self._flat = {name: flat_batches(pipeline) for name, pipeline in pipelines.items()}
        self._lane = LaneHost(pipelines, int(settings.max_batch_mb * MB))
        stack_in_plain_memory()

    def run(self, job: jobs.Job | LaneJob | TakeStock, write: Write, reserve: Reserve | None = None) -> Any:
        """The job's result, or the `BatchwireError` that it ended in."""
        if isinstance(job, LaneJob):
            return self._lane.run(job, write)
        if isinstance(job, TakeStock):
            return Stock(dict(self._offers), dict(imported))
        if job.dataset not in self._pipelines:
            return SettingsError(f"Its function gave no {job.dataset!r} this time.")
        try:
            fetcher = self._fetcher(job.dataset)
            if isinstance(job, jobs.MakeBatches | jobs.ReadLengths) and job.rows is not None:
                # Before the job's rows are held, since its warm-up takes the stream's first.
                fetcher.begin(job.epoch if isinstance(job, jobs.MakeBatches) else 0)
                with fetcher.dataset.holding(job.rows):
                    return self._run(fetcher, job, write, reserve)
            return self._run(fetcher, job, write, reserve)
        except BatchwireError as error:
            return error
        except Uncacheable as error:
            return DataError(f"Cannot serve {job.dataset!r} with cache=True. {error}")
        except USER_FAILURES as error:  # From an object's own __len__, __repr__, items() and the like.
            failure = Fetcher(job.dataset, self._pipelines[job.dataset]).failure("Code", error)
            return DataError(f"Working on {jobs.name_job(job)} failed. {failure}")

    def _fetcher(self, name: str) -> Fetcher:
        if name not in self._fetchers:
            pipeline = self._pipelines[name]
            fetcher = Fetcher(
                name, first_samples(pipeline, first_rows(pipeline)) if is_windowed(pipeline) else pipeline
            )
            sampler = fetcher.pipeline.defaults.sampler
            fetcher.list_keys = fetcher.unbatched and sampler is not None and yields_lists(fetcher, sampler)
            fetcher.between_samples, fetcher.on_progress = self.between_samples, self.on_progress
            self._fetchers[name] = fetcher
        return self._fetchers[name]

    def _serve(
        self, fetcher: Fetcher, reserve: Reserve | None, job: jobs.MakeBatches, write: Write
    ) -> jobs.BatchResult:
        max_bytes = int(self._settings.max_batch_mb * MB)
        return make_batches(fetcher, self._flat[job.dataset], job, write, max_bytes, reserve)

    def _describe(self, fetcher: Fetcher, job: jobs.Describe) -> jobs.Description:
        if is_windowed(pipeline := self._pipelines[job.dataset]):
            return describe_windowed(fetcher, pipeline, job.probe)
        return (describe_lanes if has_lanes(fetcher.dataset) else describe)(fetcher, job.probe)

    def _run(self, fetcher: Fetcher, job: jobs.Job, write: Write, reserve: Reserve | None) -> Any:
        match job:
            case jobs.MakeBatches():
                return self._serve(fetcher, reserve, job, write)
            case jobs.RepeatBatch():
                return repeat_batch(partial(self._serve, fetcher, None), job.batch, job.earlier)
            case jobs.CompareBatch():
                # A stream's large tensors are stacked into reserved memory, by other code than small ones.
                serve = partial(self._serve, fetcher, lambda size: memoryview(bytearray(size)))
                return compare_batch(fetcher, serve, job.batch)
            case jobs.CompareOrder():
                return compare_order(fetcher, job)
            case ReadChunks():
                return read_chunks(fetcher, job, write)
            case PrepareGroup():
                return prepare_group(fetcher, job, write)
            case jobs.Describe():
                offer = next((one for one in self._offers.values() if job.dataset in one.datasets), Offer())
                with unused(copies=True):
                    return as_called(self._describe(fetcher, job), offer)
            case jobs.FollowSampler():
                return follow_sampler(fetcher, job, self._settings.max_draws)
            case jobs.RunSampler():
                return draw_epoch(fetcher, job, self._settings.max_draws)
            case jobs.NameEarlier():
                return name_earlier(fetcher, job)
            case jobs.ReadLabels():
                return read_labels(fetcher)
            case jobs.CountLabels():
                return json.dumps(count_labels(fetcher, job))
            case jobs.NameLength():
                return name_length(fetcher, job.indices)
            case jobs.ReadLengths():
                return read_lengths(fetcher, job.indices)
            case jobs.ShowSample():
                fetcher.begin(job.epoch)
                place = {"dataset": job.dataset, "index": job.index}
                return write([preview_json(place, fetcher.sample(job.index), fetcher.pipeline, job.preview)])
