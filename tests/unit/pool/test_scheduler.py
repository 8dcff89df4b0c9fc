"""The pool: who gets which job, and what becomes of a job whose worker dies."""

import pytest

from batchwire import DataError, SettingsError, UnavailableError
from batchwire_server.faults import KilledWorkers, NodeLost
from batchwire_server.ipc.jobs import Preview, ShowSample
from batchwire_server.pool.pace import Pace
from batchwire_server.pool.scheduler import ATTEMPTS
from tests.support.scripted_pool import in_a_loop, scripted_pool, settle, until


def job(number):
    return ShowSample("data", number, Preview(1))


def held(backend):
    return [[one.index for one in worker.jobs] for worker in backend.workers]


@in_a_loop
async def test_jobs_go_to_idle_workers_first_come_first_served():
    async with scripted_pool(2) as (pool, backend):
        futures = [pool.submit(job(number)) for number in range(4)]
        assert (held(backend), pool.busy, pool.queued) == ([[0], [1]], 2, 2)
        await backend.workers[1].finish("one", b"payload")
        assert held(backend) == [[0], [2]]
        assert (futures[1].result().result, bytes(futures[1].result().payload)) == ("one", b"payload")
        assert not futures[0].done()


@in_a_loop
async def test_a_job_waits_in_a_busy_worker_only_behind_one_of_its_own_stream():
    async with scripted_pool(2) as (pool, backend):
        for number, stream in enumerate("abbb"):
            pool.submit(job(number), affinity=stream)
        assert (held(backend), pool.queued) == ([[0], [1, 2]], 1)


@in_a_loop
async def test_a_job_whose_reply_was_lost_with_its_worker_is_not_blamed_twice_for_the_one_behind_it():
    async with scripted_pool(1) as (pool, backend):
        healthy, fatal = (pool.submit(job(number), affinity="a") for number in range(2))
        while not fatal.done():
            await (backend.workers[0].die() if 1 in held(backend)[0] else backend.workers[0].finish("made"))
        assert healthy.result().result == "made"
        assert "sample 1" in str(fatal.exception())


@in_a_loop
async def test_a_cancelled_job_is_never_sent_or_else_its_reply_is_released():
    async with scripted_pool(1) as (pool, backend):
        running, queued, _ = (pool.submit(job(number)) for number in range(3))
        running.cancel()
        queued.cancel()
        await backend.workers[0].finish()
        assert backend.workers[0].replies[0].released
        assert held(backend) == [[2]]


@in_a_loop
async def test_an_error_fails_its_job_and_keeps_the_worker():
    async with scripted_pool(1) as (pool, backend):
        future = pool.submit(job(0))
        await backend.workers[0].finish(DataError("torn page"))
        with pytest.raises(DataError, match="torn page"):
            await future
        assert (pool.restarts, backend.workers[0].replies[0].released) == (0, True)


@in_a_loop
async def test_a_dead_workers_jobs_go_to_its_replacement_before_later_ones():
    async with scripted_pool(1) as (pool, backend):
        futures = [pool.submit(job(number), affinity="a") for number in range(3)]
        await backend.workers[0].die()
        assert (pool.restarts, len(backend.started)) == (1, 2)
        assert [(await backend.workers[0].finish(number)).index for number in range(3)] == [0, 1, 2]
        assert [future.result().result for future in futures] == [0, 1, 2]


@in_a_loop
async def test_a_job_that_kills_every_worker_fails_alone():
    async with scripted_pool(1) as (pool, backend):
        fatal, innocent = pool.submit(job(7), affinity="a"), pool.submit(job(8), affinity="a")
        for _ in range(ATTEMPTS):
            assert not fatal.done()
            await backend.workers[0].die()
        with pytest.raises(KilledWorkers, match="3 workers in a row") as caught:
            await fatal
        assert (caught.value.job, caught.value.ending) == ("sample 7 of 'data'", "was stopped.")
        await backend.workers[0].finish("fine")
        assert innocent.result().result == "fine"


@in_a_loop
async def test_a_lost_node_is_not_held_against_the_job():
    async with scripted_pool(1) as (pool, backend):
        future = pool.submit(job(0), attempts=1)
        for _ in range(ATTEMPTS + 1):
            await backend.workers[0].die(NodeLost)
        await backend.workers[0].finish("fine")
        assert future.result().result == "fine"


@in_a_loop
async def test_a_hung_worker_is_replaced_and_an_idle_one_is_not():
    async with scripted_pool(2, timeout=0.05) as (pool, backend):
        with pytest.raises(KilledWorkers, match=r"still at it after batch_timeout=0\.05"):
            await pool.submit(job(0), attempts=1)
        assert [worker.stopped for worker in backend.started[:2]] == ["hung", None]


@in_a_loop
async def test_jobs_fail_while_no_worker_can_start_and_run_once_one_can():
    async with scripted_pool(1) as (pool, backend):
        future = pool.submit(job(0))
        backend.refusal = SettingsError("The data has changed.")
        await backend.workers[0].die()
        with pytest.raises(UnavailableError, match=r"no workers\. The data has changed"):
            await future
        backend.refusal = None
        await until(lambda: pool.alive)
        pool.submit(job(1))
        assert held(backend) == [[1]]


@in_a_loop
async def test_a_job_does_not_sit_out_the_pause_after_a_failed_start(monkeypatch):
    monkeypatch.setattr("batchwire_server.pool.supervisor._RESTART_SECONDS", (600, 600))
    async with scripted_pool(1, pace=Pace(patience=600)) as (pool, backend):
        backend.refusal = SettingsError("The data has changed.")
        await backend.workers[0].die()
        with pytest.raises(UnavailableError, match=r"no workers .* The data has changed"):
            await pool.submit(job(0))


@in_a_loop
async def test_the_pool_grows_under_a_backlog_and_shrinks_when_idle():
    async with scripted_pool(3, least=1, idle_timeout=0.05) as (pool, backend):
        futures = [pool.submit(job(number)) for number in range(5)]
        await until(lambda: pool.alive == 3)
        assert held(backend) == [[0], [1], [2]]
        while busy := [worker for worker in backend.workers if worker.jobs]:
            await busy[0].finish()
        assert all(future.result() for future in futures)
        await until(lambda: pool.size == 1)
        await settle()
        assert (pool.alive, len(backend.workers), pool.restarts) == (1, 1, 0)


@in_a_loop
async def test_closing_stops_every_worker_and_fails_every_job():
    async with scripted_pool(2) as (pool, backend):
        futures = [pool.submit(job(number)) for number in range(3)]
    assert backend.workers == []
    assert [type(future.exception()) for future in futures] == [UnavailableError] * 3
