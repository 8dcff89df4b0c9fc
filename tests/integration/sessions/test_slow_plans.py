"""Plans that load every sample: they outlast `batch_timeout`, tell how far they are, and end when nobody waits."""

import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import WeightedRandomSampler

from batchwire import DataError, RemoteLoader
from batchwire.wire.settings import SamplerSpec, pack_numbers
from batchwire_server.sampling.samplers import build_order, checked_sampler
from tests.support import Server, wait_until
from tests.support.files import write
from tests.support.raw_http import MSGPACK, raw_request

APP = """
import os
import time
from pathlib import Path
from batchwire_server import PadCollate, Pipeline

class Slow:
    def __init__(self, size):
        self.size = size
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        while index == self.size - 1 and Path("hold").exists():
            time.sleep(0.02)
        if Path("slow").exists():
            time.sleep(0.03)
            with open("loads", "a") as file:
                file.write(".")
        return {"input_ids": [1] * (1 + index % 7)}

class Shortest:
    def __init__(self, dataset):
        self.dataset = dataset
    def __iter__(self):
        if Path("deadly").exists():
            os._exit(3)
        return iter(sorted(range(len(self.dataset)), key=lambda index: len(self.dataset[index]["input_ids"])))

few, fewer, many = (Pipeline(Slow(size), collate_fn=PadCollate()) for size in (260, 100, 10**6))
ranked = Pipeline(data := Slow(200), collate_fn=PadCollate(), samplers={"shortest": Shortest(data)})
numbers = Pipeline(range(100_000), collate_fn=len)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("slow"), "app.py", APP)
    targets = (f"app.py:{name}" for name in ("few", "fewer", "many", "ranked", "numbers"))
    with Server(*targets, "--workers", 2, "--batch-timeout", 5, "--cache-dir", "cache", cwd=folder) as server:
        (folder / "loads").touch()
        (folder / "slow").touch()
        yield server
        assert "Traceback" not in server.output


def loads(server):
    return (server.cwd / "loads").stat().st_size


def are_loads_over(server):
    before = loads(server)
    time.sleep(0.3)
    return loads(server) == before


def test_measuring_outlasts_the_time_out_and_shows_its_progress(server, caplog):
    with (
        caplog.at_level(logging.INFO, "batchwire"),
        RemoteLoader(server.url, "few", batch_size=4, bucket=True) as loader,
    ):
        assert len(loader) == 65
    for log in (caplog.text, server.output):
        assert re.search(r"few: Measuring lengths: \d+ of 260 samples", log)


ADAPTED = {"strict": False, "cursor": {"step": 1, "sampler": "sequential(size=1000000)"}}
REQUESTS = {
    "stream": ("POST", "/v1/sessions", {"dataset": "many", "bucket": True}, MSGPACK),
    "session": ("POST", "/v1/sessions", {"dataset": "many", "max_tokens": 99}),
    "adapted": ("POST", "/v1/sessions", {"dataset": "many", "bucket": True, **ADAPTED}, MSGPACK),
    "batch": ("GET", "/v1/datasets/many/batches/0?bucket=true"),
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_measuring_stops_when_its_client_leaves(server, kind):
    before = loads(server)
    with raw_request(server.port, *REQUESTS[kind]):
        wait_until(lambda: loads(server) > before + 10, what="the measuring to begin")
    wait_until(lambda: are_loads_over(server), what="the measuring to stop")
    assert server.output.count("many: measuring 1,000,000 samples") == 1  # Each goes on from the one before.


def test_replicas_show_their_progress_too(server, caplog):
    urls = [server.url, server.url.replace("127.0.0.1", "localhost")]
    caplog.set_level(logging.INFO, "batchwire")
    (hold := server.cwd / "hold").touch()
    with RemoteLoader(urls, "fewer", bucket=True) as loader, ThreadPoolExecutor() as threads:
        length = threads.submit(len, loader)
        try:
            wait_until(lambda: f"fewer at {server.url}: Measuring lengths" in caplog.text)
        finally:
            hold.unlink()
        assert length.result() == 100


def test_a_sampler_that_loads_every_sample_outlasts_the_time_out_and_shows_its_progress(server, caplog):
    with caplog.at_level(logging.INFO, "batchwire"), RemoteLoader(server.url, "ranked", sampler="shortest") as loader:
        batches = iter(loader)
        assert [next(batches) and loader.last.indices for _ in range(3)] == [[0], [7], [14]]
    assert re.search(r"ranked: Running the sampler: \d+ samples loaded", caplog.text)
    wait_until(lambda: are_loads_over(server))

    before = loads(server)
    with raw_request(server.port, "POST", "/v1/sessions", {"dataset": "ranked", "sampler": "shortest", "seed": 1}):
        wait_until(lambda: loads(server) > before + 3, what="the sampler to begin")
    wait_until(lambda: are_loads_over(server) and len(server.workers()) == 2, what="its worker to end")
    assert loads(server) < before + 200

    (server.cwd / "deadly").touch()
    with pytest.raises(DataError, match="3 workers in a row were lost on the sampler of 'ranked'"):
        len(RemoteLoader(server.url, "ranked", sampler="shortest", seed=2))


def test_large_batches_from_many_weights_come_in_the_frozen_order(server):
    weights = np.random.default_rng(0).random(100_000)
    sampler = WeightedRandomSampler(weights, 300_000)
    with RemoteLoader(server.url, "numbers", sampler=sampler, batch_size=70_000, seed=3) as loader:
        batches = [(size, loader.last.indices) for size in loader]
    spec = SamplerSpec(kind="weighted", weights=pack_numbers(weights, "<f8"), num_samples=300_000, replacement=True)
    expected = build_order(checked_sampler(spec, 100_000), 3, 0).at(np.arange(300_000))
    assert [size for size, _ in batches] == [70_000] * 4 + [20_000]
    assert [index for _, indices in batches for index in indices] == expected.tolist()
