"""The part of a worker that takes a lane's jobs."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial

from batchwire.errors import BatchwireError, DataError, SettingsError
from batchwire.wire.fingerprints import differ
from batchwire_server.forking import Forked
from batchwire_server.ipc.lane_jobs import LaneJob, LaneResult, OpenLane
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES, user_traceback
from batchwire_server.worker.batches import Write
from batchwire_server.worker.lanes.lane import Lane
from batchwire_server.worker.lanes.trial import Trial, content_of


class LaneHost:
    """The lane of a worker that has run no other job."""

    def __init__(self, pipelines: Mapping[str, Pipeline], max_bytes: int) -> None:
        self._pipelines, self._max_bytes = pipelines, max_bytes
        self._lane: Lane | None = None

    def run(self, job: LaneJob, write: Write) -> LaneResult:
        try:
            if isinstance(job, OpenLane):
                return self._open(job)
            assert self._lane is not None
            return self._lane.run(job, write)
        except BatchwireError as error:
            return LaneResult(error=error)
        except USER_FAILURES as error:
            return LaneResult(error=DataError(f"A lane failed.\n\nIn the worker:\n{user_traceback(error)}"))

    def _open(self, job: OpenLane) -> LaneResult:
        spec = job.spec
        pipeline = self._pipelines[spec.dataset]
        pipeline = pipeline if spec.part is None else pipeline.dataset.parts[spec.part]
        if not job.is_checked and spec.facts.content:
            with closing(Forked(partial(Trial, spec.name, pipeline))) as trial:
                trial.call("first")
                if differ(content_of(trial.answer()), spec.facts.content):
                    raise SettingsError(
                        f"A new lane has other first samples of {spec.name!r} than the server began with. Restore "
                        "the data and the code, or restart the server."
                    )
        self._lane = Lane(pipeline, spec, job.lane, self._max_bytes)
        return LaneResult()
