"""Prometheus metrics, held against what trainers really received."""

import pytest
from prometheus_client.parser import text_string_to_metric_families
from torch.utils.data import RandomSampler

from batchwire import DataError, RemoteLoader
from tests.support import ROOT, http, wait_until
from tests.support.loading import serve_inspected


@pytest.fixture(scope="module")
def server():
    with serve_inspected("words augmented pictures skipping failing fatal slow", "--share-mb", 32) as server:
        yield server


def families(server):
    with http(server.url) as client:
        response = client.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    return list(text_string_to_metric_families(response.text))


def metric(server, name, **labels):
    samples = [sample for family in families(server) for sample in family.samples]
    (value,) = [one.value for one in samples if (one.name, one.labels) == (f"batchwire_{name}", labels)]
    return value


def test_counters_start_at_zero_and_match_what_a_trainer_got(server):
    names = ("batches_total", "samples_total", "sent_bytes_total")
    with http(server.url) as client:
        client.get("/v1/datasets/words/batches/0").raise_for_status()
        assert [metric(server, name, dataset="words") for name in names] == [0, 0, 0]
        session = client.post("/v1/sessions", json={"dataset": "words"}).json()["id"]
        stream = client.get(f"/v1/sessions/{session}/epochs/0").content
        assert metric(server, "sessions") == 1
        client.delete(f"/v1/sessions/{session}")
    batches, samples, size = (metric(server, name, dataset="words") for name in names)
    assert (batches, samples, metric(server, "sessions")) == (10, 60, 0)
    assert len(stream) - 1000 < size < len(stream)  # Less the start and end frames.
    assert metric(server, "worker_busy_seconds_total") > 0


def test_skips_errors_and_restarts_are_counted(server):
    with RemoteLoader(server.url, "skipping") as loader:
        loader.peek()
    assert metric(server, "skipped_samples_total", dataset="skipping") == 1
    for name in ("failing", "fatal"):
        with RemoteLoader(server.url, name) as loader, pytest.raises(DataError):
            loader.peek()
        assert metric(server, "stream_errors_total", dataset=name) == 1
    assert metric(server, "worker_restarts_total") == 3
    wait_until(lambda: metric(server, "workers") == metric(server, "workers_wanted") == 2)


def test_slow_workers_show_as_a_queue_and_a_wait(server):
    def waited(side):
        return metric(server, "wait_seconds_total", dataset="slow", waiting_for=side)

    with RemoteLoader(server.url, "slow", batch_size=4) as loader:
        for _ in loader:
            wait_until(lambda: metric(server, "workers_busy") == 2 and metric(server, "queued_jobs"))
            assert metric(server, "streams") == 1
            # Over one batch alone, a pause of the server as it sends could outweigh the workers' time.
            wait_until(lambda: waited("workers") > 2 * waited("trainer"))
            break


def test_a_stalled_trainer_shows_as_buffers_and_a_growing_wait(server):
    def waited():
        return metric(server, "wait_seconds_total", dataset="pictures", waiting_for="trainer")

    draws = RandomSampler(range(64), replacement=True, num_samples=400)
    with RemoteLoader(server.url, "pictures", batch_size=2, prefetch=1, sampler=draws, seed=0) as loader:
        for _ in loader:
            wait_until(lambda: waited() > 0.3)
            assert metric(server, "buffer_limit_bytes") > metric(server, "buffered_bytes") > 0
            break
    wait_until(
        lambda: metric(server, "buffered_bytes") == metric(server, "cache_bytes") + metric(server, "spare_bytes")
    )


def test_shared_work_is_counted(server):
    for _ in range(2):
        with RemoteLoader(server.url, "augmented", batch_size=10) as loader:
            loader.peek(2)
    assert metric(server, "shared_batches_total", dataset="augmented") == 1
    assert metric(server, "cache_bytes") > 0


def test_every_metric_is_explained_in_the_docs(server):
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = {one.name for family in families(server) for one in family.samples if one.name.startswith("batchwire_")}
    assert {name for name in names if f"`{name}`" not in manual} == set()
