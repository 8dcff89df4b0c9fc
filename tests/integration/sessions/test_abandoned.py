"""Trainers that go without a word cost the server nothing for long."""

import re
import socket
import struct
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import Server, get_json, http, wait_until
from tests.support.apps.deployed import targets
from tests.support.raw_http import MSGPACK, raw_request


@pytest.fixture(scope="module")
def server():
    with Server(*targets("large", "tokens"), "--workers", 2, "--session-timeout", 1, "--read-ahead-mb", 4) as server:
        yield server


def abandon(server, numbers):
    """In turn: never streamed; closed before any answer; closed mid-stream; reset mid-stream; left half sent."""
    for number in numbers:
        way = number % 5
        body = {"dataset": "large" if number % 8 == 0 else "tokens", "id": f"gone-{number}", "seed": number}
        body.update(batch_size=4, sampler={"kind": "random", "replacement": True, "num_samples": 2**40})
        headers = {} if way == 0 else {**MSGPACK, "Content-Length": 9999} if way == 4 else MSGPACK
        with raw_request(server.port, "POST", "/v1/sessions", body, headers) as connection:
            if way in (0, 2, 3):
                assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
            if way in (2, 3):
                assert len(connection.recv(2000, socket.MSG_WAITALL))
            if way == 3:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def at_rest(server):
    """Waits until every session has expired, and its streams have ended."""
    with http(server.url) as client:
        wait_until(lambda: not client.get("/v1/sessions").json(), 60, "the sessions to expire")
        wait_until(lambda: not client.get("/v1/server").json()["streams"], 60, "the streams to end")


def descriptors(server):
    return sum(process.num_fds() for process in server.family())


def memory(server):
    """The HTTP process's MB, and the others'. A shared page counts once, and a library's not at all."""
    pages = [Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in server.family()]
    sizes = [sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text))) / 1024 for text in pages]
    return sizes[0], sum(sizes[1:])


@pytest.mark.skipif(sys.platform != "linux", reason="measures proportional set sizes")
def test_a_thousand_abandoned_sessions_leave_memory_and_descriptors_where_they_began(server, record_property):
    wait_until(lambda: len(server.workers()) == 2)
    at_rest(server)
    first_descriptors = descriptors(server)
    abandon(server, range(100))  # Allocators and caches grow on first use.
    at_rest(server)
    cold_memory = memory(server)
    abandon(server, range(100, 1250))  # The heap keeps the size of its peak: 7 MB, if these are all open at once.
    at_rest(server)
    first_memory = memory(server)
    abandon(server, range(1250, 2500))  # One in five never gets as far as a session.
    at_rest(server)
    wait_until(lambda: descriptors(server) <= first_descriptors, 60, "the descriptors to be closed")
    record_property("descriptors", (first_descriptors, descriptors(server)))
    last_memory = memory(server)
    record_property("megabytes", (first_memory, last_memory))
    assert 0 < last_memory[0] < first_memory[0] + 5
    assert last_memory[0] < cold_memory[0] + 12
    assert sum(get_json(server.url, "/v1/jobs")["states"].values()) <= 100  # All that is kept of them.
    # Workers know nothing of sessions, but each keeps the memory of its largest job so far.
    assert last_memory[1] < cold_memory[1] + 24
    assert "Traceback" not in server.output


def test_connections_that_fall_silent_are_closed(server):
    with ExitStack() as stack:
        address = "127.0.0.1", server.port
        mute, half_head, after_one = (stack.enter_context(socket.create_connection(address, 30)) for _ in range(3))
        half_head.sendall(b"GET /healthz HT")
        after_one.sendall(b"GET /healthz HTTP/1.1\r\n\r\nGET /heal")
        half_body = stack.enter_context(raw_request(server.port, "POST", "/v1/sessions", {}, {"Content-Length": 99}))
        said = []
        for connection in (mute, half_head, after_one, half_body):
            with connection.makefile("rb") as file:
                said.append(file.read())
    assert [text[9:12] for text in said] == [b"", b"", b"200", b"408"]
    assert b"session_timeout=1" in said[-1]
