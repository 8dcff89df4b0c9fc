import warnings
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from batchwire import RemoteLoader
from batchwire.errors import DataError, SettingsError, StateError
from tests.support import Server, assert_same, get_json, wait_until
from tests.support.apps import iterables as app

NAMES = "inline", "one", "three", "unbatched", "pictures", "bare", "noisy", "clocked", "inexact"

pytestmark = pytest.mark.filterwarnings("ignore:.*(same seed gave other|worker processes in total)")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(faults):
    flags = "--workers", 2, "--idle-timeout", 1, "--session-timeout", 5
    with Server(*(f"{app.__file__}:{name}" for name in NAMES), *flags, env={"FAULTS": str(faults)}) as running:
        yield running


@pytest.mark.parametrize("name", NAMES[:5])
def test_batches_are_the_local_loaders(server, name):
    local = getattr(app, name)
    with RemoteLoader(server.url, name) as loader:
        for epoch in range(2):
            getattr(local.dataset, "set_epoch", int)(epoch)
            assert_same(list(loader), list(local))


def test_a_bare_dataset_takes_the_trainers_batch_size(server):
    with RemoteLoader(server.url, "bare", batch_size=3) as loader:
        assert_same(list(loader), list(DataLoader(app.bare, batch_size=3)))


@pytest.mark.parametrize("asked", [{"shuffle": True}, {"bucket": True}, {"max_tokens": 64}])
def test_an_order_that_needs_an_index_is_refused(server, asked):
    with pytest.raises(SettingsError, match=f"{next(iter(asked))}.* cannot be set"):
        list(RemoteLoader(server.url, "three", **asked))


def test_a_preview_shows_the_batch_of_a_step(server):
    shown = get_json(server.url, "/v1/datasets/three/batches/3")
    assert (shown["step"], shown["indices"]) == (3, [12, 13, 14, 15])
    assert shown["fields"]["value"]["values"][0] == [0, 2, 4]


def test_a_killed_lane_changes_nothing(server, faults):
    (faults / "kill-300").touch()
    with RemoteLoader(server.url, "noisy", seed=1) as loader:
        got = list(islice(loader, 80))
    assert "on lane 0 of epoch 0 of 'noisy'" in server.output
    with RemoteLoader(server.url, "noisy", seed=1, world_size=2, rank=0, drop_last=True) as loader:
        assert_same(list(islice(loader, 40)), got[::2])


def test_a_sample_that_always_kills_its_lane_is_an_error_after_the_batches_before_it(server, faults):
    (fault := faults / "kill-200").write_text("always")
    got = []
    with RemoteLoader(server.url, "noisy", seed=4) as loader, pytest.raises(DataError, match="lost on lane 0"):
        got.extend(loader)
    fault.unlink()
    assert len(got) == 40


def test_a_dataset_that_does_not_repeat_needs_leave_for_a_fresh_pass(server, faults):
    assert "clocked: the same seed gave other samples" in server.output
    (faults / "clock-10000").touch()
    with RemoteLoader(server.url, "clocked") as loader, pytest.raises(StateError, match="exact=False"):
        list(islice(loader, 3000))
    (faults / "clock-10000").touch()
    with RemoteLoader(server.url, "inexact") as loader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        numbers = torch.cat([batch["number"] for batch in islice(loader, 2100)])
    assert (numbers == 0).sum() == 2
    assert any("fresh pass, in which" in str(one.message) for one in caught)


def test_idle_lanes_end(server):
    with RemoteLoader(server.url, "noisy", seed=2) as loader:
        loop = iter(loader)
        next(loop), next(loop)  # One from each lane.
        assert len(server.workers()) >= 4
        loop.close()
    wait_until(lambda: len(server.workers()) == 2)


def test_a_restart_and_another_world_size_go_on_exactly(server):
    with RemoteLoader(server.url, "noisy", seed=3) as loader:
        expected = list(islice(loader, 47))
    with RemoteLoader(server.url, "noisy", seed=3, world_size=2, rank=1) as loader:
        assert_same(list(islice(loader, 7)), expected[1:14:2])
        state = loader.state_dict()
    server.kill()
    server.arguments = f"{app.__file__}:noisy", "--workers", 1
    server.start()
    for rank in range(3):
        with RemoteLoader(server.url, "noisy", seed=3, world_size=3, rank=rank) as loader:
            loader.load_state_dict(state)
            assert_same(list(islice(loader, 11)), expected[14 + rank :: 3])
