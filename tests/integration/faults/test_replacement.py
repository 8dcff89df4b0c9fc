"""Workers that are killed, crash or hang, and the template that they fork from."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from batchwire import DataError
from tests.support import assert_same, http, is_gone, wait_until
from tests.support.faults import FaultyServer, indices_of, open_files, take_until_error, wait_until_gone

NAMES = """plain long open_file scarce_forks kill_once segfault_once leave_once hang_once freeze_once kill_large_once
    die_with_children_once
    kill_template_once hang_with_children_once kill_always segfault_always leave_always interrupt_always hang_always"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with FaultyServer(tmp_path_factory.mktemp("faults"), NAMES, "--workers", 2, "--batch-timeout", 1.5) as server:
        yield server


def epoch(server, name, **options):
    with server.loader(name, **{"batch_size": 4, "shuffle": True, "retry_for": 0, **options}) as loader:
        return list(loader)


@pytest.fixture(scope="module")
def clean(server):
    return epoch(server, "plain")


@pytest.mark.parametrize(
    ("name", "logged"),
    [
        ("kill_once", "was killed by SIGKILL (out of memory?)"),
        ("segfault_once", "was killed by SIGSEGV"),
        ("leave_once", "exited with code 7"),
        ("hang_once", " in hang\n"),
        ("freeze_once", "stopped"),
        ("kill_template_once", "lost its parent process, which was killed by SIGKILL"),
    ],
)
def test_the_work_of_a_lost_worker_is_redone(server, clean, name, logged):
    before = len(server.output)
    assert_same(epoch(server, name), clean)
    assert logged in server.output[before:]
    server.wait_for_workers(2)


def test_a_large_batch_is_redone(server):
    batches = epoch(server, "kill_large_once", batch_size=2, shuffle=False)
    assert (server.folder / "gone").exists()
    assert [row.unique().tolist() for batch in batches for row in batch] == [[index] for index in range(60)]


def test_idle_workers_that_are_killed_are_replaced_and_leave_nothing_open(server, clean):
    own = psutil.Process(server.process.pid)

    def held():
        files = [*open_files(own).values(), *open_files(server.template()).values()]
        return sum(not name.startswith("/memfd:") for name in files), len(server.template().children())

    workers = server.wait_for_workers(2)
    files, _ = held()
    for _ in range(5):
        for worker in workers:
            worker.kill()
        workers = server.wait_for_workers(2, without=workers)
    assert_same(epoch(server, "plain"), clean)
    wait_until(lambda: held()[0] <= files and held()[1] == 2, what="descriptors to close and zombies to go")


@pytest.mark.parametrize(
    ("name", "noted", "logged"),
    [("hang_with_children_once", "children", "in hang_with"), ("die_with_children_once", "orphans", "SIGKILL")],
)
def test_processes_that_a_worker_started_go_with_it_and_do_not_hide_its_death(server, clean, name, noted, logged):
    before = len(server.output)
    assert_same(epoch(server, name), clean)
    assert logged in server.output[before:]
    wait_until_gone(server.children_noted(noted))


def test_a_fork_that_fails_costs_no_other_worker(server, clean):
    victim, other = server.wait_for_workers(2)
    (server.folder / "no-forks").touch()
    try:
        victim.kill()
        wait_until(lambda: "Resource temporarily unavailable" in server.output)
        assert_same(epoch(server, "plain"), clean)
        assert not is_gone(other)
    finally:
        (server.folder / "no-forks").unlink()
    server.wait_for_workers(2, without=[victim])


def test_a_stopped_template_does_not_hold_up_a_replacement(server, clean):
    template, workers = server.template(), server.wait_for_workers(2)
    template.send_signal(signal.SIGSTOP)
    for worker in workers:
        worker.kill()
    assert_same(epoch(server, "plain"), clean)
    assert server.template() == template


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("kill_always", ["SIGKILL"]),
        ("segfault_always", ["SIGSEGV", "in segfault"]),
        ("leave_always", ["exited with code 7"]),
        ("interrupt_always", ["KeyboardInterrupt: from the dataset", "in interrupt"]),
        ("hang_always", ["batch_timeout=1.5", "faulty.py", "in hang_in_c", "in __getitem__"]),
    ],
)
def test_a_batch_that_keeps_killing_workers_fails_only_its_own_stream(server, name, told):
    with (
        server.loader(name, batch_size=4, retry_for=0) as doomed,
        server.loader("long", batch_size=50, prefetch=2, retry_for=0) as other,
        ThreadPoolExecutor() as threads,
    ):
        loop = iter(other)
        beside = [next(loop)]
        outcome = threads.submit(take_until_error, doomed, DataError)
        wait_until(lambda: beside.append(next(loop)) or outcome.done(), 90)
        batches, message = outcome.result()
        beside += [next(loop) for _ in range(50)]
        assert doomed.state_dict()["step"] == 25
    assert indices_of(batches) == list(range(100))
    assert indices_of(beside) == list(range(50 * len(beside)))
    for words in ["step 25 of epoch 0", "[100, 101, 102, 103]", *told]:
        assert words in message
    assert "Extension modules" not in message
    server.wait_for_workers(2)


def test_a_preview_that_kills_workers_is_an_error(server):
    with http(server.url) as client:
        answer = client.get("/v1/datasets/leave_always/samples/101")
    assert answer.status_code == 424
    assert "sample 101" in answer.json()["message"]


def test_a_file_opened_at_import_is_read_correctly_by_every_worker(server):
    server.wait_for_workers(2)
    with server.loader("open_file", batch_size=100, shuffle=True) as loader:
        for batch in loader:
            assert batch.tolist() == loader.last.indices
