"""The memory budget under crowds of streams: the bound holds at every turn, and every reader gets all of its bytes."""

import asyncio
import logging
import random
from contextlib import aclosing, asynccontextmanager, suppress

import pytest

from batchwire.wire.settings import Cursor, Sampling
from batchwire_server.ipc.jobs import BatchResult, MakeBatches
from batchwire_server.sampling.orders import Sequential
from batchwire_server.sampling.plan import Epoch, Plan
from batchwire_server.sampling.resolve import Defaults, resolve
from batchwire_server.sessions import read_ahead
from batchwire_server.sessions.cost import Cost
from batchwire_server.sessions.memory import budget as budget_module
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.memory.payload import Changed
from batchwire_server.sessions.read_ahead import ReadAhead
from batchwire_server.sessions.steps import PlannedSteps
from tests.support.scripted_pool import in_a_loop, scripted_pool, settle, until

SIZE = 100


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(read_ahead, "_STALL_SECONDS", (0.002, 0.002))
    monkeypatch.setattr(budget_module, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(budget_module, "_STUCK_SECONDS", 0.01)


class Crowd:
    """Streams on one budget, and workers that answer in a seeded order."""

    def __init__(self, pool, backend, total, per_stream=10**9, sizes=lambda step: SIZE, seed=0):
        self.pool, self.backend, self.budget = pool, backend, Budget(total, per_stream)
        self.sizes, self.chance, self.peak, self.salt = sizes, random.Random(seed), 0, 0
        self.slow, self.scale, self.tasks, self._costs = set(), {}, [], {}

    def batch(self, name, step):
        return random.Random(f"{name} {step} {self.salt}").randbytes(round(self.sizes(step) * self.scale.get(name, 1)))

    def results(self, name, steps, owner=None):
        plan = Plan(Epoch(Sequential(steps)), resolve(Sampling(), Defaults(size=steps)), Cursor())
        prototype, cost = MakeBatches(dataset=name, seed=0, epoch=0, batches=[]), self._costs.setdefault(owner, Cost())
        ahead = ReadAhead(self.pool, None, self.budget, cost, PlannedSteps(plan, 0, steps), prototype, owner=owner)
        return aclosing(ahead.results())

    async def read(self, name, steps, owner=None, pause=settle):
        """As the outlet sends: in pieces, with a wait after each."""
        got = bytearray()
        async with self.results(name, steps, owner) as results:
            async for _, payload in results:
                while not payload.is_sent:
                    await payload.restore()
                    got += (piece := bytes(payload.rest[: 1 + len(payload) // 2]))
                    payload.advance(len(piece))
                    await pause()
        assert got == b"".join(self.batch(name, step) for step in range(steps))

    def stall(self, name, owner=None):
        self.tasks.append(asyncio.create_task(self.read(name, 1000, owner, asyncio.Event().wait)))

    @property
    def busy(self):
        return [one for one in self.backend.workers if one.jobs and one.jobs[0].dataset not in self.slow]

    async def work(self):
        while True:
            await until(lambda: self.busy)
            job = (worker := self.chance.choice(self.busy)).jobs[0]
            batches = job.batches[: job.exactly or self.chance.choice([None, None, 1])]
            payload = b"".join(self.batch(job.dataset, draws.step) for draws in batches)
            await worker.finish(BatchResult(count=len(batches), seconds=0.005 * len(batches)), payload)
            real = sum(len(reply.payload) for one in self.backend.started for reply in one.replies)
            assert real == self.budget.used
            worker.replies[:] = [reply for reply in worker.replies if not reply.released]
            self.peak = max(self.peak, real)

    async def quiet(self):
        await until(lambda: self.budget.used and not self.busy)


@asynccontextmanager
async def crowd(total, workers=3, **options):
    async with scripted_pool(workers) as (pool, backend), asyncio.TaskGroup() as group:
        run = Crowd(pool, backend, total, **options)
        run.tasks.append(group.create_task(run.work()))
        yield run
        for task in run.tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        assert (run.budget.used, pool.queued) == (0, 0)


@pytest.mark.parametrize("seed", range(6))
@in_a_loop
async def test_ranks_in_lock_step_stalled_neighbours_and_rare_large_batches_stay_within_the_bound(seed):
    chance = random.Random(seed)
    large = set(chance.sample(range(12), 2))
    total = chance.choice([7, 12, 30]) * SIZE
    async with crowd(total, sizes=lambda step: 6 * SIZE if step in large else SIZE + step, seed=seed) as run:
        for number in range(chance.randrange(4)):
            run.stall(f"rude {number}", owner=number)
        ranks, arrived = 8, [0] * 8

        async def rank(number):
            async def barrier():
                arrived[number] += 1
                await until(lambda: min(arrived) >= arrived[number])

            await asyncio.sleep(chance.random() / 50)
            await run.read(f"rank {number}", 12, "large job", barrier)
            arrived[number] = 10**6

        await asyncio.gather(*map(rank, range(ranks)), run.read("other", 40, "small job"))
        assert run.peak <= total and run.budget.taken_back


@in_a_loop
async def test_nothing_is_taken_back_while_there_is_room():
    async with crowd(1000 * SIZE) as run:
        run.stall("paused", "one")
        await asyncio.gather(*(run.read(f"rank {rank}", 30, "other") for rank in range(4)))
        assert run.budget.taken_back == 0


@pytest.mark.parametrize(("per_stream", "most"), [(3 * SIZE, 3 * SIZE), (10**6, 5 * SIZE)])
@in_a_loop
async def test_a_lone_stream_gets_its_own_limit_or_half_of_all(per_stream, most):
    async with crowd(10 * SIZE, workers=4, per_stream=per_stream) as run:
        run.stall("paused")
        await run.quiet()
        assert run.budget.used == most


@in_a_loop
async def test_a_job_of_many_ranks_leaves_room_for_one_that_has_yet_to_come():
    async with crowd(16 * SIZE) as run:
        for rank in range(40):
            run.stall(f"rank {rank}", "large job")
        await until(lambda: run.budget.taken_back > 20)
        assert run.budget.used <= 14 * SIZE


@pytest.mark.parametrize("owners", [1, 2])
@in_a_loop
async def test_ranks_that_read_slowly_but_never_stall_make_way_once_for_another_job(owners, monkeypatch):
    monkeypatch.setattr(read_ahead, "_STALL_SECONDS", (3600, 3600))
    async with crowd(16 * SIZE, sizes=lambda step: 3 * SIZE) as run:
        for rank in range(12):
            run.stall(f"rank {rank}", rank % owners)
        await until(lambda: run.budget.used >= 12 * SIZE and not run.pool.busy)
        run.scale["other"], before = 5 / 3, run.budget.taken_back
        await run.read("other", 30, "other")
        assert run.budget.taken_back < before + 10 and run.peak <= 16 * SIZE


@in_a_loop
async def test_what_is_promised_to_slow_jobs_holds_back_no_other_owner():
    async with crowd(10 * SIZE, workers=30) as run:
        await asyncio.gather(*(run.read("warm", 1, number) for number in range(12)))
        run.slow = {"slow"}
        for number in range(10):
            run.stall("slow", number)
        await until(lambda: run.pool.busy == 10)
        await run.read("other", 3, 11)


@in_a_loop
async def test_batches_larger_than_the_bound_are_made_one_at_a_time_with_a_warning(caplog):
    async with crowd(10 * SIZE, sizes=lambda step: 25 * SIZE) as run:
        await asyncio.gather(*(run.read(f"rank {rank}", 3, "job") for rank in range(4)))
        assert run.peak == 25 * SIZE
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "does not fit memory_mb" in warning


@pytest.mark.parametrize("sent", [0, 10])
@in_a_loop
async def test_a_batch_that_comes_out_differently_is_never_joined_to_its_first_making(sent):
    async with crowd(SIZE) as run, run.results("random", 2, "one") as results:
        _, payload = await anext(results)
        payload.advance(sent)
        await run.read("other", 1, "other")
        assert not payload.is_held
        run.salt = 1
        if sent:
            with pytest.raises(Changed):
                await payload.restore()
        else:
            await payload.restore()
            assert bytes(payload) == run.batch("random", 0)


class Store:
    def __init__(self, used, idle):
        self.used, self.idle = used, idle

    @property
    def bytes(self):
        return self.used + self.idle

    def shed(self):
        self.idle = 0


@in_a_loop
async def test_a_store_that_grows_has_its_room_at_once_even_from_trainers_that_are_reading(monkeypatch):
    monkeypatch.setattr(read_ahead, "_STALL_SECONDS", (600, 600))
    async with crowd(8 * SIZE) as run:
        go_on = asyncio.Event()
        readers = asyncio.gather(*(run.read(f"job {job}", 3, job, go_on.wait) for job in range(8)))
        await until(lambda: run.budget.used == 8 * SIZE)
        run.budget.stores.add(store := Store(5 * SIZE, 0))
        run.budget.measure()
        assert run.budget.used <= 8 * SIZE
        store.used = 0
        run.budget.measure()
        go_on.set()
        await readers


@pytest.mark.parametrize(("used", "idle", "room"), [(100, 300, 600), (100, 700, 900), (900, 0, 250)])
def test_stores_take_their_memory_from_batches_but_leave_a_quarter(used, idle, room, caplog):
    budget = Budget(1000, 1000)
    budget.stores.add(store := Store(used, idle))
    budget.measure()
    assert (budget.room, budget.used) == (room, store.bytes)
    assert ("Raise memory_mb" in caplog.text) == (used == 900)
