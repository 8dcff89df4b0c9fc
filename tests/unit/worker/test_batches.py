"""What a worker is left with after a job."""

import gc
import weakref

import pytest

from batchwire.errors import DataError
from batchwire_server import Pipeline
from batchwire_server.ipc.jobs import MakeBatches
from batchwire_server.ipc.slots import Inline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.plan import Draws
from batchwire_server.worker.batches import make_batches
from tests.support.apps.inspected import Made


def broken(index):
    raise ValueError("this sample is broken")


def recall():
    raise DataError("Nobody wants this job any more.")


@pytest.mark.parametrize("between_samples", [lambda: None, recall], ids=["failed", "recalled"])
def test_an_error_keeps_nothing_of_its_job_alive(between_samples):
    """An idle worker never collects garbage, and would keep the job's samples and every slot that it had mapped."""
    fetcher, output = Fetcher("data", Pipeline(Made(2, broken))), Inline()
    fetcher.between_samples, alive = between_samples, weakref.ref(output)
    job = MakeBatches(dataset="data", seed=0, epoch=0, batches=[Draws(0, 0, 2, [0, 1])])
    gc.disable()
    try:
        result = make_batches(fetcher, None, job, output.write, 2**20)
        del output
        assert isinstance(result.error, DataError)
        assert alive() is None
    finally:
        gc.enable()
