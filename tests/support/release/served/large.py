"""Datasets whose batches outgrow the buffers between a server and a trainer."""

import numpy as np
import torch
from torch.utils.data import DataLoader


class Noise:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.rand(256, 1024), index


def megabytes(indices):
    return torch.arange(3_000_000, dtype=torch.int32) + indices[0], np.full(300_000, indices[0], np.int64), indices


long = DataLoader(Noise(), batch_size=2, shuffle=True)  # 48 batches of 2 MB.
large = DataLoader(range(3), collate_fn=megabytes)
