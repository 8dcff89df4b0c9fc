"""The measure of a worker's growth, which counts only what a replacement would give back."""

import mmap
import sys

import pytest

from batchwire_server.worker import attendant
from batchwire_server.worker.attendant import Growth

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
MB = 2**20


@pytest.fixture(autouse=True)
def every_job(monkeypatch):
    monkeypatch.setattr(attendant, "_LOOK_SECONDS", 0)
    attendant._give_back_garbage()  # That of earlier tests would make up for the growth.


def filled(size, file=-1, flags=mmap.MAP_PRIVATE):
    memory = mmap.mmap(file, size, flags)
    memory[:: mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)
    return memory


def test_only_memory_of_its_own_that_later_jobs_keep_is_growth(tmp_path):
    growth, unlimited = Growth(20 * MB), Growth(0)
    with filled(40 * MB), (tmp_path / "data").open("w+b") as file:
        assert growth.excess("train", 0) == 0  # As a model that is loaded on first use.
        file.truncate(40 * MB)
        with filled(40 * MB, file.fileno(), mmap.MAP_SHARED), filled(40 * MB, flags=mmap.MAP_SHARED):
            assert growth.excess("train", 0) == 0
        assert unlimited.excess("train", 0) == 0
        with filled(40 * MB):
            assert growth.excess("train", held=40 * MB) == 0
            assert growth.excess("train", 0) == pytest.approx(40 * MB, rel=0.25)
            assert unlimited.excess("train", 0) == 0
