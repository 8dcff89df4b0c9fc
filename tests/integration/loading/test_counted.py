"""`steps_per_epoch` over a map-style dataset. An epoch of `numbers` has 13 steps."""

import pickle
from itertools import islice

import pytest

from batchwire import NotFoundError, RemoteLoader, SettingsError, StateError
from batchwire.delivery.devices import Delivery
from batchwire.transport.connection import Connection
from tests.support.loading import dealt, drawn, flat


@pytest.fixture(scope="module")
def run(server):
    with RemoteLoader(server.url, "numbers") as loader:
        return [batch for _ in range(8) for batch in drawn(loader)]


@pytest.mark.parametrize("steps", [1, 5, 13, 30])
def test_each_loop_goes_on_where_the_last_ended(remote, run, steps):
    loader = remote(steps_per_epoch=steps)
    assert len(loader) == steps
    assert [drawn(loader) for _ in range(3)] == [run[number * steps :][:steps] for number in range(3)]


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "staged ahead"])
def test_loops_that_are_never_exhausted_share_one_connection(remote, monkeypatch, ahead):
    opened, stream = [], Connection.stream
    monkeypatch.setattr(Connection, "stream", lambda *arguments: opened.append(1) or stream(*arguments))
    monkeypatch.setattr(Delivery, "ahead", ahead)
    loader, loops = remote("endless", steps_per_epoch=3), []
    for number in range(4):
        loader.set_epoch(number)
        loops.append(iter(loader))
        assert [int(batch) for batch in islice(loops[-1], 3)] == [3 * number + step for step in range(3)]
    assert (len(opened), list(loops[0]), loader.state_dict()["epoch"]) == (1, [], 3)


def test_any_loop_can_be_named(remote, run):
    loader = remote(steps_per_epoch=5)
    for number in 9, 9, 2, 17, 0:
        loader.set_epoch(number)
        assert loader.peek(4).tolist() == run[5 * number + 4]
        assert drawn(loader) == run[5 * number :][:5]
    with pytest.raises(NotFoundError, match="no step 5"):
        loader.peek(5)
    loader.set_epoch(13 * 10**9)
    assert (len(drawn(loader)), loader.last.epoch) == (5, 5 * 10**9)


def test_epochs_of_varying_length_are_counted_one_by_one(remote):
    loader = remote("named", sampler="longer", steps_per_epoch=4)
    loader.set_epoch(2)
    assert flat(drawn(loader)) == [3, 0, 1, 2]


def test_ranks_that_leave_at_different_steps_begin_the_next_loop_together(remote, run):
    ranks = [remote(steps_per_epoch=3, rank=rank, world_size=2) for rank in range(2)]
    drawn(ranks[0], 1), drawn(ranks[1])
    with pytest.warns(UserWarning, match="Epoch 0 was left at step 1"):
        assert dealt([drawn(loader) for loader in ranks]) == run[6:12]
    assert ranks[0].state_dict() == ranks[1].state_dict()


@pytest.mark.parametrize("taken", [0, 3, 5])
def test_a_state_or_a_pickle_resumes_in_mid_loop(remote, run, taken):
    loader = remote(steps_per_epoch=5)
    fresh = loader.state_dict()
    drawn(loader), drawn(loader), loader.set_epoch(2), drawn(loader, taken)
    state = pickle.loads(pickle.dumps(loader)).state_dict()
    assert (state.keys(), state["version"], state["epoch"], state["step"]) == (fresh.keys(), 2, 2, taken)
    named, unnamed = remote(steps_per_epoch=5), remote(steps_per_epoch=5)
    named.load_state_dict(state), unnamed.load_state_dict(state), named.set_epoch(2)
    assert [drawn(named), drawn(named)] == [run[10 + taken : 15], run[15:20]]
    assert drawn(unnamed) == (run[10 + taken : 15] or run[15:20])


def test_another_world_size_goes_on_but_cannot_go_back(remote, run):
    loader = remote(steps_per_epoch=3)
    drawn(loader), drawn(loader), drawn(loader, 1)
    ranks = [remote(steps_per_epoch=3, rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    assert dealt([drawn(rank) for rank in ranks]) == run[7:11]
    ranks[1].load_state_dict(ranks[0].state_dict())
    for rank in ranks:
        rank.set_epoch(1)
        with pytest.raises(StateError, match="cannot go back to epoch 1"):
            drawn(rank)


@pytest.mark.parametrize(("before", "after", "left"), [(5, 8, 5), (None, 8, 5), (5, None, 10), (3, 8, 8)])
def test_another_count_needs_strict_false_and_misses_nothing(remote, run, caplog, before, after, left):
    loader, resumed = remote(steps_per_epoch=before), remote(steps_per_epoch=after)
    drawn(loader, 3)
    with pytest.raises(StateError, match=rf"(?s)has {before}, and now it is {after}.*strict=False"):
        resumed.load_state_dict(loader.state_dict())
    resumed.load_state_dict(loader.state_dict(), strict=False)
    assert "steps_per_epoch" in caplog.text
    assert drawn(resumed) == run[3:][:left]


def test_repeats_are_warned_of_once(remote):
    with pytest.warns(UserWarning, match="repeats some") as caught:
        assert len(drawn(remote("bare", steps_per_epoch=10, rank=1, world_size=2))) == 10
    assert len(caught) == 1


def test_what_cannot_be_counted_is_refused(remote):
    for loader in remote("empty", steps_per_epoch=2), remote(steps_per_epoch=2, batch_size=99, drop_last=True):
        for number in 0, 3:
            loader.set_epoch(number)
            with pytest.raises(SettingsError, match="has no batch"):
                drawn(loader)
    with pytest.raises(SettingsError, match="out of step"):
        drawn(remote(steps_per_epoch=2, rank=0, world_size=2, even_batches=False))
    with pytest.raises(SettingsError, match="steps_per_epoch must be an integer of at least 1"):
        remote(steps_per_epoch=0)
    assert len(remote(steps_per_epoch=2, drop_last=True).sampler) == 8
