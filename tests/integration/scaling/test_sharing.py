from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchwire import DataError, RemoteLoader, SettingsError
from batchwire_server import serve_locally
from tests.support import assert_same, get_json, http, wait_until
from tests.support.contract import Contract
from tests.support.scaling import assert_same_epoch, epoch, server


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("loads") / "indices"


@pytest.fixture(scope="module")
def url(log):
    with server("--workers", 3, "--share-mb", 2, LOADS=str(log)) as running:
        yield running.url


@pytest.fixture
def loads(url, log):
    """How often each sample has been loaded in this test."""
    # What an earlier test's loader had read ahead may still be in a worker.
    wait_until(lambda: not any(map(get_json(url, "/v1/server").get, ("streams", "workers_busy"))))
    log.write_text("")
    return lambda: Counter(map(int, log.read_text().split()))


def first_epoch(url, dataset, **settings):
    """Over HTTP alone, since a loader would also read a little of the next epoch."""
    with http(url) as client:
        body = {"dataset": dataset, **settings}
        return client.post("/v1/sessions", json=body, headers={"Accept": "application/msgpack"}).content


def test_jobs_at_the_same_time_load_each_sample_once(url, loads):
    with ThreadPoolExecutor(4) as jobs:
        streams = list(jobs.map(lambda job: first_epoch(url, "slow", seed=11, stop=60, id=f"job{job}"), range(4)))
    assert set(loads().values()) == {1}
    assert len(loads()) == 60 * 8
    assert len({stream[stream.index(b"\xa5batch") :] for stream in streams}) == 1
    with http(url) as client:
        assert sum(client.get(f"/v1/sessions/job{job}").json()["totals"]["shared"] for job in range(4)) == 3 * 60


def test_a_job_with_more_ranks_shares_too(url, plain, loads):
    first_epoch(url, "tokens", seed=12, encodings=["mask", "narrow"])
    first_epoch(url, "tokens", seed=12, encodings=["mask", "narrow"], rank=1, world_size=3)
    assert set(loads().values()) == {1}
    settings = {"seed": 12, "rank": 1, "world_size": 3}
    assert_same_epoch(epoch(url, "tokens", **settings), epoch(plain, "tokens", **settings))


@pytest.mark.parametrize("other", [{"seed": 14}, {"cursor": {"epoch": 1}}, {"encodings": ["mask"]}, {"batch_size": 9}])
def test_other_seeds_encodings_and_samples_are_not_shared(url, other):
    first_epoch(url, "sized", seed=13, shuffle=False)
    first_epoch(url, "sized", **{"seed": 13, "shuffle": False, "id": "other", **other})
    with http(url) as client:
        assert client.get("/v1/sessions/other").json()["totals"]["shared"] == 0


def test_shortened_and_failed_batches_are_not_kept(url, loads):
    for _ in range(2):
        first_epoch(url, "dirty", seed=15, shuffle=False, stop=2)
    assert loads() == {index: 2 if index < 8 else 1 for index in range(16)}
    for _ in range(2):
        with RemoteLoader(url, "broken", seed=15, shuffle=False) as loader, pytest.raises(DataError):
            loader.peek(12)
    assert loads()[100] == 2


def test_a_job_behind_the_cache_gets_its_batches_again_and_holds_nobody_up(url, plain):
    expected = epoch(plain, "pictures", seed=16)  # Over twice what the cache holds.
    with RemoteLoader(url, "pictures", seed=16, prefetch=1) as stalled:
        batches = iter(stalled)
        first = next(batches)
        for _ in range(2):
            assert_same_epoch(epoch(url, "pictures", seed=16), expected)
        assert_same([first, *batches], [batch for batch, _ in expected])


def test_the_cache_is_part_of_the_memory_budget():
    with pytest.raises(SettingsError, match="half of memory_mb"), serve_locally([1], share_mb=600, memory_mb=1000):
        pass


class TestSharing(Contract):
    pass
