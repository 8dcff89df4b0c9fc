"""The dealing of an iterable dataset's batches, and the ways back to a place in them."""

import asyncio
import json
import pickle
import random
from contextlib import aclosing
from itertools import count, zip_longest

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from batchwire.errors import DataError, SettingsError, StateError, UnavailableError
from batchwire.wire.frames import ENCODINGS, PALETTE_STANDBY
from batchwire.wire.messages import Notice
from batchwire.wire.settings import Cursor, Sampling
from batchwire_server import Pipeline, mix
from batchwire_server.ipc.lane_jobs import OpenLane
from batchwire_server.sessions.streams.lanes import hub
from batchwire_server.sessions.streams.lanes.streamer import LaneStreamer
from batchwire_server.worker.lanes import shortcuts
from tests.support import ROOT, assert_same
from tests.support.apps.iterables import Noisy, Uneven, jitter
from tests.support.inline_server import InlineWorker, on_server

CALLS = []


def uneven(*lengths, **options):
    return Pipeline(Uneven(*lengths), lanes=len(lengths), **options)


def read(target, cursor=None, server=None, **asked):
    return on_server(target, lambda served: served.read(cursor, **asked), **{"probe": False, **(server or {})})


def batches(reading):
    return [step.batch for step in reading.steps]


def pairs(step):
    return [tuple(row[1:]) for row in step.batch.tolist()]


def in_turn(lengths, size, drop_last):
    """As torch takes batches from its workers."""
    each = [
        [[(own, at) for at in range(start, min(start + size, length))] for start in range(0, length, size)]
        for own, length in enumerate(lengths)
    ]
    return [batch for turn in zip_longest(*each) for batch in turn if batch and (len(batch) == size or not drop_last)]


def dealt(readings):
    steps = zip_longest(*(reading.steps for reading in readings))
    return [pairs(one) for step in steps for one in step if one is not None and not one.repeated]


LENGTHS, SIZES, RANKS = st.lists(st.integers(0, 14), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 5)


@settings(max_examples=40)
@given(LENGTHS, SIZES, RANKS, st.booleans(), st.booleans(), st.integers(0, 6))
def test_ranks_get_torchs_batches_in_turn(lengths, size, ranks, drop_last, even, start):
    asked = {"batch_size": size, "drop_last": drop_last, "even_batches": even, "start": start}
    readings = on_server(uneven(*lengths), lambda server: server.ranks(ranks, **asked), probe=False)
    expected = in_turn(lengths, size, drop_last)
    steps = len(expected) // ranks if drop_last else -(-len(expected) // ranks)
    assert dealt(readings) == expected[start * ranks : steps * ranks]
    assert {(one.end.step, one.end.finished, one.end.place) for one in readings} == {
        (steps, True, readings[0].end.place)
    }
    assert [step.last for step in readings[0].steps] == [at == steps - 1 for at in range(start, steps)]
    if even or drop_last:
        assert len({tuple(step.cursor for step in one.steps) for one in readings}) == 1


@settings(max_examples=40)
@given(LENGTHS, SIZES, RANKS, st.integers(1, 6), SIZES, RANKS)
def test_a_resume_on_any_world_size_and_batch_size_gives_everything_once(lengths, size, ranks, stop, size2, ranks2):
    before = on_server(uneven(*lengths), lambda one: one.ranks(ranks, batch_size=size, stop=stop), probe=False)
    cursor = before[0].steps[-1].cursor if before[0].steps else None
    after = on_server(uneven(*lengths), lambda one: one.ranks(ranks2, cursor, batch_size=size2), probe=False)
    got, expected = dealt(before) + dealt(after), in_turn(lengths, size, False)
    assert sorted(pair for batch in got for pair in batch) == sorted(pair for batch in expected for pair in batch)
    assert size != size2 or got == expected
    assert len({len(one.steps) for one in after}) == 1
    assert after[0].end.consumed == sum(lengths)


def test_the_order_and_a_saved_place_are_frozen():
    golden = json.loads((ROOT / "tests/fixtures/golden_lanes.json").read_text())
    target = Pipeline(DataLoader(Noisy(), batch_size=2), lanes=3)

    def shown(reading):
        return [
            {key: one.tolist() for key, one in step.batch.items()} | {"place": step.cursor.place}
            for step in reading.steps
        ]

    assert shown(read(target, Cursor(epoch=1), seed=7, stop=8)) == golden["steps"]
    assert (
        shown(read(target, Cursor.from_dict(golden["cursor"]), stop=8, server={"probe": True})) == golden["steps"][4:]
    )


def test_ranks_share_one_pass_and_a_rank_that_is_left_behind_gets_another():
    async def one_by_one(server):
        readings = [await server.read(rank=rank, world_size=2, batch_size=2) for rank in range(2)]
        return dealt(readings), sum(isinstance(job, OpenLane) for job in server.jobs)

    expected = in_turn((90, 70), 2, False)
    assert on_server(uneven(90, 70), one_by_one, probe=False) == (expected, 2)
    assert on_server(uneven(90, 70), one_by_one, probe=False, read_ahead_mb=0.004) == (expected, 4)


def test_a_stalled_rank_holds_nobody_up_and_goes_on_afterwards():
    async def work(server):
        resolved = await server.service.resolve(server.dataset, Sampling(batch_size=1, world_size=2, rank=1), Cursor())
        flow = await server.service.streamers.open(server.dataset, resolved, Cursor())
        async with aclosing(flow.results(0, 10**6, ())) as stalled:
            places = [*(await anext(stalled)).places.places]
            other = await server.read(batch_size=1, world_size=2)
            places += [place async for sent in stalled for place in sent.places.places]
        return places, [step.cursor.place for step in other.steps]

    got, expected = on_server(uneven(400, 400), work, probe=False, read_ahead_mb=0.01)
    assert (got, len(got)) == (expected, 400)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("before", ["nothing", "peek", "look", "own look", "expiry"])
def test_a_late_rank_never_gets_another_pass_of_a_dataset_that_does_not_repeat(before, exact):
    async def work(server):
        for rank in {"peek": (0, 1), "look": (0, 1), "own look": (1,)}.get(before, ()):
            await server.read(world_size=2, rank=rank, stop=1 if before == "peek" else 2)
        await server.read(world_size=2, stop=200)
        if before == "expiry":
            await asyncio.sleep(0.05)
        with pytest.raises(StateError, match="behind the others"):
            await server.read(world_size=2, rank=1, stop=5)
        return await server.ranks(2, stop=5)  # As a run that is started again.

    room = {"idle_timeout": 0.01, "session_timeout": 0.01} if before == "expiry" else {"read_ahead_mb": 0.01}
    again = on_server(Pipeline(Noisy(clock=True), exact=exact), work, **room)
    assert [len(one.steps) for one in again] == [5, 5]


def test_a_stalled_rank_gets_no_fresh_pass_of_its_own():
    async def work(server):
        resolved = await server.service.resolve(server.dataset, Sampling(batch_size=1, world_size=2, rank=1), Cursor())
        flow = await server.service.streamers.open(server.dataset, resolved, Cursor())
        async with aclosing(flow.results(0, 400, ENCODINGS)) as stalled:
            await anext(stalled)
            await server.read(batch_size=1, world_size=2, stop=400)
            return [sent async for sent in stalled]

    with pytest.raises(StateError, match="behind the others"):
        on_server(Pipeline(Noisy(clock=True), exact=False), work, read_ahead_mb=0.01)


def test_a_rank_with_other_encodings_is_told_so_where_it_cannot_have_a_pass_of_its_own():
    async def work(server):
        await server.read(world_size=2, stop=5)
        resolved = await server.service.resolve(server.dataset, Sampling(world_size=2, rank=1), Cursor())
        flow = await server.service.streamers.open(server.dataset, resolved, Cursor())
        with pytest.raises(SettingsError, match="palette=False to all ranks or to none"):
            await anext(flow.results(0, 5, (*ENCODINGS, PALETTE_STANDBY)))
        return await server.ranks(2, stop=5)  # As a run that is started again.

    assert [len(one.steps) for one in on_server(Noisy(clock=True), work)] == [5, 5]


def test_strict_false_goes_on_in_a_dataset_that_does_not_repeat():
    async def lenient(server):
        return await server.read((await server.adapt(cursor))[0], stop=6)

    cursor = read(Noisy(clock=True), stop=4).steps[-1].cursor
    rest = on_server(Noisy(clock=True), lenient)
    assert (len(rest.steps), "strict=False" in rest.told[0].message) == (2, True)


def test_lanes_are_bounded():
    async def work(server):
        for seed in range(3):  # Idle ones make way.
            await server.read(seed=seed, stop=1)
        await asyncio.gather(server.read(seed=5, stop=9), server.read(seed=6, stop=9))

    with pytest.raises(UnavailableError, match="2 of the server's max_lanes=3"):
        on_server(Pipeline(Noisy(), lanes=2), work, probe=False, max_lanes=3)


def counted(samples):
    CALLS.append(samples)
    return jitter(samples)


def test_a_replay_collates_nothing_and_leaves_all_draws_as_they_were():
    target = Pipeline(Noisy(), lanes=2, collate_fn=counted, transform=lambda one: {**one, "more": np.random.rand()})
    whole = read(target, batch_size=3, stop=40)
    assert len({float(batch["jitter"]) for batch in batches(whole)}) == 40
    for place in ({"cursor": whole.steps[35].cursor}, {"start": 36}):
        CALLS.clear()
        assert_same(batches(read(target, batch_size=3, stop=40, **place)), batches(whole)[36:])
        assert len(CALLS) < 12


def test_a_hung_lane_is_replaced_and_its_replay_shows_progress(monkeypatch):
    expected, receive, calls = batches(read(Noisy(), batch_size=3, stop=400)), InlineWorker.receive, count()

    async def hanging(worker):
        reply = await receive(worker)
        if getattr(reply.result, "made", None) and next(calls) == 1:
            await asyncio.Event().wait()
        return reply

    monkeypatch.setattr(InlineWorker, "receive", hanging)
    monkeypatch.setattr(hub, "_PROGRESS_SECONDS", 0)
    reading = read(Noisy(), batch_size=3, stop=400, server={"batch_timeout": 1})
    assert_same(batches(reading), expected)
    assert any("3 samples are left to replay" in notice.message for notice in reading.told)


class Warming:
    def __init__(self):
        self.calls = 0

    def __call__(self, samples):
        self.calls += 1
        return len(samples), self.calls > 6


def test_a_collate_function_that_keeps_state_is_replayed_too():
    target, server = uneven(20, collate_fn=Warming()), {"probe": True}
    whole = read(target, batch_size=2, server=server)
    assert batches(read(target, whole.steps[4].cursor, batch_size=2, server=server)) == batches(whole)[5:]


def test_other_data_or_other_lanes_cannot_go_on_from_a_place():
    cursor = read(uneven(9, 9), stop=8).steps[-1].cursor
    with pytest.raises(StateError, match=r"in 2 lanes.* has 3"):
        read(uneven(9, 9, 9), cursor)
    with pytest.raises(StateError, match="replay of 8 samples ends in others"):
        read(uneven(2, 9), cursor)
    fresh = read(uneven(2, 9, exact=False), cursor)
    assert (len(fresh.steps), fresh.end.consumed) == (11, 19)
    assert [(one.warning, "fresh pass" in one.message) for one in fresh.told] == [(True, True)]

    async def lenient(server):
        return await server.read((await server.adapt(cursor))[0])

    rest = on_server(uneven(2, 9), lenient, probe=False)
    assert (dealt([rest]), "strict=False" in rest.told[0].message) == ([[(1, at)] for at in range(4, 9)], True)


class Dirty(IterableDataset):
    def __iter__(self):
        yield from (0, None, 2, 3, None, 5, 6, 7)
        raise OSError("the disk is gone")


def test_bad_samples_are_skipped_and_an_iterator_that_raises_is_an_error():
    target = Pipeline(Dirty(), on_error="skip", transform=lambda number: number + 0 // (number - 5))
    reading = read(target, batch_size=2, stop=3)
    assert [(step.batch.tolist(), step.skipped) for step in reading.steps] == [
        ([0], [1]),
        ([2, 3], []),
        ([6, 7], [4, 5]),
    ]
    assert read(target, batch_size=2, start=2, stop=3).steps[0].cursor == reading.steps[2].cursor
    with pytest.raises(DataError, match=r"(?s)Sample 8 in lane 0 .*the disk is gone.*yield None"):
        read(target, batch_size=2)


class Resumable(IterableDataset):
    """With a `buffer`, its state loses what that holds."""

    def __init__(self, buffer=0):
        self.next, self.buffer = 0, buffer

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]

    def __iter__(self):
        held, offset = [], random.random()
        for number in count(self.next):
            CALLS.append(number)
            self.next = number + 1
            held.append(number)
            if len(held) > self.buffer:
                yield held.pop(0), offset + random.random()


@pytest.mark.parametrize("buffer", [0, 5])
def test_its_own_state_is_a_shortcut_only_where_the_same_samples_follow(buffer, tmp_path, monkeypatch):
    monkeypatch.setattr(shortcuts, "FIRST_SECONDS", 0)
    monkeypatch.setattr(shortcuts, "EVERY_SECONDS", 0)
    monkeypatch.setattr(shortcuts, "_COST_SHARE", float("inf"))
    server = {"cache_dir": str(tmp_path)}
    whole = read(Resumable(buffer), batch_size=50, stop=60, server=server)
    CALLS.clear()
    rest = read(Resumable(buffer), whole.steps[-2].cursor, batch_size=50, stop=60, server=server)
    assert_same(batches(rest), batches(whole)[-1:])
    assert (0 in CALLS, CALLS[0] > 0) == (buffer > 0, True)
    assert any(one.warning and "own state_dict" in one.message for one in rest.told) == (buffer == 0)


def test_a_short_replay_takes_no_shortcut(tmp_path, monkeypatch):
    monkeypatch.setattr(shortcuts, "EVERY_SECONDS", 0)
    server = {"cache_dir": str(tmp_path)}
    whole = read(Resumable(), batch_size=50, stop=20, server=server)
    CALLS.clear()
    read(Resumable(), whole.steps[-2].cursor, batch_size=50, stop=20, server=server)
    assert CALLS[0] == 0


class Cuts:
    def __getitem__(self, key):
        CALLS.append(key)
        return {"key": key, "lane": get_worker_info().id, "noise": random.random()}


class Names:
    def __iter__(self):
        assert get_worker_info() is None
        return iter(random.sample("abcdefghijk", 11))


@pytest.mark.parametrize("size", [None, 2])
def test_a_sampler_of_keys_is_spread_over_lanes_and_replayed_without_loading(size):
    target = Pipeline(DataLoader(Cuts(), sampler=Names(), batch_size=size, num_workers=2))
    whole = read(target, server={"probe": True})
    keys = [key for batch in batches(whole) for key in batch["key"]]
    assert sorted(keys) == list("abcdefghijk") != keys
    assert [int(torch.as_tensor(batch["lane"]).max()) for batch in batches(whole)[:4]] == [0, 1, 0, 1]
    CALLS.clear()
    assert_same(batches(read(target, whole.steps[3].cursor)), batches(whole)[4:])
    assert sorted(CALLS) == sorted(keys[4 * (size or 1) :])


def test_a_feed_goes_on_lap_after_lap_from_any_mark():
    async def groups(server, part, mark, most):
        streamer, found = LaneStreamer(server.service.pool, server.service.settings, server.service.budget), []
        async with aclosing(streamer.feed(server.dataset, part, 0, 0, mark)) as feed:
            while len(found) < most:
                if not isinstance(group := await anext(feed), Notice):
                    rows = group.rows.take(np.arange(len(group.rows)))
                    found.append((json.loads(json.dumps(group.mark)), [pickle.loads(row).tolist() for row in rows]))
        await streamer.close()
        return found

    async def work(server):
        whole = await groups(server, "some", None, 7)
        assert [rows[0] for _, rows in whole[:4]] == [[0, 0, 0], [0, 1, 0], [0, 0, 32], [1, 0, 0]]
        assert await groups(server, "some", whole[4][0], 3) == whole[4:]
        with pytest.raises(DataError, match="no sample in lap 0"):
            await groups(server, "none", None, 1)

    on_server(mix({"some": uneven(40, 3, transform=str), "none": uneven(0)}, {"some": 1, "none": 1}), work)
