"""torch by itself: sparse and nested batches, and a generator that each worker makes."""

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from tests.support.libraries import SAMPLES


def _word_counts():
    counts = torch.randint(8, (SAMPLES, 20), generator=torch.Generator().manual_seed(0))
    return list((counts - 5).relu().float())


def sparse_coo():
    return DataLoader([row.to_sparse() for row in _word_counts()], batch_size=4, collate_fn=torch.stack)


def sparse_csr():
    return DataLoader(_word_counts(), batch_size=4, collate_fn=lambda rows: torch.stack(rows).to_sparse_csr())


def jagged():
    sequences = [torch.arange(3.0 * length).view(length, 3) for length in range(1, SAMPLES + 1)]
    return DataLoader(
        sequences, 4, shuffle=True, collate_fn=lambda rows: torch.nested.nested_tensor(rows, layout=torch.jagged)
    )


class Draws(Dataset):
    def __init__(self, size):
        self.size, self.rng = size, None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.rng.random()


def make_generator(worker_id):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def worker_generator():
    return DataLoader(Draws(400), batch_size=8, num_workers=2, worker_init_fn=make_generator)
