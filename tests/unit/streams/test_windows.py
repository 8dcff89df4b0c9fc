"""The promises of a sharded dataset, through the real service, planner and worker code."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, SettingsError, StateError
from batchwire.wire.settings import Cursor
from batchwire_server import shards
from batchwire_server.ipc.shard_jobs import PrepareGroup, ReadChunks
from batchwire_server.sampling.streams.places import Mark, Place
from batchwire_server.sessions.streams import blocks, windows
from tests.support.inline_server import on_server
from tests.support.numbered_shards import Numbers, length_of, numbered, taken
from tests.support.scripted_pool import until

DATASETS = st.builds(
    Numbers,
    sizes=st.lists(st.integers(0, 25), min_size=1, max_size=6),
    window=st.sampled_from([4, 30, 200]),
    splittable=st.booleans(),
    group=st.sampled_from([None, 3, 20]),
)
BATCHING = st.one_of(
    st.fixed_dictionaries({"batch_size": st.integers(1, 6), "bucket": st.booleans()}),
    st.fixed_dictionaries({"max_tokens": st.integers(12, 50), "batch_size": st.sampled_from([None, 3])}),
)
WORLDS = st.integers(1, 5)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_SORTED_STEPS", 3)
    monkeypatch.setattr(blocks, "_BUDGET_DRAWS", 4)


def check_in_step(readings, batching):
    assert len({(len(reading.steps), reading.end) for reading in readings}) == 1
    for at, steps in enumerate(zip(*(reading.steps for reading in readings), strict=True), 1):
        assert {(step.cursor, step.last) for step in steps} == {(steps[0].cursor, at == len(readings[0].steps))}
        for numbers in (step.batch["numbers"] for step in steps):
            assert 0 < len(numbers) <= (batching["batch_size"] or 99)
            assert len(numbers) * max(map(length_of, numbers)) <= batching.get("max_tokens", 999)
        assert steps[0].last or not any(step.repeated for step in steps)


@settings(max_examples=120)
@given(DATASETS, BATCHING, BATCHING, WORLDS, WORLDS, st.booleans(), st.floats(0, 1))
def test_every_sample_comes_once_whatever_the_stop_and_the_new_world(
    dataset, old, new, ranks, new_ranks, shuffle, share
):
    pipeline = numbered(dataset)
    whole = on_server(pipeline, lambda server: server.ranks(ranks, shuffle=shuffle, **old))
    check_in_step(whole, old)
    assert sorted(taken(whole)) == dataset.numbers
    assert whole[0].end.finished and whole[0].end.draws == len(dataset.numbers)
    if not (stop := round(share * len(whole[0].steps))):
        return
    cursor = whole[0].steps[stop - 1].cursor

    async def resume(server):
        same = await server.ranks(ranks, cursor, shuffle=shuffle, **old)
        return same, await server.ranks(new_ranks, cursor, shuffle=shuffle, **new)

    same, other = on_server(pipeline, resume, workers=3)
    assert [(one.steps, one.end) for one in same] == [(one.steps[stop:], one.end) for one in whole]
    check_in_step(other, new)
    assert sorted(taken(whole, stop) + taken(other)) == dataset.numbers
    if again := len(other[0].steps) // 2:  # One rank loses its connection after the change.
        cursor = other[0].steps[again - 1].cursor
        rest = on_server(pipeline, lambda server: server.read(cursor, world_size=new_ranks, shuffle=shuffle, **new))
        assert rest.steps == other[0].steps[again:]


@settings(max_examples=40)
@given(DATASETS, BATCHING, WORLDS)
def test_the_last_step_can_be_dropped_or_left_uneven(dataset, batching, ranks):
    async def read(server):
        return await server.ranks(ranks, drop_last=True, **batching), await server.ranks(
            ranks, even_batches=False, **batching
        )

    dropped, uneven = on_server(numbered(dataset), read)
    check_in_step(dropped, batching)
    assert max(Counter(taken(dropped)).values(), default=1) == 1
    if "max_tokens" not in batching:
        per_step = ranks * batching["batch_size"]
        assert len(taken(dropped)) == len(dataset.numbers) // per_step * per_step
    assert sorted(taken(uneven)) == dataset.numbers
    assert not any(step.repeated for reading in uneven for step in reading.steps)
    assert len({reading.end for reading in uneven}) == 1


def test_without_shuffling_the_order_is_that_of_the_files():
    dataset = Numbers([30, 0, 7, 50], window=20, group=5)
    assert taken(on_server(numbered(dataset), lambda server: server.ranks(3, batch_size=4))) == dataset.numbers


def test_each_seed_and_epoch_has_its_own_order():
    async def orders(server):
        cases = [(0, 0), (0, 1), (1, 0), (0, 0)]
        return [taken(await server.ranks(1, Cursor(epoch=e), batch_size=9, shuffle=True, seed=s)) for s, e in cases]

    found = on_server(numbered(Numbers([40] * 5, window=64)), orders)
    assert found[0] == found[3]
    assert len({tuple(order[:20]) for order in found}) == 3
    assert all(len({number // 1000 for number in order[:30]}) >= 4 for order in found)


def test_ranks_share_each_read_and_a_resume_reads_nothing_before_its_window():
    pipeline = numbered(Numbers([100] * 10, window=64, group=16))

    def work(server):
        chunks = [chunk for job in server.jobs if isinstance(job, ReadChunks) for chunk in job.chunks]
        return sum(chunk.stop - chunk.start for chunk in chunks) // 10, sum(
            len(job.records) for job in server.jobs if isinstance(job, PrepareGroup)
        )

    async def whole(server):
        return await server.ranks(8, batch_size=5, shuffle=True), work(server)

    readings, done = on_server(pipeline, whole)
    assert done == (1000, 1000)

    async def rest(server):
        return await server.read(readings[0].steps[21].cursor, batch_size=5, shuffle=True), work(server)

    reading, (read, prepared) = on_server(pipeline, rest)
    assert len(taken([reading])) == 120
    assert read <= 120 + 66
    assert prepared <= 120 + 17


def test_the_first_batch_waits_for_a_quarter_of_a_window():
    async def first(server):
        step = (await server.read(batch_size=2, shuffle=True, stop=1)).steps[0]
        return Mark.read(Place.read(step.cursor.place).at[""].mark).rows

    assert on_server(numbered(Numbers([100] * 4, window=64)), first) == 16
    assert on_server(numbered(Numbers([16] * 4, window=64)), first) == 64


def test_a_start_past_the_cursor_skips_to_it():
    async def read(server):
        options = {"batch_size": 3, "shuffle": True}
        return [
            await server.read(**options),
            await server.read(start=7, stop=9, **options),
            await server.read(start=99, **options),
        ]

    whole, some, none = on_server(numbered(Numbers([20, 20])), read)
    assert (some.steps, some.end) == (whole.steps[7:9], None)
    assert (none.steps, none.end) == ([], whole.end)


def test_bad_data_is_named_or_skipped_and_counted():
    dataset = Numbers([20, 20, 20], splittable=False, bad={2011}, damaged={1})
    with pytest.raises(DataError, match=r"Shard 1 is cut short.*on_error"):
        on_server(numbered(dataset), lambda server: server.read(batch_size=4))
    reading = on_server(numbered(dataset, on_error="skip"), lambda server: server.read(batch_size=4))
    assert taken([reading]) == [number for number in dataset.numbers if number // 1000 != 1 and number != 2011]
    assert [skip.reason for skip in reading.told] == ["Shard 1 is cut short.", "Record 2011 is bad."]


def test_shards_that_all_seem_damaged_are_refused_at_start_up():
    with pytest.raises(SettingsError, match="20 of the first shards cannot be read"):
        on_server(numbered(Numbers([5] * 30, damaged=range(30)), on_error="skip"), lambda server: server.read())


def test_a_read_function_that_does_not_repeat_itself_brings_a_warning(tmp_path):
    async def warnings(server):
        return server.dataset.warnings

    (tmp_path / "data").write_bytes(bytes(range(100)))
    unseeded = shards(tmp_path / "data", lambda file: random.SystemRandom().sample(list(file.read()), 100))
    seeded = shards(tmp_path / "data", lambda file: random.sample(list(file.read()), 100))
    assert "reading the first shard twice under one seed gave other samples" in on_server(unseeded, warnings)[0]
    assert on_server(seeded, warnings) == []


def test_a_file_that_is_rewritten_to_its_size_is_noticed_in_the_current_window(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(range(50)))
    cursor = (
        on_server(shards(tmp_path, lambda file: list(file.read())), lambda server: server.read(stop=9)).steps[-1].cursor
    )
    (tmp_path / "b").write_bytes(bytes(range(50))[::-1])
    with pytest.raises(StateError, match="its current window holds other samples"):
        on_server(shards(tmp_path, lambda file: list(file.read())), lambda server: server.read(cursor))


@pytest.mark.parametrize(("splittable", "unit", "what"), [(False, 0, "shards of about"), (True, 900, "row groups of")])
def test_pieces_that_are_large_for_the_window_bring_a_note(splittable, unit, what):
    async def notes(server):
        return server.dataset.notes

    (dataset := Numbers([90] * 8, window=100, splittable=splittable)).unit_bytes = unit
    assert what in on_server(numbered(dataset), notes)[0]
    dataset.window_bytes *= 4
    assert on_server(numbered(dataset), notes) == []


def test_a_batch_whose_samples_all_fail_keeps_its_step():
    pipeline = numbered(Numbers([12]), transform=lambda number: None if 3 <= number < 8 else number, on_error="skip")
    steps = on_server(pipeline, lambda server: server.read(batch_size=4)).steps
    assert [step.batch["numbers"] for step in steps[::2]] == [[0, 1, 2], [8, 9, 10, 11]]
    assert (steps[1].skipped, steps[1].repeated, len(steps[1].batch["numbers"])) == ([4, 5, 6, 7], 1, 1)


def test_a_stream_in_which_nothing_loads_any_more_is_an_error():
    pipeline = numbered(Numbers([900] * 3, window=900), transform=lambda one: one if one < 9 else None, on_error="skip")
    with pytest.raises(DataError, match="in a row cannot be loaded"):
        on_server(pipeline, lambda server: server.read(batch_size=100))


def test_a_window_that_holds_other_samples_than_before_is_refused():
    before = on_server(numbered(Numbers([40, 40], window=80)), lambda server: server.read(batch_size=5))
    changed = numbered(Numbers([40, 40], window=80, bad={1030}), on_error="skip")
    with pytest.raises(StateError, match="its current window holds other samples"):
        on_server(changed, lambda server: server.read(before.steps[9].cursor, batch_size=5))


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"at":{"":[[0,0.5],1]}}', '{"at":{"":[null,-1]}}', '{"at":{},"block":[1]}']
)
def test_a_damaged_place_is_refused(damage):
    async def read(server):
        return await server.read(replace((await server.read()).steps[0].cursor, place=damage))

    with pytest.raises(StateError, match="damaged"):
        on_server(numbered(Numbers([5])), read)


def test_a_sampler_and_a_sample_past_the_budget_are_refused():
    with pytest.raises(SettingsError, match="is streamed"):
        on_server(numbered(Numbers([5])), lambda server: server.read(sampler="balanced"))
    with pytest.raises(SettingsError, match="max_tokens=5"):
        on_server(numbered(Numbers([50])), lambda server: server.read(max_tokens=5))


@pytest.mark.parametrize("kind", [ReadChunks, PrepareGroup])
def test_a_window_that_nobody_waits_for_is_given_up_and_can_be_read_later(kind, monkeypatch):
    monkeypatch.setattr(windows, "_RETURN_SECONDS", 0)
    dataset, stuck = Numbers([20, 20], window=200, group=3), []

    async def leave_and_return(server):
        pool = server.service.pool
        submit = pool.submit

        def hold(job, **options):
            if type(job) is not kind:
                return submit(job, **options)
            stuck.append(asyncio.get_running_loop().create_future())
            return stuck[-1]

        async with asyncio.timeout(30):
            pool.submit, reader = hold, asyncio.create_task(server.read(batch_size=5))
            await until(lambda: stuck)
            reader.cancel()
            await until(lambda: all(future.cancelled() for future in stuck))
            pool.submit = submit
            return await server.ranks(1, batch_size=5)

    assert sorted(taken(on_server(numbered(dataset), leave_and_return))) == dataset.numbers
