"""The workloads as torch sees them. DataLoader and the server are given the very same objects."""

import time
from functools import partial

import torch
from torch.utils.data import DataLoader

from batchwire_server import Pipeline, SimpleDataset, pad_collate
from tests.benchmarks.workloads import Images, workload

SLEEP_SECONDS = 0.005  # For each sample of `sleepy`.


def as_tensors(arrays):
    return tuple(map(torch.from_numpy, arrays))


class _TensorSamples:
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, label = self.images[index]
        return torch.from_numpy(image), label


def data_loader(name, kind=DataLoader, send="tensors", **options):
    """With send="arrays" the workers return NumPy arrays, which cross to the trainer faster when they are small."""
    data = workload(name)
    options.update(batch_size=data.batch_size, shuffle=True)
    if send == "arrays":
        return kind(data, collate_fn=data.collate, **options)
    if isinstance(data, Images):
        return kind(_TensorSamples(data), **options)  # The default collate stacks straight into shared memory.
    return kind(data, collate_fn=partial(_collate, data), **options)


def _collate(data, samples):
    return as_tensors(data.collate(samples))


pad, large, tokenize, jpeg = (partial(data_loader, name) for name in ("pad", "large", "tokenize", "jpeg"))
normalised = partial(data_loader, "normalised")


def pad_simple():
    return Pipeline(SimpleDataset(workload("pad").samples), collate_fn=pad_collate)


class _Ready:
    def __init__(self):
        self.batch = (torch.from_numpy(workload("ready").batch),)

    def __len__(self):
        return len(workload("ready"))

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        return indices


def ready():
    data = _Ready()
    return Pipeline(data, collate_fn=lambda _: data.batch)


class _Counting:
    """Each sample is its index."""

    def __init__(self, size, sleep=0):
        self.size, self.sleep = size, sleep

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.sleep:
            time.sleep(self.sleep)
        return index


thousands, billion, sleepy = _Counting(10**4), _Counting(10**9), _Counting(10**6, SLEEP_SECONDS)
