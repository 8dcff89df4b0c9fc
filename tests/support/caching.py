"""A worker with `cache=True` in the test's own process."""

from batchwire.errors import BatchwireError
from batchwire.wire.frames import ENCODINGS
from batchwire_server.caching.store import SampleStore
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc import jobs
from batchwire_server.ipc.slots import Inline
from batchwire_server.sampling.plan import Draws
from batchwire_server.worker.runner import Runner
from batchwire_server.worker.trials.caches import open_caches


class Worker:
    def __init__(self, pipeline, cache_dir):
        open_caches("data", pipeline, cache_dir, "")
        self.pipeline, self.runner = pipeline, Runner({"data": pipeline}, ServerSettings())

    @property
    def store(self) -> SampleStore:
        return self.pipeline.dataset.sample_cache[0].store

    def run(self, job, output=None):
        result = self.runner.run(job, (output or Inline()).write)
        if isinstance(error := getattr(result, "error", result), BatchwireError):
            raise error
        return result

    def describe(self):
        return self.run(jobs.Describe("data", probe=True))

    def job(self, indices, epoch=0):
        draws = Draws(step=0, position=indices[0], consumed=len(indices), indices=list(indices), repeated=0)
        return jobs.MakeBatches(dataset="data", seed=0, epoch=epoch, batches=[draws], encodings=tuple(ENCODINGS))

    def epoch(self, epoch=0, batch_size=4):
        """The bytes of each batch, in order."""
        frames, every = [], range(len(self.pipeline.dataset))
        for start in every[::batch_size]:
            self.run(self.job(every[start : start + batch_size], epoch), output := Inline())
            frames.append(bytes(output.data))
        return frames
