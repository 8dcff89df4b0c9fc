"""One stream's read-ahead: every batch once and in order, within the budget, whatever order workers answer in."""

import asyncio
import random
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import pytest

from batchwire import DataError
from batchwire.wire.settings import Cursor, Sampling
from batchwire_server.faults import KilledWorkers
from batchwire_server.ipc.jobs import BatchResult, MakeBatches
from batchwire_server.sampling.orders import Sequential
from batchwire_server.sampling.plan import Epoch, Plan
from batchwire_server.sampling.resolve import Defaults, resolve
from batchwire_server.sessions.cost import Cost
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.read_ahead import ReadAhead
from batchwire_server.sessions.steps import PlannedSteps
from tests.support.scripted_pool import in_a_loop, scripted_pool, settle

SIZE = 100  # Bytes of a batch. Each is its step, over and over.
SLOW, QUICK = 1.0, 0.001  # Seconds a batch: one to a job, and many.


@asynccontextmanager
async def stream(steps, *, workers=2, seconds=SLOW, per_stream=10**6, start=0, stop=1000, stalled=False):
    """A read-ahead that has learnt its cost, and a task that takes its results."""
    plan = Plan(Epoch(Sequential(steps)), resolve(Sampling(), Defaults(size=steps)), Cursor())
    budget, prototype = Budget(10**7, per_stream), MakeBatches(dataset="data", seed=0, epoch=0, batches=[])
    got = []

    async def take(ahead):
        async with aclosing(ahead.results()) as results:
            async for _, payload in results:
                got.extend(bytes(payload)[::SIZE])
                if stalled:
                    await asyncio.Event().wait()

    async with scripted_pool(workers) as (pool, backend):
        task = asyncio.create_task(
            take(ReadAhead(pool, None, budget, Cost(seconds, SIZE), PlannedSteps(plan, start, stop), prototype))
        )
        await settle()
        yield SimpleNamespace(pool=pool, backend=backend, budget=budget, task=task, got=got)
        task.cancel()
        await settle()
        assert (budget.used, pool.queued) == (0, 0)
        assert all(reply.released for worker in backend.started for reply in worker.replies)


async def answer(worker, most=None, seconds=SLOW, **result):
    steps = [draws.step for draws in worker.jobs[0].batches[:most]]
    payload = b"".join(bytes([step]) * SIZE for step in steps)
    await worker.finish(BatchResult(count=len(steps), seconds=seconds * len(steps), **result), payload)


def busy(run):
    return [worker for worker in run.backend.workers if worker.jobs]


@pytest.mark.parametrize("seconds", [SLOW, QUICK])
@pytest.mark.parametrize("seed", range(8))
@in_a_loop
async def test_every_step_comes_once_and_in_order_through_short_answers_and_deaths(seed, seconds):
    chance = random.Random(seed)
    async with stream(200, workers=3, seconds=seconds, start=5, stop=150) as run:
        deaths = set(chance.sample(range(8), 2))
        for turn in range(1000):
            if run.task.done():
                break
            worker = chance.choice(busy(run))
            await (worker.die() if turn in deaths else answer(worker, chance.choice([None, 1, 3]), seconds))
        assert (run.task.result(), run.got, run.pool.restarts) == (None, list(range(5, 150)), 2)


@in_a_loop
async def test_a_stalled_trainer_holds_no_more_than_its_own_limit():
    async with stream(100, workers=4, per_stream=3 * SIZE, stalled=True) as run:
        while busy(run):
            await answer(busy(run)[0])
        assert (run.got, run.budget.used) == ([0], 3 * SIZE)


@in_a_loop
async def test_a_batch_larger_than_the_limit_is_still_made_but_alone():
    async with stream(3, per_stream=SIZE // 2) as run:
        for _ in range(3):
            (worker,) = busy(run)
            await answer(worker)
        assert run.got == [0, 1, 2]


@in_a_loop
async def test_with_room_it_keeps_the_pool_at_its_depth():
    async with stream(100) as run:
        assert run.pool.busy + run.pool.queued == run.pool.depth


@in_a_loop
async def test_an_error_comes_after_every_batch_before_it_and_none_after():
    async with stream(100, workers=1, seconds=QUICK) as run:
        (worker,) = run.backend.workers
        assert len(worker.jobs[0].batches) > 2
        await answer(worker, 2, QUICK, error=DataError("torn page"))
        with pytest.raises(DataError, match="torn page"):
            await run.task
        assert run.got == [0, 1]


@in_a_loop
async def test_a_job_that_kills_its_worker_is_split_to_find_the_batch():
    async with stream(100, workers=1, seconds=QUICK) as run:
        while not run.task.done():
            (worker,) = busy(run)
            fatal = any(draws.step == 9 for draws in worker.jobs[0].batches)
            await (worker.die() if fatal else answer(worker, seconds=QUICK))
        with pytest.raises(KilledWorkers, match="lost on step 9 of epoch 0"):
            await run.task
        assert run.got == list(range(9))


@in_a_loop
async def test_a_batch_of_only_bad_samples_is_asked_for_again_with_the_draws_after_it():
    async with stream(4, workers=1, stop=1) as run:
        (worker,) = run.backend.workers
        await answer(worker, 0, needs_substitutes=True)
        assert (worker.jobs[0].batches[0].step, worker.jobs[0].substitutes) == (0, [1, 2, 3, 0])
        await answer(worker)
        assert run.got == [0]
