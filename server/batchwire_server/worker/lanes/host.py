"""The part of a worker that takes a lane's jobs."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial

from batchwire.errors import BatchwireError, DataError, SettingsError
from batchwire.wire.fingerprints import differ
from batchwire_server.forking import Forked
from batchwire_server.ipc.lane_jobs import LaneJob, LaneResult, OpenLane
from batchwire_server.ipc.slots import Inline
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
        self._child: Forked | None = None

    def run(self, job: LaneJob, write: Write) -> LaneResult:
        try:
            if isinstance(job, OpenLane) and job.forks:
                self._fork()
                job = replace(job, forks=False)
            if self._child is not None:
                return self._relay(self._child, job, write)
            if isinstance(job, OpenLane):
                return self._open(job)
            assert self._lane is not None
            return self._lane.run(job, write)
        except BatchwireError as error:
            return LaneResult(error=error)
        except USER_FAILURES as error:
            return LaneResult(error=DataError(f"A lane failed.\n\nIn the worker:\n{user_traceback(error)}"))

    def run_inline(self, job: LaneJob) -> tuple[LaneResult, bytearray]:
        output = Inline()
        return self.run(job, output.write), output.data

    def _fork(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = Forked(partial(LaneHost, self._pipelines, self._max_bytes))

    @staticmethod
    def _relay(child: Forked, job: LaneJob, write: Write) -> LaneResult:
        child.call("run_inline", job)
        if (answer := child.answer()) is None:
            os._exit(1)  # The server knows what to do about a worker's death.
        result: LaneResult = answer[0]
        write([answer[1]])
        return result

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
