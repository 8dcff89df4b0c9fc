"""The warnings for a script that leaves out its seed or its epoch. Any other warning fails a test."""

from argparse import Namespace
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler

from batchwire.loops import omissions
from tests.support.loading import drawn


@pytest.fixture(autouse=True)
def _nothing_trained_yet():
    omissions._trained.clear()


@pytest.fixture
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(5)
        yield


def skipping(loader, steps):
    """What Accelerate's `skip_first_batches` makes."""
    tickets = islice(loader.batch_sampler, steps, None)
    return DataLoader(loader.dataset, batch_sampler=tickets, collate_fn=loader.collate_fn, generator=loader.generator)


def script(loader, start, args=None, names=False):
    for epoch in range(start, start + 3):
        if names:
            loader.sampler.set_epoch(epoch)
        drawn(loader)


def only(caught):
    (warning,) = caught
    assert "/tests/" in warning.filename
    return str(warning.message)


def test_a_local_loader_follows_torchs_seed_and_a_served_one_says_that_it_does_not(remote, seeded):
    def local(seed):
        torch.default_generator.manual_seed(seed)
        return [batch.tolist() for batch in DataLoader(range(50), batch_size=4, shuffle=True)]

    assert local(4) != local(5)
    with pytest.warns(UserWarning, match=r"torch.manual_seed\(5\) does not reach 'numbers'") as caught:
        script(remote(), 0)
    assert "RemoteLoader(..., seed=seed)" in only(caught)


def offloaded(loader):
    loader._is_offloaded = True
    return loader


def test_an_offloaded_loader_that_is_alone_follows_the_seed_that_torch_has_at_its_first_loop(remote, seeded):
    loader, restored = offloaded(remote()), offloaded(remote())
    restored.load_state_dict(remote(seed=0).state_dict())
    assert loader.state_dict()["seed"] == 5
    torch.default_generator.manual_seed(6)
    expected = remote(seed=6)
    assert drawn(loader) == drawn(expected) != drawn(remote(seed=5))
    torch.default_generator.manual_seed(7)
    assert drawn(loader) == drawn(expected)
    assert drawn(restored) == drawn(remote(seed=0))


def test_it_gives_that_seed_up_once_other_ranks_join_and_names_a_line_that_its_script_can_add(
    remote, seeded, monkeypatch
):
    next(iter(loader := offloaded(remote())))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match=r"@batchwire.offload\(seed=.*Generator\(\).manual_seed\(seed\)") as caught:
        assert drawn(loader) == drawn(remote(seed=0))
    assert "RemoteLoader" not in only(caught)


def test_a_seed_that_was_chosen_or_does_not_matter_is_no_cause_to_warn(remote, seeded):
    restored = remote()
    restored.load_state_dict(remote(seed=0).state_dict())
    generated = remote(sampler=RandomSampler(range(50), generator=torch.Generator().manual_seed(0)))
    unshuffled = [remote(shuffle=False), remote(sampler=[3, 1]), remote("own_sampler"), remote("torch_batches")]
    assert all(drawn(loader) for loader in [remote(seed=0), remote("seeded"), restored, generated, *unshuffled])
    torch.default_generator.manual_seed(0)
    assert drawn(remote())


def test_seed_everything_seeds_a_process_that_is_alone(remote, seeded, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    expected = drawn(remote(seed=5))
    assert remote().state_dict()["seed"] == 5
    assert remote().peek().tolist() == expected[0]
    assert drawn(loader := remote()) == expected
    monkeypatch.setenv("PL_GLOBAL_SEED", "6")
    assert [one.state_dict()["seed"] for one in (loader, remote(seed=1), remote("seeded"))] == [5, 1, 7]


def test_ranks_with_no_trainer_to_agree_through_keep_the_served_seed(remote, seeded, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    with pytest.warns(UserWarning, match=r"seed_everything\(5\) does not reach.*same seed on every rank"):
        assert drawn(remote(rank=1, world_size=2)) == drawn(remote(rank=1, world_size=2, seed=0))


@pytest.mark.parametrize("options", [{}, {"shuffle": False, "steps_per_epoch": 3}], ids=["shuffled", "counted"])
@pytest.mark.parametrize(("start", "resume"), [(1, __file__), (7, "")], ids=["option", "later epoch"])
def test_a_resumed_script_that_names_no_epoch_is_warned_once(remote, options, start, resume):
    with pytest.warns(UserWarning, match=f"at epoch {start}.*repeats the batches of epoch 0") as caught:
        script(remote(**options), start, Namespace(resume=resume))
    assert "loader.set_epoch(epoch)" in only(caught)


def test_so_is_one_that_first_looked_at_a_batch_or_that_trains_in_a_function(remote):
    def train(loader, epoch):
        return drawn(loader)

    next(iter(loader := remote()))
    with pytest.warns(UserWarning, match="at epoch 7.*repeats the batches of epoch 1"):
        train(loader, 7)
    with pytest.warns(UserWarning, match="at epoch 3"):
        exec(
            "epoch = 2\nwhile epoch < 3:\n epoch += 1\n for _ in loader: pass", {"loader": remote(), "__name__": "main"}
        )


def test_a_script_that_is_where_its_loader_is_gets_no_warning(remote):
    script(remote(), 0)
    script(remote(), 1, Namespace(resume=""))  # It counts from 1.
    script(remote(), 1, Namespace(resume="no such file", auto_resume=True))
    script(remote(), 7, names=True)
    script(remote(shuffle=False), 7)
    (restored := remote()).load_state_dict(remote().state_dict())
    script(restored, 7)
    with torch.no_grad():
        script(remote(), 7)
    for epoch in range(9):  # noqa: B007
        pass
    assert drawn(remote())


def test_other_data_may_follow_in_a_later_epoch_but_a_new_loader_of_the_same_repeats_it(remote):
    script(remote("seeded"), 0)
    script(remote(), 3)
    with pytest.warns(UserWarning, match="at epoch 6.*repeats the batches of epoch 0"):
        script(remote(), 6)


def test_a_new_loader_with_another_order_repeats_nothing(remote):
    for epoch in range(3):
        assert drawn(remote(seed=epoch))
    omissions._trained.clear()
    for epoch in range(3):
        assert drawn(remote(sampler=SubsetRandomSampler(range(epoch, 20))))


def test_an_argument_that_counts_the_epochs_is_not_the_scripts_place(remote):
    def train(loader, epoch):
        for _ in range(1, epoch + 1):
            assert drawn(loader)

    train(remote(), 2)


def test_offloaded_loaders_that_are_shuffled_alike_side_by_side_are_warned_of(remote):
    def pair(*loaders):
        return [(one.tolist(), other.tolist()) for one, other in zip(*map(offloaded, loaders), strict=True)]

    with pytest.warns(UserWarning, match="shuffled alike, and pair the same samples") as caught:
        assert all(one == other for one, other in pair(remote(), remote()))
    assert "generator=" in only(caught)
    for options in ({"shuffle": False}, {"name": "seeded"}):
        assert pair(remote(**options), remote(**options))
    assert pair(remote(seed=1), remote(seed=2))
    first, second = remote(name="seeded"), remote(name="seeded")
    first._generator = second._generator = "seeded"
    with pytest.warns(UserWarning, match="shuffled alike"):
        assert pair(first, second)


def test_an_evaluation_that_only_the_servers_process_group_shuffles_is_warned_of(remote):
    shuffled, in_order = offloaded(remote()), offloaded(remote(shuffle=False))
    shuffled._is_seed_open = in_order._is_seed_open = True
    assert drawn(shuffled)
    with torch.no_grad():
        assert drawn(in_order)
        with pytest.warns(UserWarning, match="give that sampler shuffle=False"):
            drawn(shuffled)


def test_skipping_batches_of_an_epoch_that_was_not_named(remote):
    def resume(loader, epoch):
        return len(list(skipping(loader, 3)))

    with pytest.warns(UserWarning, match="at epoch 1.*repeats the batches of epoch 0") as caught:
        resume(remote(), 1)
    assert "loader.set_epoch(epoch)" in only(caught)
    with pytest.warns(UserWarning, match="skipping 3 batches of epoch 0"):
        list(skipping(remote(), 3))
    (named := remote()).set_epoch(1)
    assert resume(remote(), 0) == resume(named, 1) == 10
