"""Sessions and streams that nobody tends end by themselves, and a trainer that returns loses nothing."""

import pytest

from tests.support import http, wait_until
from tests.support.faults import FaultyServer, indices_of, warnings_logged


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ("--workers", 1, "--session-timeout", 1)
    with FaultyServer(tmp_path_factory.mktemp("faults"), "plain gated megabytes", *options) as server:
        yield server


@pytest.fixture
def client(server):
    with http(server.url) as client:
        yield client


def sessions(client, dataset):
    return [one for one in client.get("/v1/sessions").json() if one["dataset"] == dataset]


def test_an_abandoned_session_expires_though_it_is_looked_at(client):
    path = f"/v1/sessions/{client.post('/v1/sessions', json={'dataset': 'plain'}).json()['id']}"
    wait_until(lambda: client.get(path).status_code == 404)
    assert "may have expired" in client.get(f"{path}/epochs/0").json()["message"]


def test_a_session_that_expires_between_epochs_goes_unnoticed(server, client, caplog):
    with server.loader("plain", batch_size=8, retry_for=0) as loader:
        assert indices_of(loader) == list(range(200))
        wait_until(lambda: not sessions(client, "plain"))
        assert loader.stats().batches == 25
        assert indices_of(loader) == list(range(200))
        assert loader.last.epoch == 1
    assert warnings_logged(caplog) == []


def test_a_session_that_waits_for_a_worker_does_not_expire(server, client):
    with client.stream(
        "POST", "/v1/sessions", json={"dataset": "gated", "id": "busy"}, headers={"accept": "application/msgpack"}
    ) as answer:
        client.post("/v1/sessions", json={"dataset": "gated", "id": "later"}).raise_for_status()
        wait_until(lambda: client.get("/v1/sessions/later").status_code == 404)
        assert [one["id"] for one in sessions(client, "gated")] == ["busy"]
        (server.folder / "gate").touch()
        answer.read()


def test_a_trainer_that_pauses_for_too_long_loses_its_stream_and_then_goes_on(server, client, caplog):
    with server.loader("megabytes", batch_size=2, prefetch=1) as loader:
        loop = iter(loader)
        firsts = [int(next(loop)[0, 0])]
        wait_until(lambda: not sessions(client, "megabytes"), what="the stalled stream and its session to end")
        firsts += [int(next(loop)[0, 0]) for _ in range(30)]
        assert len(sessions(client, "megabytes")) == 1
    assert firsts == list(range(0, 62, 2))
    assert warnings_logged(caplog) == []
