"""Small data for the frameworks' tests. Every sample that is loaded is written to the file named by LOADS."""

import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from batchwire_server import Pipeline, shards


class Points:
    def __init__(self, size, logged=False):
        self.size, self.logged, self.epoch = size, logged, None

    def __len__(self):
        return self.size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        if self.logged:
            with open(os.environ["LOADS"], "a") as log:
                log.write(f"{self.epoch} {index}\n")
        place = torch.tensor([index % 3, index % 5, index / self.size])
        return {"x": place + 0.1 * torch.randn(3), "labels": index % 3, "index": index}


class Varying:
    def set_epoch(self, epoch):
        self.size = (8, 16, 12)[epoch % 3]

    def __iter__(self):
        return iter(range(self.size))


class Batched(IterableDataset):
    """25 points in 5 batches of its own making."""

    def __iter__(self):
        for start in range(0, 25, 5):
            yield default_collate([Points(25)[index] for index in range(start, start + 5)])


def _stream(size):
    """`Points` from one shard."""
    file = Path(os.environ["LOADS"]).with_name(f"{size}.txt")
    if not file.exists():
        file.write_text(str(size))
    dataset = shards(file, lambda file: range(int(file.read())))
    return Pipeline(DataLoader(dataset, batch_size=4), transform=Points(size).__getitem__)


def streamed():
    return _stream(37)


def streamed_held_out():
    return _stream(25)


def resized(size=8):
    return DataLoader(Points(size), batch_size=4, shuffle=True)


points = Pipeline(DataLoader(Points(101, logged=True), batch_size=4, shuffle=True), samplers={"varying": Varying()})
other = DataLoader(Points(102), batch_size=4, shuffle=True)
held_out = Pipeline(DataLoader(Points(25), batch_size=4), lengths=[1 + index % 7 for index in range(25)])
two = DataLoader(Points(2), batch_size=4)
listed = DataLoader(Points(10), batch_sampler=[[0, 1, 2], [3], [4, 5], [6, 7, 8], [9]])
batched = DataLoader(Batched(), batch_size=None)
seeded = DataLoader(Points(25), batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(7))
tuples = DataLoader([(torch.zeros(3), 0)] * 8, batch_size=4)
