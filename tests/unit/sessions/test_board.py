"""The list of jobs, fed reports by hand, and the parts that it rests on."""

import gc
import time
import traceback
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwire.errors import NotFoundError
from batchwire.wire.params import Variant
from batchwire.wire.settings import Batching, Cursor
from batchwire.wire.tracebacks import abridged
from batchwire_server.api.job_metrics import job_metrics
from batchwire_server.api.job_models import JobList
from batchwire_server.cli.status_jobs import print_jobs
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.ipc.jobs import Description
from batchwire_server.sampling.resolve import Defaults, Resolved
from batchwire_server.sampling.samplers import Sampler
from batchwire_server.sessions.commons import Commons
from batchwire_server.sessions.jobs.board import Board
from batchwire_server.sessions.jobs.epochs import Epochs
from batchwire_server.sessions.jobs.problems import MOST_SKIPS
from batchwire_server.sessions.jobs.reports import LoaderReport
from batchwire_server.sessions.session import EpochRead

DATASET = Description(
    name="data",
    fingerprint="print",
    defaults=Defaults(size=8),
    fields={},
    label_names=None,
    on_error="raise",
    has_lengths=False,
    pad_multiple=1,
    max_length=None,
    notes=[],
)
SETTINGS = Resolved(sampler=Sampler("sequential", "sequential"), seed=0, cut=Batching(batch_size=2))


def report(process, **changes):
    return LoaderReport(
        **{"name": "fit", "process": str(process), "session": f"s{process}", "dataset": "data"} | changes
    )


def of_rank(rank, ranks, **changes):
    return report(rank, launch="run", member=rank, rank=rank, world_size=ranks, host=f"node{rank // 8}", **changes)


def listing(board, later=0):
    return JobList.of(list(board.jobs.values()), time.monotonic() + later, 50)


def test_512_ranks_are_one_small_entry_and_report_less_often():
    board = Board(ServerSettings())
    for clock in 0, 10:
        for rank in range(512):
            waited = clock * (0.5 if rank == 300 else 0.01)
            board.take(
                [of_rank(rank, 512, clock=clock, seconds=clock, waited=waited, batches=clock, samples=4 * clock)]
            )
    board.tend()
    ((loader,),) = [job.loaders for job in listing(board).jobs]
    assert (loader.states, loader.samples_per_second, loader.wait_share) == ({"training": 512}, 2048, 0.5)
    assert (loader.slowest.rank, loader.slowest.host, loader.slowest.why) == (300, "node37", "waits")
    assert len(listing(board).model_dump_json()) < 2000
    assert board.report_seconds > 5


def test_no_rate_or_bottleneck_is_given_until_every_rank_has_reported_twice(capsys):
    def figures():
        (loader,) = listing(board).jobs[0].loaders
        gauges = {one.name: one.samples for one in job_metrics(board)}["batchwire_job_wait_share"]
        assert [one.value for one in gauges] == [loader.wait_share] * (loader.wait_share is not None)
        return loader.samples_per_second, loader.wait_share, loader.bottleneck

    board = Board(ServerSettings())
    for clock in 0.001, 0.002:  # As the loop begins, and as another loader's does.
        board.take([of_rank(rank, 2, clock=clock, seconds=clock) for rank in (0, 1)])
        assert figures() == (None, None, None)
    print_jobs(listing(board).model_dump(), "", None)
    assert capsys.readouterr().out.splitlines()[1].split()[-6:-3] == ["-", "-", "-"]
    assert not listing(board).jobs[0].history
    board.take([of_rank(0, 2, clock=2.001, seconds=2, samples=10)])
    assert figures() == (None, None, None)
    board.take([of_rank(1, 2, clock=2.001, seconds=2, samples=10)])
    assert figures() == (pytest.approx(10), 0, "trainer")


def test_one_rank_that_fails_or_falls_silent_decides_the_job():
    board = Board(ServerSettings())
    board.take([of_rank(0, 2), of_rank(1, 2, state="finished")])
    assert [listing(board, later).jobs[0].state for later in (0, 29, 31)] == ["training", "training", "lost"]
    board.take([of_rank(1, 2, state="failed", error="RuntimeError: no memory")] * 2)
    (job,) = listing(board).jobs
    assert (job.state, job.errors, job.loaders[0].slowest.why) == ("failed", 1, "failed")


@pytest.fixture
def clock(monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_no_rank_is_called_slowest_without_a_sign_of_it(clock):
    def slowest(later=0):
        found = listing(board, later).jobs[0].loaders[0].slowest
        return found and (found.rank, found.why)

    board = Board(ServerSettings())
    for second in range(24):  # In lock step, reporting in turn, with a pause for validation and an epoch's end.
        clock[0] += 1
        taken = 50 * (min(second, 8) + max(0, second - 14))
        epoch, step = divmod(taken, 547)
        counts = {"clock": second, "seconds": second, "waited": second / 1000, "batches": taken - epoch * (second % 2)}
        board.take([of_rank(second % 2, 2, epoch=epoch, step=step, **counts)])
        assert slowest() is slowest(0.9) is None
    assert slowest(40) is None  # Both are lost, and their last reports do not say which went first.
    clock[0] += 1
    board.take([of_rank(0, 2, epoch=1, step=step - 10)])
    assert slowest() == (0, "behind")


def test_a_run_does_not_join_an_earlier_one_that_lacked_its_rank(clock):
    board = Board(ServerSettings())
    board.take([of_rank(0, 2, session="first", age=8)])
    clock[0] += 15  # It was killed, and is not yet lost.
    board.take([replace(of_rank(rank, 2, age=8), process=f"next{rank}") for rank in (1, 0)])
    assert [list(job.ranks) for job in board.jobs.values()] == [["first"], ["s1", "s0"]]


def test_a_full_list_is_searched_for_room_once_a_second(clock):
    board = Board(ServerSettings(max_sessions=1))
    board.take(map(report, range(3)))
    board.take([report(0, state="finished"), report(2)])
    assert board.rank("s2") is None
    clock[0] += 1.5
    board.take([report(2)])
    assert (board.rank("s0"), board.rank("s2").figures.process) == (None, "2")


def test_a_report_that_comes_twice_counts_once_and_the_list_of_skips_is_bounded():
    board = Board(ServerSettings())
    skips = [
        {"number": at + 1, "epoch": 0, "step": at, "indices": list(range(600 * at, 600 * at + 600))} for at in (0, 1)
    ]
    for _ in range(2):
        board.take([report(0, skipped=1200, skips=skips)])
    (job,) = board.jobs.values()
    assert (job.skipped, [skip.count for skip in job.problems.skips.values()]) == (1200, [1] * MOST_SKIPS)


def test_ended_jobs_make_room_and_those_with_errors_go_last():
    board = Board(ServerSettings())
    board.take([report("live"), report("bad", state="failed", error="KeyError")])
    board.take(report(number, state="finished") for number in range(300))
    board.tend()
    assert listing(board).states == {"training": 1, "failed": 1, "finished": 99}
    small = Board(ServerSettings(max_sessions=4))
    small.take(report(number, state="finished") for number in range(30))
    small.take(report(number) for number in range(30, 60))
    assert listing(small).states == {"training": 8}


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.sampled_from("ab")), min_size=1, max_size=12))
def test_each_step_is_given_as_the_latest_reading_that_reached_it(readings):
    epochs, expected = Epochs(), {}
    for epoch, step, code in readings:
        epochs.add(EpochRead(DATASET, Variant("", code), SETTINGS, Cursor(epoch=epoch, step=step)))
        expected |= {(epoch, later): code for later in range(step, 4)}
    found = {place: epochs.find(*place) for place in expected}
    assert {place: read.variant.code for place, read in found.items()} == expected
    assert all(
        (read.cursor.epoch, min(read.cursor.step, place[1])) == (place[0], read.cursor.step)
        for place, read in found.items()
    )


def test_steps_that_no_stream_of_the_session_held_are_of_its_speculation_or_else_refused():
    epochs = Epochs()
    for code, epoch, step in ("a", 0, 0), ("b", 1, 4), ("c", 2, 50):
        epochs.add(EpochRead(DATASET, Variant("", code), SETTINGS, Cursor(epoch=epoch, step=step)))
    assert [epochs.find(1, step).variant.code for step in (3, 4)] == ["a", "b"]
    with pytest.raises(NotFoundError, match="from step 50 on"):
        epochs.find(2, 49)


def test_whole_epochs_take_no_room_and_what_is_forgotten_is_refused():
    plain, ordered = Epochs(), Epochs()
    for epoch in range(1000):
        plain.add(EpochRead(DATASET, Variant(), SETTINGS, Cursor(epoch=epoch)))
        ordered.add(EpochRead(DATASET, Variant(), SETTINGS, Cursor(epoch=epoch, order=str(epoch))))
    assert (plain.find(3, 0).cursor.epoch, ordered.find(990, 0).cursor.order) == (3, "990")
    with pytest.raises(NotFoundError, match="no longer known"):
        ordered.find(3, 0)


def test_abandoned_sessions_leave_a_hundred_small_jobs_and_nothing_else():
    def kept_after(numbers):
        for number in numbers:
            session = commons.new_session(DATASET, Variant(), replace(SETTINGS, seed=number), "", f"gone-{number}")
            commons.keep(session)
            commons.note_read(session, EpochRead(DATASET, Variant(), session.settings, Cursor()))
            session.last_used = 0
            if number % 100 == 99:
                commons.expire_sessions()
        gc.collect()  # Which also empties Python's lists of free objects.
        return tracemalloc.get_traced_memory()[0]

    commons = Commons(ServerSettings(session_timeout=1))
    tracemalloc.start()
    try:
        first, last = kept_after(range(500)), kept_after(range(500, 2000))
    finally:
        tracemalloc.stop()
    assert (len(commons.board.jobs), commons.sessions) == (100, {})
    assert first < 600_000
    assert last - first < 40 * 1500  # Less than any one object a session.


def test_an_ended_jobs_weights_give_way_to_a_live_ones():
    def opened(name, megabytes):
        sampler = commons.intern(Sampler("weighted", name, values=np.ones(int(megabytes * MB) // 8)))
        session = commons.new_session(DATASET, Variant(), replace(SETTINGS, sampler=sampler), "", name)
        commons.keep(session)
        commons.note_read(session, EpochRead(DATASET, Variant(), session.settings, Cursor()))

    commons = Commons(ServerSettings(memory_mb=32))
    opened("ended", 1.5)
    commons.close_session("ended")
    gc.collect()
    assert commons.epoch_read("ended", 0).settings.sampler.values.all()
    opened("live", 23.5)
    with pytest.raises(NotFoundError, match="dropped to free memory"):
        commons.epoch_read("ended", 0)


@pytest.mark.parametrize("message", ["x" * 100_000, "a line\n" * 20_000, "    indented\n" * 20_000], ids=len)
def test_a_long_message_does_not_push_out_its_traceback(message):
    try:
        raise ValueError(message)
    except ValueError as error:
        text = abridged(f"Sample 3 raised {message}\n\n{''.join(traceback.format_exception(error))}", 4000)
    assert len(text) <= 4000
    assert text.startswith("Sample 3 raised")
    assert "push_out_its_traceback\n    raise ValueError(message)\nValueError: " in text
