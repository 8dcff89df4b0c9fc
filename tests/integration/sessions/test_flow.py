"""Trainers that are slow, stall or vanish: the server holds a bounded amount for each, and frees it at once."""

import socket
import ssl
import time
from contextlib import ExitStack
from pathlib import Path

import msgpack
import psutil
import pytest
import trustme

from tests.support import http, python_path, wait_until
from tests.support.faults import FaultyServer, indices_of, nameless_files, open_files, settled, shared_bytes
from tests.support.raw_http import open_stream

MB = 2**20
READ_AHEAD = 12 * MB
MEMORY = 120 * MB


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With the garbage collector off, so that nothing can lean on it."""
    folder = tmp_path_factory.mktemp("faults")
    (folder / "sitecustomize.py").write_text("import gc\ngc.disable()\n")
    options = ("--workers", 4, "--read-ahead-mb", READ_AHEAD // MB, "--memory-mb", MEMORY // MB)
    with FaultyServer(folder, "plain gated held megabytes endless forty", *options, env=python_path(folder)) as server:
        yield server


def metric(server, name):
    state = server.state()
    return state[name] - (state["cache_bytes"] + state["spare_bytes"] if name == "buffered_bytes" else 0)


def socket_bytes():
    """The most that the kernel holds of one connection."""
    return sum(int(Path(f"/proc/sys/net/ipv4/tcp_{side}mem").read_text().split()[-1]) for side in "rw")


def wait_until_idle(server):
    for name in ("streams", "buffered_bytes"):
        wait_until(lambda name=name: metric(server, name) == 0, 10, f"the server's {name} to fall to 0")


def final_tally(server, name, seconds=0.5):
    """A worker that waits for a core adds nothing to the tally either, so time with a busy worker does not count."""
    return settled(lambda: object() if metric(server, "workers_busy") else server.tally(name), seconds)


def test_a_slow_reader_gets_every_byte_right_though_slots_are_reused(server):
    """It would not if a chunk were ever kept, instead of a copy, after its send returns."""
    read_slowly(server)


def test_a_slow_reader_gets_every_byte_right_over_tls(tmp_path):
    """Here chunks go through uvicorn's own `send`."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "server.pem")
    with FaultyServer(tmp_path, "megabytes endless", "--workers", 2, "--tls-cert", own) as server:
        read_slowly(server, ca)


def read_slowly(server, ca=None):
    request = {"dataset": "megabytes", "batch_size": 2, "stop": 30}
    unpacker, arrays = msgpack.Unpacker(), []
    with (
        http(server.url, verify=ssl.create_default_context(cafile=ca)) as client,
        client.stream("POST", "/v1/sessions", json=request, headers={"accept": "application/msgpack"}) as answer,
        server.loader("endless", batch_size=8, shuffle=True, prefetch=1, ca=ca) as rival,
    ):
        loop = iter(rival)  # It takes each slot that comes free, and writes other bytes there.
        for part in answer.iter_raw(MB // 2):
            time.sleep(0.005)
            assert next(loop)[:, ::1000].tolist() == [[index % 251] * 200 for index in rival.last.indices]
            unpacker.feed(part)
            arrays += [one for one in unpacker if isinstance(one, bytes)]
    assert shared_bytes(psutil.Process(server.process.pid)) >= 2 * MB
    wrong = [step for step, array in enumerate(arrays) if array != bytes([2 * step] * MB + [2 * step + 1] * MB)]
    assert (len(arrays), wrong) == (30, [])


def test_a_paused_trainer_holds_a_bounded_amount_and_holds_back_only_itself(server):
    wait_until_idle(server)
    before = server.tally("megabytes")
    with server.loader("megabytes", batch_size=4, prefetch=1, seed=1, retry_for=0) as paused:
        loop = iter(paused)
        next(loop)
        loaded = final_tally(server, "megabytes") - before
        assert 4 * MB < metric(server, "buffered_bytes") <= READ_AHEAD + MB
        assert loaded * MB <= READ_AHEAD + socket_bytes() + 4 * 4 * MB  # And a batch at each stage of the trainer.

        with server.loader("plain", batch_size=2) as other:
            assert indices_of(other) == list(range(200))
        assert server.tally("megabytes") - before == loaded
        assert [int(batch[0, -1]) for batch in loop] == [index % 251 for index in range(4, 400, 4)]


def test_many_stalled_trainers_take_no_worker_from_the_others(server):
    """Together they would read further ahead than the server's memory allows."""
    with ExitStack() as stack:
        for seed in range(8):
            stack.enter_context(open_stream(server, dataset="endless", batch_size=8, seed=seed))
        wait_until(lambda: metric(server, "streams") >= 8)
        final_tally(server, "endless")
        assert metric(server, "buffered_bytes") <= MEMORY
        with server.loader("held") as other:
            loop = iter(other)
            (server.folder / "hold").touch()
            try:
                next(loop)
                wait_until(lambda: metric(server, "workers_busy") == 4, 10, "the other trainer to use every worker")
            finally:
                (server.folder / "hold").unlink()
            assert [int(batch[0, 0]) for batch in loop] == list(range(1, 100))
    wait_until_idle(server)


@pytest.mark.parametrize("read", [0, 3 * MB + 17, 60 * MB], ids=["first byte", "mid-stream", "always ready"])
@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_disconnect_stops_the_work_and_frees_the_slots(server, read, batch_size):
    own = psutil.Process(server.process.pid)
    for seed in range(6):
        with open_stream(server, dataset="endless", batch_size=batch_size, seed=100 + seed) as connection:
            left = read if seed == 5 else min(read, 3 * MB)
            while left > 0:
                left -= len(connection.recv(MB))
    wait_until_idle(server)
    final_tally(server, "endless", 0.3)
    server.wait_for_workers(4)  # Each has a file too, and an extra one may have stood in beside a slow job.
    # Spare slots are kept for a few seconds. Those of six streams would be more than twice as many.
    assert len(nameless_files(own)) <= 16


def test_a_stalled_reader_that_hangs_up_without_a_reset_is_let_go(server):
    """A loop that is left can end its connection like this, with the server's buffers full."""
    with open_stream(server, dataset="endless", batch_size=8, seed=200) as connection:
        wait_until(lambda: metric(server, "buffered_bytes") > 4 * MB)
        final_tally(server, "endless", 0.3)
        connection.shutdown(socket.SHUT_WR)
        wait_until_idle(server)


def test_a_disconnect_while_the_first_batch_is_being_made_drops_the_rest(server):
    with open_stream(server, dataset="gated", batch_size=2):
        wait_until(lambda: server.tally("waiting"))
    wait_until_idle(server)
    (server.folder / "gate").touch()
    assert final_tally(server, "waiting", 0.3) == 1


def test_forty_megabyte_batches_use_nothing_in_dev_shm_and_their_memory_goes_back(server):
    def in_dev_shm(process):
        paths = [*open_files(process).values(), *(one.path for one in process.memory_maps())]
        return {path for path in paths if path.startswith("/dev/shm")}

    own, trainer = psutil.Process(server.process.pid), psutil.Process()
    from_other_tests = in_dev_shm(trainer)
    with server.loader("forty", batch_size=4, prefetch=1) as loader:
        for step, batch in enumerate(loader):
            assert [(int(row.min()), int(row.max())) for row in batch] == [(4 * step + row,) * 2 for row in range(4)]
            if step == 4:
                assert shared_bytes(own) >= 40 * MB
                assert not any(map(in_dev_shm, server.family()))
                assert in_dev_shm(trainer) <= from_other_tests
    assert step == 9
    wait_until(lambda: shared_bytes(own) < MB, what="spare slots to be freed")
    for worker in server.wait_for_workers(4):  # Each keeps the one file that its stack would be written to.
        wait_until(lambda worker=worker: len(nameless_files(worker)) == 1, what="the workers to let go of them")
