"""Connections that are cut or go silent, between a trainer and a server that are both well."""

import logging
import random
import signal
import socket
import threading
import time

import pytest
import torch

from batchwire import AuthError, LimitError, NotFoundError, ProtocolError, RemoteLoader, UnavailableError
from tests.support import assert_same, wait_until
from tests.support.faults import FaultyServer, indices_of, take_until_error, warnings_logged
from tests.support.proxy import http_answer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with FaultyServer(tmp_path_factory.mktemp("faults"), "plain tiny gated megabytes", "--workers", 2) as server:
        yield server


@pytest.fixture(scope="module")
def clean(server):
    with server.loader("plain", batch_size=4, shuffle=True) as loader:
        return [list(loader) for _ in range(2)]


def through(proxy, **options):
    return RemoteLoader(proxy.url, "plain", batch_size=4, shuffle=True, **options)


def test_a_stream_cut_at_any_byte_never_looks_like_a_finished_epoch(proxy):
    """The cut passes through the status line, the headers, chunk lengths, and every part of every kind of frame."""
    whole = list(torch.arange(6).split(3))
    outcomes = []
    for proxy.limit in range(10_000):
        loader, batches = RemoteLoader(proxy.url, "tiny", batch_size=3, retry_for=0), []
        try:
            batches.extend(iter(loader))
        except UnavailableError:
            assert_same(batches, whole[: len(batches)])
            assert not batches or loader.state_dict()["step"] == len(batches)
            outcomes.append(len(batches))
        else:
            assert_same(batches, whole)
            break
    assert proxy.limit < 9999
    assert {0, 1} <= set(outcomes)


@pytest.mark.parametrize("kind", ["cut", "reset", "stall"])
def test_a_broken_stream_goes_on_at_its_cursor_and_logs_one_line(proxy, clean, caplog, kind):
    with through(proxy, timeout=2 if kind == "stall" else 30) as loader:
        fault = proxy.arm(kind, 5000)
        assert_same([list(loader), list(loader)], clean)
        assert loader.stats().reconnects == 1
    assert fault.happened
    (line,) = warnings_logged(caplog)
    assert "of epoch 0" in line
    assert caplog.records[0].levelno == logging.WARNING


def test_an_epoch_survives_cuts_at_random_bytes(proxy, clean):
    chance = random.Random(0)
    faults = [proxy.arm(chance.choice(["cut", "reset"]), chance.randrange(300, 2000)) for _ in range(12)]
    with through(proxy) as loader:
        assert_same([list(loader), list(loader)], clean)
    assert faults[-1].happened


def test_a_cut_inside_a_large_array_loses_nothing(proxy):
    faults = [proxy.cut(after) for after in (100_000, 3_000_000, 2**21 + 900)]
    with RemoteLoader(proxy.url, "megabytes", batch_size=2) as loader:
        for step, batch in zip(range(8), loader, strict=False):
            assert [row.unique().tolist() for row in batch] == [[2 * step], [2 * step + 1]]
    assert faults[-1].happened


def test_it_backs_off_then_gives_up_with_a_state_that_is_still_good(proxy, clean, caplog):
    with through(proxy, retry_for=1.5) as loader:
        proxy.arm("outage", 4000)
        started = time.monotonic()
        batches, message = take_until_error(loader, UnavailableError)
        assert time.monotonic() - started >= 1.5
        assert 3 <= proxy.connections <= 12
        assert "retry_for=1.5" in message
        assert len(warnings_logged(caplog)) == 1
        state = loader.state_dict()
        assert 0 < state["step"] == len(batches) < 50

        proxy.limit = None
        loader.load_state_dict(state)
        assert_same([[*batches, *loader], list(loader)], clean)


def test_an_outage_between_epochs_skips_no_epoch(proxy, clean):
    with through(proxy, retry_for=0) as loader:
        list(loader)
        loader.close()
        proxy.limit = 0
        assert take_until_error(loader, UnavailableError)[0] == []
        proxy.limit = None
        assert_same(list(loader), clean[1])


def test_each_outage_gets_the_whole_of_retry_for(proxy, clean, caplog):
    """The two stalls together outlast it."""
    with through(proxy, timeout=1.5, retry_for=1) as loader:
        faults = proxy.stall(3000), proxy.stall(3000)
        assert_same(list(loader), clean[0])
    assert faults[1].happened
    assert len(warnings_logged(caplog)) == 2


def test_waiting_for_a_server_that_was_not_there_at_first_logs_one_line(proxy, clean, caplog):
    proxy.cut(0), proxy.cut(0), proxy.cut(300)
    with through(proxy) as loader:
        assert_same(list(loader), clean[0])
    assert len(warnings_logged(caplog)) == 1


def test_closing_ends_the_retrying(proxy):
    def readers():
        return {thread for thread in threading.enumerate() if thread.name.startswith("batchwire")}

    loader = through(proxy, retry_for=3600)
    before = readers()
    loop = iter(loader)
    proxy.arm("outage", 4000)
    next(loop)
    wait_until(lambda: proxy.connections > 2)
    assert readers() - before
    loop.close()
    loader.close()
    wait_until(lambda: readers() <= before, what="the thread that retries to end")


def test_a_first_batch_may_take_longer_than_the_timeout(server, caplog):
    def open_late():
        wait_until(lambda: server.tally("waiting"))
        time.sleep(3)
        (server.folder / "gate").touch()

    with server.loader("gated", batch_size=100, timeout=2, retry_for=0) as loader:
        (opener := threading.Thread(target=open_late)).start()
        assert indices_of(loader) == list(range(200))
        opener.join()
    assert warnings_logged(caplog) == []


def test_a_frozen_server_times_out_and_the_epoch_goes_on_once_it_thaws(server, clean):
    with server.loader("plain", batch_size=4, shuffle=True, retry_for=0.5) as frozen:
        assert len(frozen) == 50
        frozen._remote.connections[0].timeout = 0.5  # Only now, since a busy server may take as long to answer.
        server.process.send_signal(signal.SIGSTOP)
        try:
            batches, message = take_until_error(frozen, UnavailableError)
        finally:
            server.process.send_signal(signal.SIGCONT)
        state = frozen.state_dict()
    assert (batches, "nothing came for 0.5 seconds" in message) == ([], True)
    with server.loader("plain", batch_size=4, shuffle=True) as loader:
        loader.load_state_dict(state)
        assert_same(list(loader), clean[0])


def test_idling_between_epochs_for_longer_than_a_keep_alive_goes_unnoticed(server, clean, caplog):
    with (
        server.loader("plain", batch_size=4, shuffle=True, retry_for=0) as loader,
        socket.create_connection(("127.0.0.1", server.port), timeout=60) as kept_alive,
    ):
        assert_same(list(loader), clean[0])
        loader.stats()
        kept_alive.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        while kept_alive.recv(4096):  # Until the server closes idle connections.
            pass
        assert_same(list(loader), clean[1])
    assert warnings_logged(caplog) == []


@pytest.mark.parametrize("status", [404, 500, 521, 200, 302])
def test_a_proxys_answer_is_retried_only_once_the_server_has_answered(proxy, clean, caplog, status):
    answer = http_answer(status, "page not found")
    proxy.answers.append(answer)
    with through(proxy) as loader:
        with pytest.raises(ProtocolError, match=f"answered {status}.*not as a batchwire server"):
            len(loader)
        assert (proxy.connections, len(loader)) == (1, 50)
        proxy.answers += [answer] * 2
        assert_same(list(loader), clean[0])
    (line,) = warnings_logged(caplog)
    assert f"answered {status}" in line


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (http_answer(404, '{"code": "not_found", "message": "No."}', Content_Type="application/json"), NotFoundError),
        (http_answer(403), AuthError),
        (http_answer(413), LimitError),
        (http_answer(400), ProtocolError),
        (http_answer(308, Location="https://elsewhere.invalid/"), ProtocolError),
    ],
    ids=["the server's own", "403", "413", "400", "308"],
)
def test_a_refusal_that_would_come_again_is_not_retried(proxy, answer, kind):
    with through(proxy) as loader:
        len(loader)
        proxy.answers.append(answer)
        assert take_until_error(loader, kind)[0] == []


def test_a_redirect_is_not_followed_and_its_error_gives_the_location(proxy, server):
    proxy.answers.append(http_answer(301, Location=f"{server.url}/v1/sessions"))
    with pytest.raises(ProtocolError, match=f"301.*Location: '{server.url}/v1/sessions'"):
        len(through(proxy))


def test_retry_after_counts_within_retry_for(proxy, clean):
    with through(proxy, retry_for=60) as loader:
        proxy.answers.append(http_answer(429, Retry_After="0.5"))
        started = time.monotonic()
        assert len(loader) == 50
        assert time.monotonic() - started >= 0.5
    with through(proxy, retry_for=0.3) as loader:
        proxy.answers.append(http_answer(503, Retry_After=86_400))
        assert_same(list(loader), clean[0])


def test_interim_answers_are_skipped_but_not_without_end(proxy, clean):
    proxy.preface = b"HTTP/1.1 100 Continue\r\n\r\n" + http_answer(103, Link="</a>")
    with through(proxy, retry_for=0) as loader:
        assert_same(list(loader), clean[0])
    proxy.preface = b"HTTP/1.1 102 Processing\r\n\r\n" * 100
    with pytest.raises(UnavailableError, match="interim answers came, and no final one"):
        len(through(proxy, retry_for=0))


def test_a_connection_that_is_closed_while_the_loop_is_away_is_no_outage(proxy, caplog):
    with RemoteLoader(proxy.url, "megabytes", batch_size=2, prefetch=1, retry_for=0) as loader:
        loop, firsts = iter(loader), []
        for _ in range(2):
            firsts += [int(next(loop)[0, 0]) for _ in range(20)]
            (source,) = loader._remote._open
            wait_until(lambda source=source: source._reader_waits)
            proxy.drop()
        firsts += [int(next(loop)[0, 0]) for _ in range(20)]
        loop.close()
    assert firsts == list(range(0, 120, 2))
    assert (proxy.connections > 2, loader.stats().reconnects, warnings_logged(caplog)) == (True, 2, [])
