"""`state_dict(ahead=True)` in loops that fetch one batch ahead."""

from itertools import chain, islice, pairwise

import pytest
import torch

from tests.support.scripted_server import ScriptedServer, scripted_loader

KINDS = {
    "plain": {"batch_size": 20},
    "counted": {"batch_size": 20, "steps_per_epoch": 2},
    "streamed": {},
    "streamed and counted": {"steps_per_epoch": 5},
}


def one_ahead(batches):
    return (batch for batch, _ in pairwise(chain(batches, [None])))


def plain(batch):
    return torch.as_tensor(batch).tolist()


def loops(loader, end=3):
    for epoch in range(loader.state_dict()["epoch"], end):
        loader.set_epoch(epoch)
        yield loader


@pytest.fixture(params=KINDS)
def make(request, remote):
    options = KINDS[request.param]
    if "streamed" in request.param:
        return lambda: scripted_loader(ScriptedServer(), **options)
    return lambda: remote(**options)


@pytest.mark.parametrize("across_epochs", [False, True])
def test_every_state_goes_on_after_the_batch_that_was_trained_on(make, across_epochs):
    loader, run, states = make(), [], []
    if across_epochs:
        batches = one_ahead(chain.from_iterable(loops(loader)))
    else:
        batches = chain.from_iterable(map(one_ahead, loops(loader)))
    for batch in batches:
        run.append(plain(batch))
        states.append(loader.state_dict(ahead=True))
    assert run == [plain(batch) for loop in loops(make()) for batch in loop]
    for taken, state in enumerate(states, 1):
        (resumed := make()).load_state_dict(state)
        assert [plain(batch) for loop in loops(resumed) for batch in loop] == run[taken:]


def test_it_is_the_state_of_a_loop_that_does_not_fetch_ahead(make):
    loader, other = make(), make()
    assert loader.state_dict(ahead=True) == other.state_dict()
    for _, _ in zip(one_ahead(loader), other, strict=True):
        assert loader.state_dict(ahead=True) == other.state_dict()
    assert loader.state_dict(ahead=True) == other.state_dict()


def test_a_named_epoch_and_a_restored_state_hold_after_a_break(make):
    loader = make()
    list(islice(one_ahead(loader), 1))
    state = loader.state_dict(ahead=True)
    assert (state["step"], loader.state_dict()["step"]) == (1, 2)
    loader.set_epoch(2)
    assert [loader.state_dict(ahead=True)[key] for key in ("epoch", "step")] == [2, 0]
    loader.load_state_dict(state)
    assert loader.state_dict(ahead=True) == state
