"""The `DataLoader` attributes, used as frameworks use them, in this process."""

import pickle
import subprocess
import sys
import threading
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from batchwire import RemoteLoader, SettingsError, StateError
from tests.support import assert_same, reader_threads, wait_until


def rebuilt(loader, *selection):
    """A real `DataLoader` over some of the loader's tickets, as `skip_first_batches` makes."""
    names = ("collate_fn", "num_workers", "prefetch_factor", "generator")
    tickets = islice(loader.batch_sampler, *selection)
    return DataLoader(loader.dataset, batch_sampler=tickets, **{name: getattr(loader, name) for name in names})


@pytest.fixture
def loader(served):
    with RemoteLoader(served.url, "points") as loader:
        yield loader


def test_the_client_imports_no_framework(served):
    code = (
        "import sys, batchwire\n"
        "loader = batchwire.RemoteLoader(sys.argv[1], 'two')\n"
        "loader.sampler.set_epoch(1)\n"
        "assert len(list(loader)) == 1\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", code, served.url], text=True).split())
    assert "torch" in modules
    assert not modules & {"accelerate", "transformers", "lightning", "pytorch_lightning", "lightning_fabric"}


def test_sizes_need_no_rank(served, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # And no RANK, as in a process that Lightning has just started.
    assert len(RemoteLoader(served.url, "points").dataset) == 101
    cases = [("points", {}), ("points", {"batch_size": 7}), ("held_out", {"max_tokens": 9}), ("listed", {})]
    assert [RemoteLoader(served.url, name, **options).batch_size for name, options in cases] == [4, 7, None, None]
    with pytest.raises(SettingsError, match="rank is unknown"):
        len(RemoteLoader(served.url, "points"))


def test_a_length_from_before_the_ranks_were_known_raises_no_warning(loader, monkeypatch):
    assert len(loader) == 26
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert len(list(loader)) == 13


@pytest.mark.parametrize("skipped", [0, 1, 25, 26])
def test_skipping_gives_the_rest_of_the_epoch_and_then_the_next(served, loader, skipped):
    loader.set_epoch(3)
    expected = list(loader)[skipped:]
    state, random_state = loader.state_dict(), torch.get_rng_state()
    loader.batch_sampler.sampler.set_epoch(3)
    assert_same(list(rebuilt(loader, skipped, None)), expected)
    assert loader.state_dict() == state
    assert torch.equal(torch.get_rng_state(), random_state)
    next(iter(loader))
    assert (loader.last.epoch, loader.last.step) == (4, 0)


def test_skipping_adds_nothing_to_a_restored_state(loader):
    list(islice(loader, 5))
    state = loader.state_dict()
    loader.load_state_dict(state)
    with pytest.raises(StateError, match="at step 5 of epoch 0, and 7 batches were to be skipped"):
        list(rebuilt(loader, 7, None))
    assert len(list(rebuilt(loader, 5, None))) == 21


def test_tickets_that_are_sharded_again_are_refused(loader):
    with pytest.raises(SettingsError, match="Step 1 was due, and step 2 was asked for"):
        list(rebuilt(loader, 0, None, 2))


def test_leaving_the_rebuilt_loader_ends_its_stream(served):
    before = set(threading.enumerate())
    loader = RemoteLoader(served.url, "train", prefetch=2)
    loader.set_epoch(0)
    for _ in rebuilt(loader, 3, None):
        assert reader_threads() - before
        break
    wait_until(lambda: not reader_threads() - before, what="the reader to end")
    assert loader.state_dict()["step"] == 4


@pytest.mark.parametrize(
    "misuse",
    [lambda one: list(DataLoader(one)), lambda one: list(DataLoader(one.dataset)), lambda one: one.dataset[0]],
    ids=["wrapping the loader", "wrapping its dataset", "indexing"],
)
def test_asking_for_samples_says_what_to_do(loader, misuse):
    with pytest.raises(SettingsError, match="Loop over the loader itself"):
        misuse(loader)


def test_a_copy_made_in_a_loop_has_its_own_sampler(loader):
    for _ in islice(loader, 2):
        copy = pickle.loads(pickle.dumps(loader))
    copy.sampler.set_epoch(7)
    assert (copy.state_dict()["epoch"], loader.state_dict()["epoch"]) == (7, 0)


def test_an_unknown_lightning_warns_and_still_gets_its_epoch(loader):
    scope = {"__name__": "lightning.pytorch.loops.fit_loop", "tell": lambda: loader.sampler.set_epoch(2)}
    with pytest.warns(UserWarning, match="does not know this release of Lightning"):
        exec("(lambda self: tell())(object())", scope)
    assert loader.state_dict()["epoch"] == 2
