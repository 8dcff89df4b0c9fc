"""A deployment is upgraded or rolled back, one server at a time, under trainers of either version."""

from contextlib import closing

import pytest

from tests.support import free_port, http
from tests.support.release.catalog import REPEATABLE
from tests.support.release.programs import training
from tests.support.release.servers import assert_runs

SOUND = [name for name in REPEATABLE if name not in ("broken", "unsendable")]


def test_a_server_is_upgraded_and_rolled_back_in_mid_epoch(released, today, data, tmp_path):
    # The servers share a cache, as they would on one machine. The pauses are further apart than a socket buffers.
    targets = [data / name for name in ("large.py:long", "origin.py:origin", "reviews.csv")]
    flags = ["--text", "body", "--workers", 1, "--cache-dir", tmp_path, "--port", port := free_port()]
    url, pauses = f"http://127.0.0.1:{port}", (1, 24)
    batches, state, _ = released.python.call(training.with_pauses, released.url, "long", ())
    from_cache = []

    with (
        closing(released.python.steps(training.with_pauses, url, "long", pauses)) as old_trainer,
        closing(today.python.steps(training.with_pauses, url, "long", pauses)) as new_trainer,
    ):
        for version in (released, today, released):
            with version.code.server(*targets, *flags):
                assert_runs(version.code, url)
                from_cache.append(released.python.call(training.first_steps, url, ["reviews"], {}))
                results = [next(old_trainer), next(new_trainer)]
        assert results == [(batches, state, len(pauses))] * 2
        assert [*old_trainer, *new_trainer] == []
    assert from_cache == from_cache[:1] * 3


@pytest.fixture(scope="module")
def from_one_server(released):
    return released.python.call(training.through_replicas, released.url, SOUND)


@pytest.mark.parametrize("client", ["released", "today"])
def test_a_released_server_and_todays_are_replicas(request, client, released, today, from_one_server):
    def batches_sent(url):
        with http(url) as server:
            lines = server.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("batchwire_batches"))

    urls = [released.url, today.url]
    before = [batches_sent(url) for url in urls]
    python = request.getfixturevalue(client).python
    assert python.call(training.through_replicas, urls, SOUND) == from_one_server
    assert all(batches_sent(url) > count for url, count in zip(urls, before, strict=True))
