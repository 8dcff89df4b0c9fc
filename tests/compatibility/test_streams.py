"""Today's server answers a request with the release's bytes, fingerprint and probe digests.

A running client compares the last two when it reconnects or meets a replica, and checkpoints hold the fingerprint.
"""

import re

import msgpack
import pytest

from tests.support import http
from tests.support.release.catalog import DATASETS, REPEATABLE

MSGPACK = {"Accept": "application/msgpack"}
REQUESTS = {
    "as served": {},
    "compact": {"encodings": ["narrow", "mask"], "seed": 11, "cursor": {"epoch": 3}},
    "one rank": {"encodings": ["mask"], "rank": 1, "world_size": 2, "start": 1},
}


def frames(body):
    """Each frame's header and bytes, without the heartbeats."""
    unpacker = msgpack.Unpacker(unicode_errors="surrogatepass", max_buffer_size=len(body))
    unpacker.feed(body)
    found, start = [], 0
    for header in unpacker:
        for _ in header.get("arrays", ()):
            unpacker.skip()
        if header["type"] != "heartbeat":
            found.append((header, body[start : unpacker.tell()]))
        start = unpacker.tell()
    assert start == len(body)
    return found


@pytest.fixture(scope="module")
def clients(released, today):
    with http(released.url) as old, http(today.url) as new:
        yield old, new


def stream(client, dataset, **request):
    answer = client.post("/v1/sessions", json={"dataset": dataset, **request}, headers=MSGPACK)
    return frames(answer.raise_for_status().content)


@pytest.mark.parametrize("name", [*DATASETS, "demo"])
def test_the_fingerprint_and_the_probe_digests(clients, name):
    expected, got = (stream(client, name, stop=0)[0][0] for client in clients)
    assert got["cursor"]["fingerprint"] == expected["cursor"]["fingerprint"]
    assert got["probe"].items() >= expected["probe"].items()  # A client compares the entries that both have.
    assert expected["probe"]


@pytest.mark.parametrize("name", REPEATABLE)
@pytest.mark.parametrize("label", REQUESTS)
def test_the_frames_of_a_stream(clients, name, label):
    expected, got = (stream(client, name, **REQUESTS[label]) for client in clients)
    for key in ("cursor", "steps", "epoch_steps"):
        assert got[0][0][key] == expected[0][0][key]
    assert len(expected) > 2
    assert [header for header, _ in got[1:-1]] == [header for header, _ in expected[1:-1]]
    assert [
        header["step"] for (header, raw), (_, due) in zip(got[1:-1], expected[1:-1], strict=True) if raw != due
    ] == []
    for key in ("type", "step", "code"):  # Of `end`, or of `error`, whose message may be reworded.
        assert got[-1][0].get(key) == expected[-1][0].get(key)


def test_a_kept_session_and_a_single_batch(clients):
    def read(client):
        session = client.post("/v1/sessions", json={"dataset": "tokens", "max_tokens": 80}).json()["id"]
        epoch = client.get(f"/v1/sessions/{session}/epochs/2?start=1&stop=4&encodings=narrow").content
        single = client.get("/v1/datasets/augmented/batches/1?batch_size=3&epoch=2", headers=MSGPACK).content
        return frames(epoch)[1:-1], frames(single), client.delete(f"/v1/sessions/{session}").status_code

    expected, got = map(read, clients)
    assert got == expected
    assert len(expected[0]) == 3


def test_the_datasets_use_every_container_and_encoding_that_the_release_documents(clients, released):
    def nodes(tree):
        if isinstance(tree, dict):
            yield tree["t"]
            yield from nodes([tree.get("k"), tree.get("v")])
        elif isinstance(tree, list):
            for item in tree:
                yield from nodes(item)

    def column(title, number):
        table = (released.code.root / "docs/protocol.md").read_text("utf-8").partition(title)[2].partition("\n\n")[0]
        return {name for row in table.splitlines()[2:] for name in re.findall(r"`(.+?)`", row.split("|")[number])}

    names = ("nested", "encodings", "mappings")
    headers = [stream(clients[0], name, stop=1, **REQUESTS["compact"])[1][0] for name in names]
    assert {node for header in headers for node in nodes(header["tree"])} == column("| `t` |", 1)
    assert {array[3] for header in headers for array in header["arrays"]} == {"raw", *column("| in `encodings` |", 2)}
