"""`memory_mb` as a bound: on the metric, and on the real memory of a real server."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from batchwire import RemoteLoader
from tests.support import Server, get_json, http, wait_until
from tests.support.apps.crowded import SAMPLE_BYTES, sample, spiky_size
from tests.support.memory import MB, overhead, real_bytes, watched
from tests.support.raw_http import MSGPACK, open_stream, raw_request

MEMORY, WORKERS, BATCH = 64 * MB, 2, 48
BATCH_BYTES = BATCH * SAMPLE_BYTES


@pytest.fixture(scope="module")
def server():
    targets = [f"{name}=tests.support.apps.crowded:{name.title()}" for name in ("patterned", "spiky", "unrepeatable")]
    with Server(*targets, "--workers", WORKERS, "--memory-mb", MEMORY // MB) as server:
        get_json(server.url, "/v1/datasets/patterned/batches/0?limit=1")
        server.idle_bytes = real_bytes(server)
        yield server
        assert "Traceback" not in server.output


def in_lock_step(server, name, ranks, steps, check, apart=0.0, **options):
    """Returns how often the ranks had to reconnect."""
    barrier = threading.Barrier(ranks, timeout=120)

    def train(rank):
        time.sleep(rank * apart)
        with RemoteLoader(server.url, name, rank=rank, world_size=ranks, prefetch=1, **options) as loader:
            try:
                with closing(iter(loader)) as loop:
                    for step in range(steps):
                        check(next(loop).numpy(), step * ranks + rank)
                        barrier.wait()
            except BaseException:
                barrier.abort()
                raise
            return loader.stats().reconnects

    with ThreadPoolExecutor(ranks) as threads:
        return sum(threads.map(train, range(ranks)))


def uncounted_bytes(server):
    """The real memory that the metric leaves out, at a moment when no slot is written, cut or freed."""

    def reading():
        before, real, after = server.state(), real_bytes(server), server.state()
        is_still = before == after and not after["workers_busy"]
        return is_still and [real - server.idle_bytes - after["buffered_bytes"]]

    return wait_until(reading, what="the server to be still")[0]


def check_patterned(rows, number):
    assert all(np.array_equal(row, sample(index)) for index, row in enumerate(rows, number * len(rows)))


@pytest.mark.parametrize(("ranks", "steps", "apart"), [(16, 3, 0.1), (32, 1, 0)], ids=["staggered", "at once"])
def test_more_ranks_than_batches_fit_all_step_with_no_reconnection_beside_another_job(server, ranks, steps, apart):
    before = server.state()["taken_back"]
    with watched(server) as peak, ThreadPoolExecutor(1) as thread:
        other = thread.submit(in_lock_step, server, "patterned", 1, 30, check_patterned, batch_size=4, retry_for=0)
        options = {"batch_size": BATCH, "retry_for": 0}
        assert in_lock_step(server, "patterned", ranks, steps, check_patterned, apart, **options) == other.result() == 0
    assert BATCH_BYTES < peak.metric <= MEMORY
    assert peak.real <= MEMORY + overhead(WORKERS, BATCH_BYTES, ranks)
    assert server.state()["taken_back"] > before or not apart


def test_slots_do_not_keep_the_size_of_a_rare_large_batch_and_the_metric_tells_the_truth(server):
    with watched(server) as peak, RemoteLoader(server.url, "spiky", batch_size=1, prefetch=1, retry_for=0) as loader:
        for index, batch in zip(range(400), loader, strict=False):
            assert np.array_equal(batch[0].numpy(), sample(index, spiky_size(index)))
            if index % 100 == 99:
                assert uncounted_bytes(server) <= overhead(0, 0, 1)
    assert peak.metric <= MEMORY
    assert peak.real <= MEMORY + overhead(WORKERS, 30 * MB, 1)


def test_a_half_sent_batch_that_does_not_repeat_itself_is_sent_anew_and_never_spliced(server):
    with RemoteLoader(server.url, "unrepeatable", batch_size=50, prefetch=1) as paused:
        with pytest.warns(UserWarning, match="came out differently"):
            next(loop := iter(paused))
        for _ in range(2):
            # One batch waits in the loader, and the next is half sent.
            wait_until(lambda: max(one["step"] for one in get_json(server.url, "/v1/sessions")) == paused.last.step + 3)
            in_lock_step(server, "patterned", 1, 1, check_patterned, batch_size=2 * BATCH)  # Both do not fit.
            rows = next(loop).numpy()
            assert (rows.min(axis=1) == rows.max(axis=1)).all()
        loop.close()
        assert paused.stats().reconnects and paused.last.step == 2


def test_answers_that_nobody_reads_are_bounded_too(server):
    path = f"/v1/datasets/patterned/batches/0?batch_size={2 * BATCH}"
    with ExitStack() as stack, http(server.url) as client:
        sockets = [stack.enter_context(raw_request(server.port, "GET", path, None, MSGPACK)) for _ in range(8)]
        assert {one.recv(12) for one in sockets} == {b"HTTP/1.1 200", b"HTTP/1.1 503"}
        assert server.state()["buffered_bytes"] <= MEMORY
        wait_until(lambda: client.get(path, headers=MSGPACK).is_success, what="the unread answer to be cut")


def test_all_of_it_is_given_back(server):
    with ExitStack() as stack:
        for seed in range(12):
            stack.enter_context(open_stream(server, dataset="patterned", batch_size=BATCH, seed=seed))
        wait_until(lambda: server.state()["buffered_bytes"] > MEMORY / 2)
    wait_until(lambda: (now := server.state())["buffered_bytes"] == now["spare_bytes"] and not now["streams"])
