"""Past each stated limit comes a refusal that names it, and a trainer that is mid-epoch carries on."""

import json
import socket
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler

from batchwire import LimitError, RemoteLoader, UnavailableError
from batchwire.wire.settings import pack_numbers
from tests.support import Server, http, wait_until
from tests.support.apps.deployed import assert_rest_of_large, targets
from tests.support.raw_http import MSGPACK, raw_request

MB = 2**20
LIMITS = {
    "max_request_mb": 16,
    "max_batch_size": 20_000,
    "max_batch_mb": 8,
    "max_draws": 50_000,
    "max_sessions": 12,
    "memory_mb": 64,
}


@pytest.fixture(scope="module")
def server():
    env = {f"BATCHWIRE_{name.upper()}": str(value) for name, value in LIMITS.items()}
    with Server(*targets("numbers", "many", "large", "tokens"), "--workers", 2, env=env) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def client(server):
    with http(server.url) as client:
        yield client
        for session in client.get("/v1/sessions").json():
            client.delete(f"/v1/sessions/{session['id']}")
        wait_until(lambda: not client.get("/v1/server").json()["streams"], what="the streams to end")


@pytest.fixture
def carry_on(server, client):
    """A trainer whose stream stays open through the test. Calling it takes the rest of the epoch."""
    with RemoteLoader(server.url, "large", prefetch=1, retry_for=0) as loader:
        batches = iter(loader)
        next(batches)
        yield lambda: assert_rest_of_large(batches, 1)


def assert_refused(response, status, limit):
    assert response.status_code == status, response.text
    assert limit in response.json()["message"]
    assert response.json()["code"] == {413: "limit", 503: "unavailable"}[status]
    assert ("retry-after" in response.headers) == (status == 503)


def answer(connection):
    """The status and the message that come back on a raw connection."""
    with connection.makefile("rb") as file:
        status = int(file.readline().split()[1])
        headers = dict(line.lower().split(b": ", 1) for line in iter(file.readline, b"\r\n"))
        return status, json.loads(file.read(int(headers[b"content-length"])))["message"]


def weighted(seed):
    """8 MB of weights for `many`."""
    weights = torch.rand(1_000_000, generator=torch.Generator().manual_seed(seed))
    return {"dataset": "many", "sampler": {"kind": "weighted", "weights": pack_numbers(weights, "<f8")}}


def test_request_size(server, client, carry_on):
    with raw_request(server.port, "POST", "/v1/sessions", headers={"Content-Length": 2**40}) as connection:
        status, message = answer(connection)  # With none of the body sent.
    assert status == 413 and "max_request_mb=16" in message
    undeclared = (b" " * MB for _ in range(40))
    assert_refused(client.post("/v1/sessions", content=undeclared), 413, "max_request_mb=16")
    with pytest.raises(LimitError, match="max_request_mb=16"):
        len(RemoteLoader(server.url, "many", sampler=WeightedRandomSampler(torch.ones(4_000_000), 9), retry_for=0))
    carry_on()


def test_header_size(server, carry_on):
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        with suppress(ConnectionError):
            connection.sendall(b"GET /healthz HTTP/1.1\r\n" + b"X-Padding: 0123456789\r\n" * 100_000)
        status, message = answer(connection)
    assert status == 431 and "1 MB" in message
    carry_on()


def test_requests_being_read_together(server, client, carry_on):
    stalled = {"Content-Length": 15 * MB, "Expect": "100-continue"}
    with raw_request(server.port, "POST", "/v1/sessions", headers=stalled) as connection:
        assert connection.recv(12) == b"HTTP/1.1 100"
        assert_refused(client.post("/v1/sessions", json=weighted(0)), 503, "memory_mb=64")
        assert client.post("/v1/sessions", json={"dataset": "numbers"}).is_success
        carry_on()
    wait_until(lambda: client.post("/v1/sessions", json=weighted(0)).is_success, what="room for the request")


def test_batch_size(server, client, carry_on):
    assert client.get("/v1/datasets/numbers/batches/0?batch_size=20000").is_success
    assert_refused(client.get("/v1/datasets/numbers/batches/0?batch_size=20001"), 413, "max_batch_size=20,000")
    with pytest.raises(LimitError, match="max_batch_size=20,000"):
        next(iter(RemoteLoader(server.url, "many", batch_size=10**9)))
    sampler = RandomSampler(range(200), replacement=True, num_samples=50_000)
    with pytest.raises(LimitError, match="max_batch_size=20,000"):
        next(iter(RemoteLoader(server.url, "tokens", max_tokens=2**40, sampler=sampler)))
    carry_on()


def test_batch_bytes(server, client, carry_on):
    assert client.get("/v1/datasets/large/batches/0?batch_size=31", headers=MSGPACK).is_success
    assert_refused(client.get("/v1/datasets/large/batches/0?batch_size=33", headers=MSGPACK), 413, "max_batch_mb")
    with pytest.raises(LimitError, match="max_batch_mb"):
        next(iter(RemoteLoader(server.url, "large", batch_size=33)))
    carry_on()


@pytest.mark.parametrize("by_length", [{"bucket": True}, {"max_tokens": 64}])
def test_drawn_samples(server, client, carry_on, by_length):
    endless = {"kind": "random", "replacement": True, "num_samples": 2**50}
    for body in ({"dataset": "tokens", "sampler": endless}, {"dataset": "many"}):
        assert_refused(client.post("/v1/sessions", json={**body, **by_length}), 413, "max_draws=50,000")
    with pytest.raises(LimitError, match="max_draws=50,000"):
        len(RemoteLoader(server.url, "many", **by_length))
    # An order that is computed as it is read takes no memory, so it has no limit.
    assert client.post("/v1/sessions", json={"dataset": "tokens", "sampler": endless}).json()["steps"] == 2**47
    carry_on()


def test_sessions(server, client, carry_on):
    opened = [client.post("/v1/sessions", json={"dataset": "numbers"}).json()["id"] for _ in range(11)]
    assert_refused(client.post("/v1/sessions", json={"dataset": "numbers"}), 503, "max_sessions=12")
    with pytest.raises(UnavailableError, match="max_sessions=12"):
        next(iter(RemoteLoader(server.url, "numbers", retry_for=0)))
    assert client.post("/v1/sessions", json={"dataset": "numbers", "id": opened[0]}).is_success
    carry_on()
    client.delete(f"/v1/sessions/{opened[0]}")
    assert client.post("/v1/sessions", json={"dataset": "numbers"}).is_success


@contextmanager
def stalled_streams(server, bodies):
    with ExitStack() as stack:
        for body in bodies:
            connection = stack.enter_context(raw_request(server.port, "POST", "/v1/sessions", body, MSGPACK))
            assert connection.recv(12) == b"HTTP/1.1 200"
        yield


def test_streams(server, client, carry_on):
    with stalled_streams(server, [{"dataset": "large", "batch_size": 1}] * 11):
        wait_until(lambda: client.get("/v1/server").json()["streams"] == 12)  # Each counts only after its status.
        refused = client.post("/v1/sessions", json={"dataset": "numbers"}, headers=MSGPACK)
        assert_refused(refused, 503, "max_sessions=12")
        carry_on()


def test_full_buffers_refuse_nobody(server, client, carry_on):
    with stalled_streams(server, [{"dataset": "large", "batch_size": 31, "seed": seed} for seed in range(10)]):
        wait_until(lambda: client.get("/v1/server").json()["buffered_bytes"] > 48 * MB, what="the buffers to fill")
        assert client.get("/v1/datasets/large/batches/0?batch_size=31", headers=MSGPACK).is_success
        carry_on()
        assert client.get("/v1/server").json()["buffered_bytes"] <= 64 * MB


def test_held_samplers(client, carry_on):
    answers = [client.post("/v1/sessions", json=weighted(seed)) for seed in range(9)]
    assert answers[0].is_success
    assert_refused(answers[-1], 503, "memory_mb=64")
    carry_on()


def test_ranks_with_one_sampler_hold_it_once_and_none_of_their_requests(server, client):
    body, process = weighted(0), psutil.Process(server.process.pid)
    ranks = [{**body, "id": f"rank-{rank}", "rank": rank, "world_size": 11} for rank in range(11)]
    for rank in ranks:
        rank["sampler"].update(replacement=True, num_samples=2**40)
    with stalled_streams(server, ranks[:3]):
        before = process.memory_info().rss
        with stalled_streams(server, ranks[3:]):
            assert process.memory_info().rss - before < 80 * MB  # Eight bodies, raw and parsed, are 170 MB.


def test_a_refusal_quotes_only_so_much_of_a_request(client):
    response = client.post("/v1/sessions", json={"dataset": "x" * 4 * MB})
    assert response.status_code == 404 and len(response.content) < 40_000
    assert "This server has: numbers" in response.json()["message"]
