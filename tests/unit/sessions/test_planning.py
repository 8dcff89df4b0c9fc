"""What is costly in a plan is done once, off the event loop, only while it is wanted, and within `plan_mb`."""

import asyncio
import gc
import pickle
import threading
import time
import tracemalloc
import weakref
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire.errors import LimitError, UnavailableError
from batchwire.wire.settings import Batching, Cursor, SamplerSpec, Sampling, pack_numbers
from batchwire_server import Pipeline
from batchwire_server.config.server import MB
from batchwire_server.ipc.jobs import ReadLabels, ReadLengths, RunSampler
from batchwire_server.sampling import by_length, orders
from batchwire_server.sampling.keys import uniform
from batchwire_server.sampling.pieces import PIECE, Abandoned, pieces
from batchwire_server.sampling.samplers import build_order, mix_sampler
from batchwire_server.sessions.once import once
from batchwire_server.sessions.planning.large_steps import LargeSteps
from batchwire_server.sessions.planning.threads import in_thread
from tests.support.inline_server import inline_server
from tests.support.scripted_pool import in_a_loop, settle, until


@asynccontextmanager
async def planning(target, **options):
    async with inline_server(target, **options) as server:

        async def plan(cursor=None, **sampling):
            resolved = await server.service.resolve(server.dataset, Sampling(**sampling), cursor or Cursor())
            return await server.service.planner.plan(server.dataset, resolved, cursor or Cursor())

        server.plan, server.kept = plan, server.service.planner.kept
        yield server


def texts(size, **options):
    return Pipeline(range(size), lengths=np.arange(size) * 7 % 50 + 1, **options)


@pytest.mark.parametrize("replacement", [True, False])
@in_a_loop
async def test_short_epochs_from_many_weights_keep_no_copy_each(replacement):
    weights = np.random.default_rng(0).random(200_000)
    spec = SamplerSpec(kind="weighted", weights=pack_numbers(weights, "<f8"), num_samples=8, replacement=replacement)
    async with planning(range(len(weights))) as server:
        await server.plan(sampler=spec)
        tracemalloc.start()
        try:
            held = [await server.plan(Cursor(epoch=epoch), sampler=spec) for epoch in range(1, 7)]
            gc.collect()
            grown = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert len({tuple(plan.batch(0).indices) for plan in held}) == 6
    assert grown < 3 * weights.nbytes  # The sampler itself, and the copy in the last request.


@in_a_loop
async def test_balanced_epochs_share_their_classes():
    async with planning(Pipeline(range(5000), labels=np.arange(5000) % 3)) as server:
        sizes = {
            (await server.plan(Cursor(epoch=epoch), sampler="balanced")) and server.kept.nbytes for epoch in range(9)
        }
    assert len(sizes) == 1 and sum(isinstance(job, ReadLabels) for job in server.jobs) == 1


@in_a_loop
async def test_orders_stay_within_plan_mb_whether_spare_or_in_use():
    async with planning(texts(MB // 8 // 4), plan_mb=1) as server:  # Room for its lengths and three orders.
        for seed in range(6):
            await server.plan(bucket=True, shuffle=True, seed=seed)
            assert 0 < server.kept.nbytes <= MB
        held = [await server.plan(bucket=True, shuffle=True, seed=seed) for seed in range(3)]
        with pytest.raises(UnavailableError, match="plan_mb=1"):
            await server.plan(bucket=True, shuffle=True, seed=3)
        assert (await server.plan(bucket=True, shuffle=True, seed=0)).epoch is held[0].epoch
        held.pop()
        await until(lambda: server.kept.nbytes < MB)  # The thread that made it may hold it for a moment.
        await server.plan(bucket=True, shuffle=True, seed=3)
        with pytest.raises(LimitError, match="plan_mb=1"):
            await server.plan(bucket=True, sampler=SamplerSpec(kind="random", num_samples=MB))


@pytest.mark.parametrize("batch_size", [8, 5000])
@in_a_loop
async def test_a_stream_lets_go_of_its_order_without_the_collector(batch_size):
    async with planning(texts(20_000)) as server:
        service, plan = server.service, await server.plan(bucket=True, batch_size=batch_size)
        resolved, order = plan.settings, weakref.ref(plan.epoch)
        del plan
        gc.disable()
        try:
            session = service.commons.new_session(server.dataset, service.variant, resolved, "", None)
            async with aclosing(service.stream(session, server.dataset, resolved, Cursor(), None, None, ())) as frames:
                await anext(frames), await anext(frames)
            server.kept._recent.clear()
            await until(lambda: order() is None)
        finally:
            gc.enable()


@in_a_loop
async def test_tiny_orders_do_not_pile_up():
    async with planning(texts(4)) as server:
        sizes = [await server.plan(Cursor(epoch=epoch), bucket=True) and server.kept.nbytes for epoch in range(80)]
    assert sizes[-1] == sizes[-10] > sizes[0]


@pytest.mark.parametrize("batching", [{"max_tokens": 200}, {"sampler": "pairs"}], ids=["budget", "batch sampler"])
@in_a_loop
async def test_a_resume_on_512_ranks_is_cut_once_for_all_their_requests(batching):
    async with planning(texts(6000, samplers={"pairs": np.arange(6000).reshape(-1, 2).tolist()})) as server:
        first = await server.plan(**batching)
        saved = replace(first.cursor, step=3, consumed=first.batch(2).consumed)
        plans = await asyncio.gather(
            *(server.plan(saved, rank=rank, world_size=512, **batching) for rank in range(512))
        )
        cut, later = plans[0]._batches, replace(plans[0].cursor, step=4, consumed=plans[0].batch(3).consumed)
        assert all(plan._batches is cut for plan in plans)
        del plans
        assert (await server.plan(later, rank=7, world_size=512, **batching))._batches is cut
        assert (await server.plan(saved, world_size=3, **batching))._batches is not cut
    assert sum(isinstance(job, RunSampler) for job in server.jobs) == ("sampler" in batching)


class Slow:
    def __init__(self):
        self.seconds, self.loaded = 0, []

    def __len__(self):
        return 200

    def __getitem__(self, index):
        time.sleep(self.seconds)
        self.loaded.append(index)
        return np.zeros(1 + index % 9)


@in_a_loop
async def test_measuring_ends_with_its_last_caller_and_goes_on_from_there():
    async with planning(Pipeline(data := Slow(), collate_fn=list), workers=1) as server:
        data.seconds, data.loaded = 0.02, []
        first, second = (asyncio.create_task(server.plan(bucket=True, seed=seed)) for seed in range(2))
        await until(lambda: data.loaded)
        first.cancel()
        before = len(data.loaded)
        await until(lambda: len(data.loaded) > before + 9)
        second.cancel()
        await settle()
        before = len(server.jobs)
        await settle()
        assert len(server.jobs) == before and len(data.loaded) < 200
        # The worker had time for three samples at most, whatever it was asked for.
        assert len(data.loaded) <= 3 * sum(isinstance(job, ReadLengths) for job in server.jobs)
        data.seconds = 0
        assert (await server.service.planner.lengths.padded(server.dataset)).tolist() == [1 + n % 9 for n in range(200)]
        assert len(data.loaded) <= 200 + 6  # Those of the two jobs that were under way come again.


@in_a_loop
async def test_a_caller_who_comes_as_the_last_one_leaves_gets_a_run_of_its_own():
    cache, gate = {}, asyncio.Event()
    leaving = asyncio.create_task(once(cache, "key", gate.wait))
    await settle()
    leaving.cancel()
    coming = asyncio.create_task(once(cache, "key", gate.wait))
    await settle()
    gate.set()
    assert await coming


@in_a_loop
async def test_a_thread_ends_with_its_caller():
    began, ended = threading.Event(), threading.Event()

    def endless():
        try:
            for _ in pieces(30_000, 1):
                began.set()
                time.sleep(0.001)
        except Abandoned:
            ended.set()

    work = asyncio.create_task(in_thread(10**9, endless))
    await until(began.is_set)
    work.cancel()
    await until(ended.is_set)


@in_a_loop
async def test_large_batches_are_read_off_the_event_loop_in_pieces_and_reach_workers_as_lists():
    async with planning(range(9000)) as server:
        plan = await server.plan(batch_size=100_000, sampler=SamplerSpec(kind="random", num_samples=250_000))
    expected, read, reads = list(plan.batches(0, 3)), plan.epoch.order.at, []
    plan.epoch.order.at = lambda positions: (
        reads.append((threading.current_thread(), len(positions))) or read(positions)
    )
    steps, taken = LargeSteps(plan, 0, 9), []
    while await steps.more():
        taken += steps.take(steps.left)
    assert pickle.loads(pickle.dumps(taken)) == expected and not isinstance(taken[0].indices, list)
    assert all(thread is not threading.current_thread() and count <= PIECE for thread, count in reads)


@pytest.mark.parametrize("schedule", [(), ((700, (1.0, 1.0, 0.0)),)], ids=["steady", "scheduled"])
def test_a_mix_gives_the_same_draws_to_one_rank_of_many_as_to_a_reader_of_all(schedule):
    sampler = mix_sampler((3, 900, 70_000), (1.0, 2.0, 4.0), 2**40, True, schedule, ("a", "b", "c"))
    order, starts = build_order(sampler, 1, 0), [2**35 + 9, 0, 690, 2**32 - 5, 5000, 2**39]
    scattered = order.at(np.add.outer(starts, np.arange(20)).ravel())
    wide = [order.at(np.arange(max(0, start - 300), start + 20))[-20:] for start in starts]
    assert np.array_equal(scattered, np.concatenate(wide))


@pytest.mark.parametrize("draws", [1, 50, 70_000, 140_000])
def test_weights_that_are_drawn_in_pieces_give_the_order_of_one_sort(draws):
    weights = np.random.default_rng(0).random(3 * PIECE + 5) * (np.arange(3 * PIECE + 5) % 4 > 0)
    some = np.flatnonzero(weights)
    waits = orders._log(-orders._log(uniform(7, some) * (1 - 2.0**-50) + 2.0**-53)) - orders._log(weights[some])
    drawn = orders.weighted_without_replacement(weights, draws, 7).indices
    assert np.array_equal(drawn, some[np.argsort(waits, kind="stable")[:draws]])


@settings(max_examples=50)
@given(st.lists(st.integers(1, 70) | st.integers(1, 5000), max_size=60), st.none() | st.integers(1, 9))
def test_a_budget_fills_its_batches_from_the_longest_band_down(lengths, batch_size):
    def band(place):
        unit = 1 << max((lengths[place] - 1).bit_length() - 5, 0)
        return -(-lengths[place] // unit) * unit

    waiting, expected = sorted(range(len(lengths)), key=band, reverse=True), []
    while waiting:
        rows = min(max(5000 // band(waiting[0]), 1), batch_size or 99)
        expected.append(waiting[:rows])
        del waiting[:rows]
    cut = Batching(max_tokens=5000, batch_size=batch_size)
    positions, bounds = by_length.budget_positions(np.array(lengths, np.int64), cut, 0)
    assert sorted(one.tolist() for one in np.split(positions, bounds)[1:-1]) == sorted(expected)
