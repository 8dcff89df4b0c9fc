"""Datasets whose bytes would depend on the worker, were it not for the server."""

import random
import tempfile

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, get_worker_info

from batchwire_server import Pipeline


class Augmented:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        normals = [random.gauss(), np.random.randn(), torch.randn(()).item()]
        uniforms = [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]
        return torch.tensor(uniforms + normals, dtype=torch.float64), get_worker_info().seed % 2**62


class OwnGenerator:
    def __init__(self):
        self.reseed(None)

    def reseed(self, seed):
        self.rng = np.random.default_rng(seed)

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.rng.random()


class SeededAtStart:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.rng.random()


def start_worker(_):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


class Reshuffled:
    def __init__(self):
        self.items, self.calls = list(range(400)), []

    def set_epoch(self, epoch):
        random.shuffle(self.items)
        self.calls.append(epoch)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        torch.rand(20_000)  # Long enough for every worker to get jobs.
        return self.items[index], str(self.calls)


class OpenFile:
    def __init__(self):
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(np.arange(len(self)).tobytes())

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        self.file.seek(8 * index)
        torch.rand(2000)  # Time for another worker to seek.
        return int.from_bytes(self.file.read(8), "little")


def mixup(samples):
    return torch.tensor(samples) * torch.rand(())


augmented = DataLoader(Augmented(), batch_size=4)
collated = DataLoader(range(200), batch_size=4, shuffle=True, collate_fn=mixup)
drawn_at_import = DataLoader(
    TensorDataset(torch.randn(40, 3), torch.tensor(np.random.rand(40)), torch.tensor(random.sample(range(99), 40))),
    batch_size=4,
)
vocabulary = list({f"word{number}" for number in range(40)})
own_generator = Pipeline(_own := OwnGenerator(), reseed=_own.reseed)
seeded_at_start = DataLoader(SeededAtStart(), batch_size=4, worker_init_fn=start_worker)
reshuffled = DataLoader(Subset(Reshuffled(), range(400)), batch_size=4)
open_file = DataLoader(OpenFile(), batch_size=10, shuffle=True)
