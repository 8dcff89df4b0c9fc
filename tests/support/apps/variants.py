"""Functions with arguments. Each build is noted in the folder BUILDS, and waits while that holds `wait-SIZE`."""

import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from batchwire_server import mix


class Crops(Dataset):
    def __init__(self, size, count, root):
        self.size, self.count, self.root = size, count, root

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"index": index, "pixels": torch.rand(self.size), "root": self.root}


class Flow(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (torch.full((self.size,), number) for number in range(12))


def train(root="default", size=4, count=24, closed=0, seed=0):
    if folder := os.environ.get("BUILDS"):
        with open(Path(folder, "builds"), "a") as file:
            file.write(f"{size}\n")
        while Path(folder, f"wait-{size}").exists():
            time.sleep(0.02)
    if size < 0:
        raise ValueError("a crop has no negative size")
    generator = torch.Generator().manual_seed(seed) if seed else None
    return DataLoader(Crops(size, count, root), batch_size=4, shuffle=True, generator=generator)


def blend(size=1):
    parts = {"low": DataLoader(range(100), batch_size=4, shuffle=True), "high": range(100, 200)}
    return mix(parts, {"low": 1, "high": size}, epoch_size=16)


def flow(size):
    return DataLoader(Flow(size), batch_size=3)
