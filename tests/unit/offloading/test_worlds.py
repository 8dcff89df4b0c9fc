"""Functions that know about ranks. The data is built for a world of one, and all else must be the real rank's."""

import os
import sys
from argparse import Namespace
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler

from batchwire import offload
from tests.support.offloading import settings

DATA = list(range(24))


def on_ranks(bridge, function, size=2):
    function, results = bridge.serve(offload(function)), []
    for rank in range(size):
        bridge.be_rank(rank, size)
        results.append(function(Namespace(rank=rank, gpu=rank, world_size=size, batch=12, lr=rank / 10)))
    return results


def served(bridge):
    """The builds that serve data, by fingerprint."""
    pairs = zip(bridge.offers, bridge.pipelines, strict=True)
    return list({offer.digest: pipelines for offer, pipelines in pairs if pipelines}.values())


def implicit(args):
    return DataLoader(DATA, args.batch, sampler=DistributedSampler(DATA))


def explicit(args):
    return DataLoader(DATA, args.batch, sampler=DistributedSampler(DATA, num_replicas=args.world_size, rank=args.rank))


def from_group(args):
    dist.barrier()
    return DataLoader(DATA, args.batch, sampler=DistributedSampler(DATA, dist.get_world_size(), dist.get_rank()))


@pytest.mark.parametrize("function", [implicit, explicit, from_group])
def test_a_distributed_sampler_needs_one_build(bridge, function):
    loaders = on_ranks(bridge, function)
    assert len(bridge.offers) == 2 and len(served(bridge)) == 1
    assert [settings(one) for one in loaders] == [
        (None, *((rank, 2) if function is explicit else (None, None))) for rank in range(2)
    ]
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    "size_of",
    [lambda args: args.world_size, lambda _: dist.get_world_size(), lambda _: int(os.environ.get("WORLD_SIZE", 1))],
)
def test_a_batch_size_is_divided_by_the_real_world_size(bridge, size_of):
    def make(args):
        loader = DataLoader(DATA, int(args.batch * 1.0 / size_of(args)), sampler=DistributedSampler(DATA))
        return loader, len(loader)

    assert [(settings(loader)[0], steps) for loader, steps in on_ranks(bridge, make, 3)] == [(4, 2)] * 3
    assert len(served(bridge)) == 1


def test_a_shuffle_and_a_drop_last_that_only_several_ranks_get_are_kept(bridge):
    def make(args):
        sampler = DistributedSampler(DATA) if args.world_size > 1 else None
        return DataLoader(DATA, 5, sampler=sampler, drop_last=args.world_size > 1)

    assert [(one._sampling.shuffle, one._sampling.drop_last) for one in on_ranks(bridge, make)] == [(True, True)] * 2


def test_a_count_of_steps_is_one_ranks(bridge):
    def make(args):
        loader = DataLoader(DATA, 4, sampler=DistributedSampler(DATA))
        args.steps = len(loader)
        return loader, args.steps

    assert [steps for _, steps in on_ranks(bridge, make)] == [3, 3]


def test_data_that_is_sliced_by_rank_is_served_whole(bridge):
    def make(args):
        return DataLoader(DATA[args.rank :: args.world_size], 4)

    assert [settings(one) for one in on_ranks(bridge, make)] == [(None, 0, 2), (None, 1, 2)]
    assert [pipelines["make"].dataset for pipelines in served(bridge)] == [DATA]


def test_data_that_only_the_rank_chooses_is_warned_of(bridge):
    def make(args):
        return DataLoader(DATA[args.gpu :: 2], 4)

    with pytest.warns(UserWarning, match="give each rank other data for make, and only rank 0's is served"):
        on_ranks(bridge, make)


def test_each_rank_gets_its_own_branches_and_values(bridge):
    def make(args):
        sampler = DistributedSampler(DATA) if args.world_size > 1 else None
        validation = DataLoader(DATA) if dist.get_rank() == 0 else None
        return DataLoader(DATA, sampler=sampler), sampler, validation, 100 + args.rank

    results = on_ranks(bridge, make, 3)
    assert all(sampler._loader is loader for loader, sampler, _, _ in results)
    assert settings(results[0][2]) == (None, 0, 1)
    assert [result[2:] for result in results[1:]] == [(None, 101), (None, 102)]


def test_a_loader_that_the_script_leaves_whole_stays_so_or_is_warned_of(bridge, monkeypatch):
    def make(args):
        return implicit(args), DataLoader(DATA)

    def shuffled(args):
        return implicit(args), DataLoader(DATA, shuffle=True)

    def subset(args):
        return implicit(args), DataLoader(DATA, sampler=SubsetRandomSampler(range(8)))

    def alone(args):
        return DataLoader(DATA)

    assert [settings(one)[1:] for one in on_ranks(bridge, make)[1]] == [(None, None), (0, 1)]
    monkeypatch.setattr("batchwire.offloading.worlds._SHARDING_FRAMEWORKS", ())
    monkeypatch.setitem(sys.modules, "accelerate", ModuleType("accelerate"))  # As Transformers imports it.
    for function in (alone, shuffled, subset):
        with pytest.warns(UserWarning, match=rf"{function.__name__}(\.1)? has no DistributedSampler"):
            on_ranks(bridge, function)
    script = {"__name__": "train", "run": lambda: on_ranks(bridge, alone), "Accelerator": object}
    exec("Accelerator(); run()", script)


def test_a_sampler_that_shuffles_two_loaders_is_warned_of(bridge):
    @bridge.serve
    @offload
    def make(shuffle):
        sampler = DistributedSampler(DATA, shuffle=shuffle)
        return DataLoader(DATA, sampler=sampler), DataLoader(DATA[::-1], 4, sampler=sampler), sampler

    make(False)
    with pytest.warns(UserWarning, match=r"make\.0 and make\.1 share a DistributedSampler"):
        make(True)


def test_ranks_under_the_names_of_ddp_share_a_build(bridge):
    @bridge.serve
    @offload
    def make(ddp_rank, ddp_world_size):
        return DataLoader(DATA[ddp_rank::ddp_world_size])

    assert [settings(make(rank, 2))[1:] for rank in range(2)] == [(0, 2), (1, 2)]
    assert [pipelines["make"].dataset for pipelines in served(bridge)] == [DATA]


def test_batches_that_a_batch_size_cannot_mend_are_warned_of(bridge):
    class Own(BatchSampler):
        pass

    def kept(args):
        return DataLoader(DATA, batch_sampler=Own(DistributedSampler(DATA), 4, args.world_size > 1))

    def divided(args):
        return DataLoader(DATA, batch_sampler=Own(DistributedSampler(DATA), args.batch // args.world_size, False))

    on_ranks(bridge, kept)
    with pytest.warns(UserWarning, match="they are 2 times too large"):
        on_ranks(bridge, divided)


def test_collectives_work_alone_and_are_not_imitated(bridge):
    def make(args):
        own, everyone = DATA[dist.get_rank() :: dist.get_world_size()], [None] * dist.get_world_size()
        dist.all_reduce(count := torch.tensor(len(own)))
        dist.all_gather_object(everyone, "here")
        dist.broadcast_object_list(everyone)
        return DataLoader(own, shuffle=True), int(count), everyone

    with pytest.warns(UserWarning, match="could call it only as rank 0 of 1.*exchanges data"):
        assert [result[1:] for result in on_ranks(bridge, make)] == [(24, ["here"])] * 2


def test_a_number_that_only_has_such_a_name_is_sent_as_it_is(bridge):
    @bridge.serve
    @offload
    def make(**values):
        return DataLoader(DATA), values

    for values in ({"rank": 8, "gpu": 1}, {"world_size": 10}):
        assert make(**values)[1] == values
