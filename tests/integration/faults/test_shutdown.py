"""However the server ends, it does so within seconds and leaves nothing behind."""

import os
import signal
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support import wait_until
from tests.support.faults import FaultyServer, shared_bytes, wait_until_gone
from tests.support.raw_http import open_stream

DEADLINE = 15  # Seconds. It takes two at most on a quiet machine, and any wait that is not cut short takes 30.


@contextmanager
def family_of(server):
    """Ends whatever a failed test leaves."""
    family = server.family()
    try:
        yield family
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def in_trouble(folder):
    """A server with a stalled reader, a hung worker, a stopped one, and processes that user code started."""
    with (
        FaultyServer(folder, "endless hang_with_children_once parent_of_children", "--workers", 3) as server,
        open_stream(server, dataset="endless", batch_size=8),
    ):
        own = psutil.Process(server.process.pid)
        wait_until(lambda: shared_bytes(own) > 2**21)
        with open_stream(server, dataset="hang_with_children_once", batch_size=200):
            children = server.children_noted("children")
            idle = [worker for worker in server.wait_for_workers(3) if worker != children[0].parent()]
            idle[-1].suspend()
            with family_of(server) as family:
                assert len(family) == 9
                yield server, family


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_server_that_is_in_trouble(tmp_path, number):
    with in_trouble(tmp_path) as (server, family):
        if number == signal.SIGINT:
            server.template().suspend()
        server.process.send_signal(number)
        assert server.process.wait(DEADLINE) == 0
        wait_until_gone(family)
        assert "Traceback" not in server.output


def test_sigkill_leaves_no_process_and_so_no_shared_memory(tmp_path):
    with in_trouble(tmp_path) as (server, family):
        for process in family:  # Nothing that is shared has a name, which would outlive its holders.
            named = [one.path for one in process.memory_maps() if one.path.startswith(("/dev/shm", "/SYSV"))]
            assert named == []
        server.kill()
        wait_until_gone(family)


@pytest.mark.parametrize(
    ("number", "method"), [(signal.SIGTERM, "fork"), (signal.SIGINT, "spawn"), (signal.SIGKILL, "fork")]
)
def test_a_signal_ends_a_server_that_is_still_loading(tmp_path, number, method):
    server = FaultyServer(tmp_path, "never_loads", "--start-method", method).start(wait=False)
    try:
        wait_until((tmp_path / "loading").exists, 120)
        with family_of(server) as family:
            os.kill(server.process.pid, number)
            assert server.process.wait(DEADLINE) == (-number if number == signal.SIGKILL else 0)
            wait_until_gone(family)
            assert "Traceback" not in server.output
    finally:
        server.__exit__()
