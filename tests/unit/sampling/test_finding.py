"""The steps that are found for a sample are those of the forward plan, for every order."""

import asyncio
import threading
from collections import defaultdict
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire.wire.settings import Batching, Cursor, SamplerSpec, Sampling
from batchwire_server.sampling.laps import UNMIXED, Source
from batchwire_server.sampling.orders import Replaced
from batchwire_server.sampling.permutation import Permutation
from batchwire_server.sampling.plan import Epoch, Plan
from batchwire_server.sampling.recipes import Recipe
from batchwire_server.sampling.resolve import Defaults, resolve
from batchwire_server.sampling.runs import History, Run, RunOrder, Stretch
from batchwire_server.sampling.samplers import build_order, checked_sampler, mix_sampler
from batchwire_server.sessions.lookup import search
from batchwire_server.sessions.lookup.steps import find_steps
from tests.support.sampling import SAMPLERS, Case, cuts, saved_after, steps_of

_WEIGHTS = st.lists(st.sampled_from([0, 0.1, 1, 3, 7.5]), min_size=3, max_size=3).filter(any).map(tuple)


def assert_inverts(order, size, start):
    drawn = order.at(np.arange(len(order)))
    for index in range(size):
        assert list(order.find(index, start)) == [at for at in np.flatnonzero(drawn == index) if at >= start]


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 2**13, 2**13 + 1, 70_000, 10**9, 2**53])
def test_a_shuffle_has_an_inverse(size):
    shuffle, positions = Permutation(size, 5), np.random.default_rng(0).integers(size, size=500)
    for some in (positions, positions[:1]):  # Many are worked out from tables.
        np.testing.assert_array_equal(shuffle.positions_of(shuffle.at(some)), some)


@pytest.mark.parametrize("sampler", [*SAMPLERS, "user batches"])
@settings(max_examples=12)
@given(size=st.integers(1, 24), seed=st.integers(0, 3), data=st.data())
def test_the_steps_are_those_of_the_plan_also_after_a_resume_with_other_settings(sampler, size, seed, data):
    options = cuts("own") if sampler == "user batches" else st.sampled_from(["fixed", "bucket", "budget"]).flatmap(cuts)
    case = Case(sampler, size, seed)
    plans = case.plans(Cursor(epoch=seed), **data.draw(options))
    if (steps := steps_of(plans)) and data.draw(st.booleans(), "resumed"):
        plans = case.plans(saved_after(plans[0], data.draw(st.sampled_from(steps))[0]), **data.draw(options))
    expected, first = defaultdict(list), plans[0].cursor
    for rank, plan in enumerate(plans):
        for batch in plan.batches(first.cut_step, plan.steps):
            for row, index in enumerate(batch.indices):
                expected[index].append((batch.step, rank, row, False))
    left_out = plans[0].epoch.order.at(np.arange(max(first.cut_draw, plans[0].batched_draws), plans[0].draws))

    async def check():
        for index in range(size):
            found = await find_steps(plans[-1], index)
            assert (found.rows, found.rest) == (sorted(expected[index]), None)
            assert found.dropped == left_out.tolist().count(index)

    asyncio.run(check())


@pytest.mark.parametrize("span", [(0, 9, 1), (-9, 9, 2), (8, -10, -1), (3, 3, 1)], ids=str)
def test_a_range_is_inverted(span):
    assert_inverts(build_order(checked_sampler(SamplerSpec(kind="sequential", index_range=span), 9), 0, 0), 9, 2)


@settings(max_examples=40)
@given(
    sizes=st.tuples(*[st.integers(1, 6)] * 3),
    weights=_WEIGHTS,
    later=st.dictionaries(st.integers(1, 120), _WEIGHTS, max_size=3),
    epoch=st.sampled_from([0, 1, 2, 10**9]),
    shuffle=st.booleans(),
    start=st.integers(0, 20),
)
def test_a_mix_is_inverted_through_its_schedule(sizes, weights, later, epoch, shuffle, start):
    sampler = mix_sampler(sizes, weights, 40, shuffle, tuple(sorted(later.items())), ("a", "b", "c"))
    assert_inverts(build_order(sampler, 3, epoch), sum(sizes), start)


@settings(max_examples=60)
@given(
    size=st.integers(1, 5),
    growth=st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)), max_size=3),
    number=st.sampled_from([UNMIXED, 2]),
    shuffle=st.booleans(),
    start=st.integers(0, 30),
)
def test_a_source_that_has_grown_is_inverted(size, growth, number, shuffle, start):
    source, taken = Source("a", number, ((0, size),)), 0
    for draws, added in growth:
        source = source.grown(source.size + added, taken := taken + draws)
    drawn = source.read(np.arange(200), 7, shuffle)
    for sample in range(source.size):
        expected = [at for at in np.flatnonzero(drawn == sample) if at >= start][:4]
        assert list(islice(source.find(sample, start, 7, shuffle), 4)) == expected


@settings(max_examples=20)
@given(before=_WEIGHTS, after=_WEIGHTS, epoch=st.integers(2, 3), start=st.integers(0, 30))
def test_a_run_whose_sources_have_moved_is_inverted(before, after, epoch, start):
    sources = Source("a", 0, ((0, 4),), 9), Source("b", 1, ((0, 3), (5, 6)), 7), Source("c", 2, ((0, 2),), 1)
    history = History(2, 17, 45, sources, (2, 0, 1), (Stretch(13, ((0, before),), (0, 1, 2)),))
    assert_inverts(RunOrder(Run(Recipe((2, 4, 6), ((0, after),), 40, True), history), 1, epoch), 12, start)


@pytest.mark.parametrize("mix", [None, ((10**9 - 5000, 5000), (1e6, 1.0), 10**9)], ids=["plain", "mix"])
def test_a_billion_samples_need_no_scan(mix, monkeypatch):
    asked = Sampling(batch_size=32, shuffle=True, world_size=512, rank=77)
    resolved = resolve(asked, Defaults(size=10**9, mix=mix))
    plan = Plan(Epoch(build_order(resolved.sampler, 0, 0)), resolved, Cursor())
    index = plan.batch(61_000).indices[9]
    monkeypatch.setattr(type(plan.epoch.order), "at", None)
    found = asyncio.run(find_steps(plan, index))
    assert (found.rows, found.rest) == ([(61_000, 77, 9, False)], None)


@pytest.mark.parametrize("sampler", ["replaced", "laps"])
def test_a_search_that_is_cut_says_where_and_goes_on_from_there(sampler, monkeypatch):
    for name, value in {"MOST_FOUND": 1, "MOST_SCANNED": 7, "_SCANNED_AT_ONCE": 3}.items():
        monkeypatch.setattr(search, name, value)
    order = Case(sampler, 30).unarranged(0).order
    drawn = order.at(np.arange(len(order)))
    index, positions, rests = int(np.bincount(drawn).argmax()), [], [0]
    while rests[-1] is not None:
        found, rest = asyncio.run(search.find_draws(order, index, rests[-1]))
        positions, rests = positions + found, [*rests, rest]
    assert positions == np.flatnonzero(drawn == index).tolist()
    assert len(rests) > 3


def test_repeats_count_towards_the_bound_on_an_answer():
    (plan,) = Case("laps", 1).plans(Cursor())
    resolved = replace(plan.settings, cut=Batching(batch_size=1, world_size=3000))
    found = asyncio.run(find_steps(Plan(plan.epoch, resolved, Cursor()), 0))
    assert (len(found.rows), found.rest) == (1200, 2)  # Each of the five draws is on 600 ranks.


def test_a_scan_runs_off_the_event_loop_and_ends_with_its_caller():
    begun, cancelled, threads = threading.Event(), threading.Event(), []

    class Watched(Replaced):
        def at(self, positions):
            threads.append(threading.current_thread())
            begun.set()
            cancelled.wait(30)
            return super().at(positions)

    async def cancel():
        task = asyncio.create_task(search.find_draws(Watched(10**9, 0, 10**9), 3, 0))
        await asyncio.to_thread(begun.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        await asyncio.sleep(0.05)

    asyncio.run(cancel())
    assert len(threads) == 1
    assert threads[0] is not threading.main_thread()
