"""The pool between training jobs: even shares, extra workers beside long jobs, and the end of unwanted work."""

import asyncio
import logging
import random
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from batchwire import UnavailableError
from batchwire_server.faults import NodeLost
from batchwire_server.ipc.jobs import Preview, ShowSample
from batchwire_server.pool import dispatch
from batchwire_server.pool.pace import Pace
from tests.support.scripted_pool import in_a_loop, scripted_pool, settle, until

NEVER = Pace(long_job=1e9, grace=1e9)


def submit(pool, owner, count=1, **options):
    futures = [pool.submit(ShowSample(owner, number, Preview(1)), owner=owner, **options) for number in range(count)]
    for future in futures:  # Those that are left fail as the pool closes, and asyncio would log each.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return futures


def owners(backend):
    return [worker.jobs[0].dataset if worker.jobs else None for worker in backend.workers]


@pytest.fixture
def clock(monkeypatch):
    """The time by which jobs are charged, which the test moves."""
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(dispatch, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


async def play(pool, backend, clock, jobs, seconds):
    """Each owner keeps `count` jobs of `cost` seconds outstanding. Returns the share of worker time that each got."""
    began, ends, used = clock.now, {}, Counter()
    for owner, (count, _) in jobs.items():
        submit(pool, owner, count, affinity=owner if count < 100 else None)
    while clock.now < began + seconds:
        assert all(worker.jobs for worker in backend.workers)
        for worker in backend.workers:
            ends.setdefault(worker, clock.now + jobs[worker.jobs[0].dataset][1])
        clock.now = ends.pop(worker := min(ends, key=ends.get))
        count, cost = jobs[owner := (await worker.finish()).dataset]
        used[owner] += cost
        submit(pool, owner, affinity=owner if count < 100 else None)
    return {owner: used[owner] / used.total() for owner in jobs}


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize(
    "jobs",
    [
        {"ranks": (512, 0.05), "single": (8, 0.05)},
        {"long": (8, 0.4), "quick": (8, 0.05)},
        {"ranks": (512, 0.1), "long": (8, 0.3), "quick": (8, 0.05)},
    ],
    ids=", ".join,
)
@in_a_loop
async def test_owners_get_even_worker_time_whatever_their_ranks_and_batches(clock, workers, jobs):
    async with scripted_pool(workers, pace=NEVER) as (pool, backend):
        shares = await play(pool, backend, clock, jobs, 30 / workers)  # The first to come has a head start.
    assert shares == pytest.approx(dict.fromkeys(jobs, 1 / len(jobs)), abs=0.07)


@in_a_loop
async def test_an_owner_that_comes_late_has_saved_up_nothing(clock):
    async with scripted_pool(1, pace=NEVER) as (pool, backend):
        await play(pool, backend, clock, {"early": (4, 1)}, 30)
        shares = await play(pool, backend, clock, {"early": (4, 0.1), "late": (4, 0.1)}, 8)
    assert shares["late"] == pytest.approx(0.5, abs=0.1)


@in_a_loop
async def test_one_owners_crowd_does_not_shorten_anothers_read_ahead():
    async with scripted_pool(2) as (pool, _):
        submit(pool, "ranks", 512)
        submit(pool, "single")
        assert (pool.is_crowded_for("ranks"), pool.is_crowded_for("single")) == (True, False)


@pytest.mark.parametrize("seed", range(5))
@in_a_loop
async def test_no_worker_idles_and_no_job_is_lost_whatever_happens(seed):
    chance, futures = random.Random(seed), []
    async with scripted_pool(3, pace=NEVER) as (pool, backend):
        for _ in range(200):
            busy, move = [worker for worker in backend.workers if worker.jobs], chance.random()
            if move < 0.4 or not busy:
                owner = chance.choice("abcde")
                futures += submit(pool, owner, chance.randint(1, 3), affinity=chance.choice([owner, None]), attempts=99)
            elif move < 0.55:
                chance.choice(futures[-10:]).cancel()
            else:
                await (chance.choice(busy).die() if move < 0.6 else chance.choice(busy).finish())
            assert pool.busy == sum(bool(worker.jobs) for worker in backend.workers)
            assert pool.busy == 3 or not pool.queued
        while busy := [worker for worker in backend.workers if worker.jobs]:
            await busy[0].finish()
        assert all(future.cancelled() or future.result() for future in futures)


@pytest.mark.parametrize(("workers", "extras"), [(1, 1), (2, 1), (4, 2)])
@in_a_loop
async def test_extra_workers_stand_in_for_those_that_long_jobs_hold_and_then_end(workers, extras):
    async with scripted_pool(workers, pace=Pace(long_job=0.05, linger=0.1)) as (pool, backend):
        submit(pool, "long", 100)
        healthy = submit(pool, "healthy", extras)
        await until(lambda: pool.alive > workers)
        await settle()
        assert owners(backend) == ["long"] * workers + ["healthy"] * extras
        for extra in backend.workers[workers:]:
            await extra.finish()
        assert all(future.done() for future in healthy)
        assert owners(backend).count("long") == workers
        await until(lambda: len(backend.workers) == workers)
        assert (pool.size, pool.restarts) == (workers, 0)


@in_a_loop
async def test_long_jobs_alone_get_no_extra_worker():
    async with scripted_pool(1, pace=Pace(long_job=0.01)) as (pool, backend):
        submit(pool, "long", 100)
        await asyncio.sleep(0.3)
        assert len(backend.started) == 1


@in_a_loop
async def test_an_unwanted_job_is_recalled_and_its_worker_kept():
    async with scripted_pool(1, pace=NEVER) as (pool, backend):
        left, _ = submit(pool, "a", 2)
        left.cancel()
        (worker,) = backend.workers
        await until(lambda: worker.recalled)
        await worker.finish()
        assert ([job.index for job in worker.recalled], backend.workers) == ([0], [worker])


@in_a_loop
async def test_a_worker_that_keeps_to_an_unwanted_job_is_replaced_with_no_blame_and_no_warning(caplog):
    async with scripted_pool(1, pace=Pace(grace=0.1)) as (pool, backend):
        left, behind = submit(pool, "a", 2, affinity="a", attempts=1)
        left.cancel()
        await until(lambda: len(backend.started) == 2 and pool.busy)
        await backend.workers[0].finish("made")
        assert (behind.result().result, backend.started[0].stopped, pool.restarts) == ("made", "stopped", 0)
        assert [job.index for job in backend.started[0].interrupted] == [0]
    assert not [record for record in caplog.records if record.levelno > logging.DEBUG]


def test_a_dear_worker_is_waited_for_as_long_as_its_replacement_would_take():
    forked, dear = Pace().after_start(60), Pace(is_dear=True).after_start(60)
    assert (forked.grace, dear.grace) == (1, 61)


@in_a_loop
async def test_a_worker_that_has_outgrown_its_limit_ends_its_jobs_and_is_then_replaced(caplog):
    async with scripted_pool(1) as (pool, backend):
        futures, (worker,) = submit(pool, "a", 3, affinity="a"), backend.workers
        await worker.finish(0, outgrown=3 * 2**30)
        assert ([job.index for job in worker.jobs], worker.stopped) == ([1], None)
        await worker.finish(1, outgrown=4 * 2**30)
        await backend.workers[0].finish(2)
        assert [future.result().result for future in futures] == [0, 1, 2]
        assert (worker.stopped, pool.outgrown, pool.restarts) == ("stopped", 1, 0)
    assert "grown by 3,072 MB, which is past worker_growth_mb" in caplog.text


@in_a_loop
async def test_jobs_do_not_wait_for_ever_for_a_worker_that_never_starts():
    async with scripted_pool(1, pace=Pace(patience=0.1)) as (pool, backend):
        backend.start_worker = lambda lane: asyncio.Event().wait()
        (future,) = submit(pool, "a")
        await backend.workers[0].die()
        with pytest.raises(UnavailableError, match="has had no workers for"):
            await future


@pytest.mark.parametrize(
    ("fault", "told"), [(NodeLost, "with its node"), (lambda: OSError(24, "Too many open files"), "ulimit -n")]
)
@in_a_loop
async def test_a_job_whose_workers_are_lost_again_and_again_ends_without_blame(fault, told):
    async with scripted_pool(1) as (pool, backend):
        (future,) = submit(pool, "a", attempts=1)
        while not future.done():
            await backend.workers[0].die(fault)
        with pytest.raises(UnavailableError, match=f"no fault of its own.*{told}"):
            await future
