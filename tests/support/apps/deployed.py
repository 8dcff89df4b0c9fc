"""Datasets for the tests of access, limits and proxies."""

import os
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from batchwire_server import Pipeline, pad_collate


def targets(*names):
    return [f"{__name__}:{name}" for name in names]


class _Rows:
    """Sample i is `size` bytes of i."""

    def __init__(self, count, size):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full(self.size, index % 251, np.uint8)


class _Gated:
    """Sample 5 waits for as long as the file that GATE names exists."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        while index == 5 and os.path.exists(os.environ.get("GATE", "")):
            time.sleep(0.02)
        return index


def numbers():
    return DataLoader(torch.arange(1000), batch_size=10)


def many():
    return DataLoader(TensorDataset(torch.arange(1_000_000)), batch_size=32)


def large():
    """Batches of 1 MB: far more in an epoch than any socket or read-ahead holds."""
    return DataLoader(_Rows(400, 2**18), batch_size=4)


def assert_rest_of_large(batches, taken=0):
    for step, batch in zip(range(taken, 100), batches, strict=True):
        assert batch.numpy().tobytes() == b"".join(bytes([(4 * step + row) % 251]) * 2**18 for row in range(4)), step


def gated():
    return DataLoader(_Gated(), batch_size=1)


class _Labelled(list):
    classes = ("a", "b", "c")


def tokens():
    samples = _Labelled((list(range(1, 2 + index % 17)), index % 3) for index in range(200))
    return Pipeline(
        DataLoader(samples, batch_size=8, collate_fn=pad_collate),
        labels=[label for _, label in samples],
        samplers={"backwards": list(range(199, -1, -1)), "pairs": [[0, 1], [2, 3], [4]]},
    )
