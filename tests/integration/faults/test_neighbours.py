"""A server with one worker, beside a job that asks for too much, a dataset that leaks, and loads that hang."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Barrier

import psutil
import pytest
from httpx import HTTPStatusError

from batchwire import RemoteLoader, UnavailableError
from tests.support import Server, assert_same, http, is_gone, wait_until
from tests.support.faults import FaultyServer, settled, take_until_error

LOAD_SECONDS = 5


class RudeServer(FaultyServer):
    def __init__(self, folder, names, *options):
        targets = [f"tests.support.apps.rude:{name}" for name in names.split()]
        Server.__init__(self, *targets, *options, env={"FAULTS": str(folder)})
        self.folder = folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = "--workers", 1, "--worker-growth-mb", 40, "--load-timeout", LOAD_SECONDS, "--param", "hangs"
    with RudeServer(tmp_path_factory.mktemp("rude"), "plain slow stuck locking leaky large built", *options) as server:
        yield server


def epoch(server, name, **options):
    with server.loader(name, **{"batch_size": 4, "retry_for": 0, **options}) as loader:
        return list(loader)


@pytest.fixture(scope="module")
def clean(server):
    return epoch(server, "plain")


@contextmanager
def asking(server, **body):
    """A trainer that asks for an epoch, and leaves with the block."""
    with (
        http(server.url) as client,
        client.stream("POST", "/v1/sessions", json=body, headers={"accept": "application/msgpack"}) as answer,
    ):
        if answer.is_error:
            answer.read()
        yield answer.raise_for_status()


@contextmanager
def noted(server, name):
    (server.folder / name).touch()
    try:
        yield
    finally:
        (server.folder / name).unlink()


def test_a_batch_of_many_minutes_stops_no_other_job_and_ends_when_its_trainer_leaves(server, clean):
    (worker,), logged, before = server.wait_for_workers(1), len(server.output), server.tally("samples")
    with asking(server, dataset="slow", batch_size=10**5):
        wait_until(lambda: server.tally("samples") > before)
        assert_same(epoch(server, "plain"), clean)
    assert settled(lambda: server.tally("samples")) < 10**4
    assert server.wait_for_workers(1) == [worker]
    assert "WARNING" not in server.output[logged:]


def test_a_hung_sample_ends_when_its_trainer_leaves(server, clean):
    logged, restarts = len(server.output), server.state()["worker_restarts"]
    with asking(server, dataset="stuck", batch_size=200):
        pid = wait_until(lambda: (server.folder / "stuck").exists() and (server.folder / "stuck").read_text())
        worker, template = psutil.Process(int(pid)), server.template()
    wait_until(lambda: is_gone(worker))
    assert_same(epoch(server, "plain"), clean)
    assert (server.template(), server.state()["worker_restarts"]) == (template, restarts)
    assert "WARNING" not in server.output[logged:]


def test_a_trainer_that_leaves_in_the_middle_of_a_sample_leaves_no_lock_held(server, clean):
    (stuck := server.folder / "stuck").unlink(missing_ok=True)
    with noted(server, "hold-lock"), asking(server, dataset="locking", batch_size=200):
        worker = psutil.Process(int(wait_until(lambda: stuck.exists() and stuck.read_text())))
    wait_until(lambda: is_gone(worker))
    assert_same(epoch(server, "locking"), clean)


def test_a_worker_that_leaks_is_replaced_and_no_batch_changes(server, clean):
    before, template = server.state(), server.template()
    epoch(server, "large", batch_size=100, rank=0, world_size=10)
    assert server.state()["workers_outgrown"] == before["workers_outgrown"]  # Batches on their way are no growth.
    with noted(server, "leak"):
        assert_same(epoch(server, "leaky"), clean)
    after = server.state()
    assert after["workers_outgrown"] >= before["workers_outgrown"] + 2
    assert (after["worker_restarts"], server.template()) == (before["worker_restarts"], template)
    assert "past worker_growth_mb" in server.output


@contextmanager
def few_files(server, limit):
    """As under a low hard limit, which the server cannot raise."""
    family = [psutil.Process(server.process.pid), server.template(), *server.wait_for_workers(1)]
    before = family[0].rlimit(resource.RLIMIT_NOFILE)
    for process in family:
        process.rlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    family[-1].kill()  # The next one starts under the limit.
    server.wait_for_workers(1, without=family)
    try:
        yield
    finally:
        for process in [*family[:2], *server.workers()]:
            process.rlimit(resource.RLIMIT_NOFILE, before)


def test_24_ranks_are_served_with_96_open_files_and_too_many_are_told_of_the_limit(server):
    def read(rank):
        with server.loader("large", batch_size=2, rank=rank, world_size=24, prefetch=1, retry_for=0) as loader:
            for _, batch in zip(range(8), loader, strict=False):
                assert batch[:, -1].tolist() == [index % 251 for index in loader.last.indices]
                step.wait(60)

    step = Barrier(24)
    with few_files(server, 96), ThreadPoolExecutor(24) as threads, ExitStack() as streams:
        epoch(server, "plain")
        restarts = server.state()["worker_restarts"]
        list(threads.map(read, range(24)))
        with pytest.raises(HTTPStatusError) as caught:
            for _ in range(96):
                streams.enter_context(asking(server, dataset="large", batch_size=2))
    assert "limit of 96 open files" in caught.value.response.json()["message"]
    assert server.state()["worker_restarts"] == restarts


def test_a_build_that_hangs_gets_another_try_and_then_ends_in_an_error(server):
    with pytest.raises(UnavailableError, match=r"(?s)counts as hung.*Its stack.*retry_for=1"):
        list(RemoteLoader(server.url, "built", params={"hangs": True}, retry_for=1))
    assert server.tally("builds") <= 2
    assert server.output.count("Trying again. Loading the targets") == 1


def test_a_template_that_hangs_as_it_is_loaded_again_ends_in_an_error_until_it_loads(server, clean):
    with noted(server, "hang-on-import"), server.loader("plain", retry_for=1) as loader:
        server.template().kill()
        wait_until(lambda: not server.state()["workers"])
        batches, message = take_until_error(loader, UnavailableError)
    assert not batches
    assert "counts as hung" in message
    assert "in wait_for_the_database" in message
    assert_same(epoch(server, "plain", retry_for=90), clean)
