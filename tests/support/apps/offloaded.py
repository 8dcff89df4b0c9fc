"""A script with offloaded functions, as both machines have it."""

import os

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import batchwire

BUILDS = []


class Scaled:
    def __init__(self, args):
        self.args = args

    def __len__(self):
        return self.args.count

    def __getitem__(self, index):
        return index * self.args.scale


class Ranked(IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), 6, dist.get_world_size()))


@batchwire.offload
def dataset_of(args):
    return Scaled(args)


@batchwire.offload(name="loaders")
def make_loaders(args):
    BUILDS.append(os.getpid())
    dataset = dataset_of(args)
    sampler = DistributedSampler(dataset, num_replicas=args.world_size, rank=args.rank) if args.distributed else None
    args.folder = args.root.upper()
    train = DataLoader(dataset, args.batch_size, shuffle=sampler is None, sampler=sampler)
    return train, sampler, {"stream": DataLoader(Ranked(), 3), "classes": ["cat", "dog"]}


@batchwire.offload
def divided(batch_size=12):
    loader = DataLoader(range(24), batch_size // dist.get_world_size(), sampler=DistributedSampler(range(24)))
    return loader, len(loader)
