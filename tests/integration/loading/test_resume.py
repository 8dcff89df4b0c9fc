"""A saved state goes on with the very next batch, on any server and under any cut, or is refused."""

import copy
import io
import json
import shutil
from itertools import islice

import pytest
import torch
from torch.utils import data

from batchwire import RemoteLoader, StateError
from tests.support import Server, assert_same
from tests.support.apps import resume as app
from tests.support.loading import dealt, drawn, flat, serve_module

ORDERS = {
    "sequential": ("train", {"shuffle": False}),
    "shuffled": ("train", {}),
    "weighted": ("train", {"sampler": data.WeightedRandomSampler(app.LENGTHS, app.SIZE)}),
    "balanced": ("train", {"sampler": "balanced"}),
    "bucket": ("train", {"bucket": True}),
    "budget": ("train", {"max_tokens": 160}),
    "own batches": ("train", {"sampler": "batches"}),
    "mix": ("mixed", {"batch_size": 8, "shuffle": True}),
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("resume") / "loaded.txt"


@pytest.fixture(scope="module")
def here(log):
    with serve_module(app, "--workers", 1, env={"RESUME_TEST_LOG": str(log)}) as server:
        yield server.url


@pytest.fixture(scope="module")
def there(tmp_path_factory):
    """The same script from another folder, with more workers, and with other data in `edited`."""
    folder = tmp_path_factory.mktemp("moved")
    shutil.copy(app.__file__, folder / "moved.py")
    env = {"RESUME_TEST_LOG": str(folder / "loaded.txt"), "RESUME_TEST_EDITION": "1"}
    with Server(*[f"moved.py:{name}" for name in app.SERVED], "--workers", 3, env=env, cwd=folder) as server:
        yield server.url


def state_after(steps, url, name="train", epoch=0, **options):
    with RemoteLoader(url, name, **options) as loader:
        loader.set_epoch(epoch)
        drawn(loader, steps)
        return loader.state_dict()


def resumed(state, url, name="train", **options):
    loader = RemoteLoader(url, name, **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("order", ORDERS)
def test_from_every_step_another_server_gives_the_same_bytes(here, there, order):
    name, options = ORDERS[order]
    loader = RemoteLoader(here, name, seed=5, **options)
    states, first = [loader.state_dict()], []
    for batch in loader:
        first.append(batch)
        states.append(loader.state_dict())
    assert loader.state_dict() == states[-1]
    second = list(loader)
    for step, state in enumerate(states[:-1]):
        with resumed(state, there, name, **options) as loader:
            assert len(loader) == len(first)
            assert_same(list(loader), first[step:])
            assert_same(list(loader), second)
    assert_same(list(resumed(states[-1], there, name, **options)), second)


@pytest.mark.parametrize("order", ORDERS)
def test_a_job_on_2_ranks_goes_on_with_3_and_ends_with_1_at_other_batch_sizes(here, there, order):
    name, options = ORDERS[order]
    expected = flat(dealt([drawn(RemoteLoader(here, name, rank=rank, world_size=2, **options)) for rank in range(2)]))
    state, seen, taken = RemoteLoader(here, name, **options).state_dict(), [], 0
    for url, world_size, batch_size, steps in [(here, 2, None, 1), (there, 3, 3, 2), (here, 1, 7, None)]:
        if batch_size and order != "own batches":
            options = {**options, "batch_size": batch_size}
        loaders = [resumed(state, url, name, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
        (length,) = {len(loader) for loader in loaders}
        ranks = [drawn(loader, steps) for loader in loaders]
        seen, taken = seen + flat(dealt(ranks)), taken + len(ranks[0])
        state = loaders[0].state_dict()
        assert [loader.state_dict() for loader in loaders] == [state] * world_size
    assert (seen, length) == (expected, taken)
    fresh = RemoteLoader(here, name, world_size=1, **options)
    fresh.set_epoch(1)
    assert drawn(loaders[0]) == drawn(fresh)


def test_resuming_twice_inside_epoch_2_equals_an_unbroken_run(here):
    loader = RemoteLoader(here, "train")
    unbroken = [list(loader) for _ in range(4)]
    loader, got = resumed(state_after(2, here, epoch=2), here), []
    got += islice(loader, 3)
    loader = resumed(loader.state_dict(), here)
    for epoch in (2, 3):
        loader.set_epoch(epoch)
        got += loader
    assert_same(got, unbroken[2][2:] + unbroken[3])


def test_with_no_batches_left_the_named_epoch_is_empty_and_the_next_is_whole(here):
    loader = resumed(state_after(8, here), here)
    loader.set_epoch(0)
    assert drawn(loader) == []
    assert sorted(flat(drawn(loader))) == list(range(app.SIZE))
    assert loader.last.epoch == 1


@pytest.mark.parametrize(("epoch", "steps"), [(1, 5), (2, 8), (0, 8)])
def test_set_epoch_keeps_a_restored_place_only_in_its_own_epoch(here, epoch, steps):
    loader = resumed(state_after(3, here, epoch=1), here)
    loader.set_epoch(epoch)
    assert (len(drawn(loader)), loader.last.epoch) == (steps, epoch)


def test_a_loader_can_go_back_to_its_own_earlier_state(here):
    loader = RemoteLoader(here, "train")
    states, batches = zip(*[(loader.state_dict(), loader.last.indices) for _ in loader], strict=True)
    drawn(loader, 2)
    loader.load_state_dict(states[2])
    assert loader.state_dict() == states[2]
    assert loader.peek(3)[0].tolist() == batches[3]
    assert drawn(loader) == list(batches[3:])


def test_resuming_at_step_100_000_loads_no_skipped_sample(here, there, log):
    state = {**state_after(1, there, "huge"), "step": 100_000, "consumed": 400_000}
    log.write_text("")
    with resumed(state, here, "huge") as loader:
        assert len(loader) == 250_000_000
        assert drawn(loader, 2) == [list(range(400_000, 400_004)), list(range(400_004, 400_008))]
        assert loader.last.step == 100_001
    assert min(map(int, log.read_text().split("\n")[:-1])) == 400_000


def test_a_state_has_fixed_keys_and_primitive_values_and_is_not_consumed(here):
    fresh, used = RemoteLoader(here, "train").state_dict(), state_after(2, here, max_tokens=160, seed=2**64 - 1)
    assert list(fresh) == list(used)
    assert {type(value) for value in [*fresh.values(), *used.values()]} <= {int, str, bool, type(None)}
    torch.save(used, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    (loader := RemoteLoader(here, "train", max_tokens=160)).load_state_dict(loaded)
    assert loaded == used == loader.state_dict() == copy.deepcopy(loader).state_dict()


def test_other_data_is_refused_with_both_sides_and_a_way_on(here, there):
    state, loader = state_after(2, here, "edited", epoch=3), RemoteLoader(there, "edited")
    before = loader.state_dict()
    with pytest.raises(StateError, match=rf"(?s){state['fingerprint']}.*{before['fingerprint']}.*set_epoch\(4\)"):
        loader.load_state_dict(state)
    assert loader.state_dict() == before
    loader.set_epoch(4)
    assert flat(drawn(loader)) == list(range(app.SIZE))


def test_a_fingerprint_that_the_user_sets_is_trusted(here, there):
    state = state_after(2, here, "versioned")
    assert state["fingerprint"] == "v1"
    assert flat(drawn(resumed(state, there, "versioned"))) == list(range(16, app.SIZE))


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        ({}, {"shuffle": False}, r"sampler: .* random\(size=60.* now it is sequential"),
        ({}, {"sampler": "batches"}, r"sampler: .* random\(.* now it is user\(batches\)"),
        ({"seed": 1}, {"seed": 2}, "seed: .* has 1, and now it is 2"),
        (
            {"sampler": data.WeightedRandomSampler([1] * 60, 60)},
            {"sampler": data.WeightedRandomSampler([1] * 59 + [2], 60)},
            r"weighted\(weights=\w+.* now it is weighted\(weights=",
        ),
        ({"sampler": "unrepeatable"}, {"sampler": "unrepeatable"}, "(?s)order: .*does not repeat itself"),
    ],
    ids=["shuffle", "sampler", "seed", "weights", "unrepeatable"],
)
def test_another_order_is_refused_with_both_sides(here, there, saved, now, message):
    with pytest.raises(StateError, match=message):
        resumed(state_after(2, here, **saved), there, **now)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: {"model": {}, "loader": state}, r"has the keys \['model', 'loader'\]"),
        (lambda state: None, "is a NoneType"),
        (lambda state: {**state, "version": 99}, "format 99.*Upgrade"),
        (lambda state: {key: state[key] for key in state if key != "consumed"}, "lacks consumed"),
        (lambda state: {**state, "step": -1}, "damaged"),
        (lambda state: {**state, "consumed": 61}, "draw 61, but the epoch has 60"),
    ],
)
def test_what_is_no_state_is_refused(here, damage, message):
    with pytest.raises(StateError, match=message):
        resumed(damage(state_after(2, here)), here)


@pytest.mark.parametrize("steps", [3, 10])
def test_a_mix_goes_on_with_new_weights_and_a_new_source_and_repeats_nothing(here, there, steps, caplog):
    def loader(url):
        return RemoteLoader(url, "reweighted", batch_size=40, shuffle=True)

    before, after, again = loader(here), loader(there), loader(there)
    seen = flat(drawn(before, steps))
    with pytest.raises(StateError, match="strict=False"):
        after.load_state_dict(before.state_dict())
    after.load_state_dict(before.state_dict(), strict=False)
    assert "the weights were a=3, b=1, and are a=1, b=2, c=1" in caplog.text
    seen += flat(drawn(after)) + flat(drawn(after, 4))
    assert after.state_dict()["version"] == 1
    again.load_state_dict(json.loads(json.dumps(after.state_dict())))
    seen += flat(drawn(again)) + (last := flat(drawn(again)))
    assert len(set(seen)) == len(seen)
    assert [sum(index // 1000 == part for index in last) for part in range(3)] == [100, 200, 100]
