"""The decorator against a real server, which has BATCHWIRE_URL set too."""

from argparse import Namespace

import pytest
import torch

from batchwire import StateError, offload
from tests.support import Server, get_json
from tests.support.apps import offloaded


@pytest.fixture(scope="module")
def server():
    target, url = "loaders=tests.support.apps.offloaded:make_loaders", {"BATCHWIRE_URL": "http://127.0.0.1:1"}
    with Server(
        target, "tests.support.apps.offloaded:divided", "--arg", "args.root=served", "--workers", 1, env=url
    ) as server:
        yield server


@pytest.fixture(autouse=True)
def _remote(server, monkeypatch):
    monkeypatch.setenv("BATCHWIRE_URL", server.url)


def flags(rank=0, **changes):
    data = {"root": "served", "count": 24, "scale": 10, "batch_size": 4}
    rest = {
        "rank": rank,
        "gpu": rank,
        "world_size": 2,
        "distributed": True,
        "resume": None,
        "device": torch.device("cpu"),
    }
    return Namespace(**data | rest | changes)


def epoch(loader):
    return [one for batch in loader for one in batch.tolist()]


def test_ranks_share_one_variant_and_take_each_sample_once(server):
    taken, streamed = [], []
    for rank in range(2):
        loader, sampler, rest = offloaded.make_loaders(args := flags(rank))
        sampler.set_epoch(3)
        taken += epoch(loader)
        streamed += epoch(rest["stream"])
        assert (rest["classes"], args.folder, loader.state_dict()["epoch"] >= 3) == (["cat", "dog"], "SERVED", True)
    assert sorted(taken) == list(range(0, 240, 10))
    assert sorted(streamed) == list(range(6))
    assert len(get_json(server.url, "/v1/variants")[0]["variants"]) == 1
    assert offloaded.BUILDS == []


def test_a_state_fits_a_run_with_other_flags_and_ranks_but_not_other_data():
    loader = offloaded.make_loaders(flags())[0]
    seen = next(iter(loader)).tolist() + next(iter(offloaded.make_loaders(flags(1))[0])).tolist()
    state = loader.state_dict()
    resumed = offloaded.make_loaders(flags(world_size=1, resume="last.pt", lr=0.5))[0]
    resumed.load_state_dict(state)
    assert sorted(seen + epoch(resumed)) == list(range(0, 240, 10))
    with pytest.raises(StateError, match=r"args\.scale was 10, and is 2"):
        offloaded.make_loaders(flags(scale=2))[0].load_state_dict(state)
    adapting = offload(name="loaders", strict=False)(offloaded.make_loaders.__wrapped__)
    (resumed := adapting(flags(world_size=1, scale=2))[0]).load_state_dict(state)
    assert sorted([one // 5 for one in seen] + epoch(resumed)) == list(range(0, 48, 2))


def test_a_fixed_argument_is_the_servers_and_replicas_are_listed(server, monkeypatch):
    monkeypatch.setenv("BATCHWIRE_URL", f"{server.url}, {server.url.replace('127.0.0.1', 'localhost')}")
    with pytest.warns(UserWarning, match=r"The server fixes args\.root of loaders with --arg") as caught:
        loader = offloaded.make_loaders(args := flags(root="laptop"))[0]
    assert (args.folder, len(loader._remote.url), len(epoch(loader)), caught[0].filename) == ("SERVED", 2, 12, __file__)


def test_a_batch_size_that_the_function_divides_is_each_ranks(server, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    batches = []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        loader, steps = offloaded.divided()
        assert steps == len(loader) == 2
        batches += loader
    assert [len(batch) for batch in batches] == [4] * 6 and sorted(torch.cat(batches).tolist()) == list(range(24))
    assert get_json(server.url, "/v1/variants")[1]["variants"] == []  # The calls as real ranks serve nothing.
    with pytest.warns(UserWarning, match="has gone from 12 to 6, and this rank's stays 4"):
        loader.set_params(batch_size=6)


def test_a_sampler_that_needs_the_servers_process_group_leaves_the_seed_to_a_lone_script():
    """As under `if dist.is_initialized()`, which holds on the server alone."""
    orders = []
    for seed in (1, 2, 1):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            orders.append(epoch(offloaded.divided()[0]))
    assert orders[0] == orders[2] != orders[1]


def test_a_later_change_to_an_argument_that_the_dataset_keeps_warns_until_it_is_sent():
    loader = offloaded.make_loaders(args := flags(world_size=1))[0]
    args.resume, args.batch_size = "last.pt", 8  # A local loader would not see these either.
    assert max(epoch(loader)) == 230
    args.scale = 2
    with pytest.warns(UserWarning, match=r"args\.scale has changed.*set_params\(scale=args\.scale\)"):
        assert max(epoch(loader)) == 230
    loader = offloaded.make_loaders(args := flags(world_size=1))[0]
    args.scale = 2
    loader.set_params(scale=args.scale)
    assert max(epoch(loader)) == 46
