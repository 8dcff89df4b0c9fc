"""Shards and mixes through real servers: the recorded orders and states, replicas, previews and commands."""

import json
from itertools import islice

import pytest

from batchwire import RemoteLoader
from batchwire.checkpoint import from_state
from tests.support import get_json, http, recording, running
from tests.support import recording_streams as streams
from tests.support.commands import invoke, run

CASES = recording.read("golden_streams.json")


@pytest.fixture(scope="module")
def servers():
    with running(streams.serve(), streams.serve("--workers", 3)) as both:
        yield both


@pytest.fixture
def url(servers):
    return servers[0].url


@pytest.mark.parametrize("title", CASES)
def test_an_order_is_as_it_was_recorded(url, title):
    assert streams.begun(url, CASES[title])[0] == CASES[title]["first"]


@pytest.mark.parametrize("title", CASES)
def test_a_saved_state_goes_on_as_it_did_on_a_server_with_other_workers(servers, title):
    assert streams.continued(servers[1].url, CASES[title]) == CASES[title]["rest"]


def test_a_packed_stream_holds_every_token_once(url):
    documents = []
    for rank in range(3):
        for batch in RemoteLoader(url, "rows", batch_size=2, shuffle=True, rank=rank, world_size=3):
            documents += batch["input_ids"].flatten().tolist()
    lines = [line for path in (recording.FOLDER / "shards").glob("*.jsonl") for line in path.read_text().splitlines()]
    expected = "".join(json.loads(line)["body"] for line in lines).encode()
    assert sorted(token for token in documents if token >= 32) == sorted(expected)


def test_a_preview_is_the_trainers_batch(url):
    (batch,) = islice(RemoteLoader(url, "whole", batch_size=5, shuffle=True, seed=3), 4, 5)
    shown = get_json(url, "/v1/datasets/whole/batches/4?batch_size=5&shuffle=true&seed=3")
    assert [field["values"] for field in shown["fields"].values()] == [batch.tolist()]
    assert (shown["steps"], shown["indices"]) == (None, [20, 21, 22, 23, 24])


def test_the_routes_say_what_a_stream_lacks(url):
    found = {one["name"]: (one["size"], one["streamed"], one["endless"]) for one in get_json(url, "/v1/datasets")}
    assert (found["lines"], found["mixed"]) == ((None, True, False), (None, True, True))
    assert "streamed" in get_json(url, "/v1/datasets/lines/stats")["missing"]["lengths"]
    with http(url) as client:
        for path, reason in (("samples/0", "have no index"), ("batches/12?batch_size=10", "ends at step 12")):
            answer = client.get(f"/v1/datasets/lines/{path}")
            assert (answer.status_code, reason in answer.text) == (404, True)
        answer = client.post("/v1/sessions", json={"dataset": "lines"}, headers={"accept": "application/msgpack"})
        assert b"Upgrade batchwire on the trainer" in answer.content


def test_a_step_before_the_cursor_is_not_streamed_and_is_shown_from_the_start(url):
    body = {"dataset": "lines", "batch_size": 16, "encodings": ["places"]}
    cursor = from_state(CASES["JSON Lines in order"]["state"]).to_dict()
    with http(url) as client:
        streamed = client.post(
            "/v1/sessions", json={**body, "cursor": cursor, "start": 1}, headers={"accept": "application/msgpack"}
        )
        session = client.post("/v1/sessions", json={**body, "cursor": cursor}).json()["id"]
        shown = client.get(f"/v1/datasets/lines/batches/1?session={session}")
    assert b"There is no step 1: a stream goes on from its cursor, at step 3." in streamed.content
    assert shown.json()["fields"] == get_json(url, "/v1/datasets/lines/batches/1?batch_size=16")["fields"]


def test_peek_and_bench_take_a_stream(url):
    assert "epoch 0, step 1: a dict of 4 samples" in invoke("peek", url, "lines", "--batch-size", 4, "--step", 1)
    assert json.loads(invoke("bench", url, "mixed", "--seconds", 0.1, "--json"))["batches"] > 0


def test_check_resumes_each_stream_on_a_second_load():
    report = run("check", recording.FOLDER / "streams.toml", "--batches", 6, "--batch-size", 4).stdout
    assert report.count("streamed; tried 6 batches (24 samples)") == 6
    assert report.count("3 of 3 batches came out the same") == 6
    assert "No faults found." in report


def test_a_loader_goes_on_from_another_replica(servers, caplog):
    options = {"batch_size": 4, "shuffle": True}
    with RemoteLoader([one.url for one in reversed(servers)], "mixed", prefetch=2, **options) as loader:
        batches = (batch.tolist() for batch in loader)
        seen = list(islice(batches, 5))
        servers[1].kill()
        while not caplog.records:  # What it had sent comes first.
            seen.append(next(batches))
        seen += islice(batches, 50)
    assert servers[1].url in caplog.text
    assert seen == [batch.tolist() for batch in islice(RemoteLoader(servers[0].url, "mixed", **options), len(seen))]
