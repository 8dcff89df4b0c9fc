"""The datasets of the chaos run. Every sample is randomly augmented. The shards lie in the folder named by SHARDS."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from batchwire_server import Pipeline, packed, shards


class Augmented:
    """Samples of many sizes, changed by all three global generators. Making one takes `seconds` where PACED is set."""

    def __init__(self, size, elements, seconds=0):
        self.size, self.elements, self.seconds = size, elements, seconds

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.seconds and "PACED" in os.environ:
            time.sleep(self.seconds)
        values = torch.rand(self.elements + index % 17) + np.random.normal()
        return {"index": index, "values": values.flip(0) if random.random() < 0.5 else values}


def pad(samples):
    values = torch.nn.utils.rnn.pad_sequence([sample["values"] for sample in samples], batch_first=True)
    return {"index": torch.tensor([sample["index"] for sample in samples]), "values": values}


small = Pipeline(Augmented(1001, 8), collate_fn=pad)
large = Pipeline(Augmented(403, 30_000, seconds=0.01), collate_fn=pad)
huge = Pipeline(Augmented(100, 500_000), collate_fn=pad)


class Strided(IterableDataset):
    def __iter__(self):
        worker, samples = get_worker_info(), Augmented(1001, 8)
        return (samples[index] for index in range(worker.id, len(samples), worker.num_workers))


def lanes():
    return DataLoader(Strided(), num_workers=2, collate_fn=pad)


def rows():
    """Packed documents that lose some tokens at random, from shards of which a window holds two."""
    files = Path(os.environ["SHARDS"], "shard-*")
    documents = shards(files, lambda file: (line.split() for line in file), shuffle_mb=0.02)
    return packed(Pipeline(documents, transform=lambda words: [int(one) for one in words if random.random() < 0.9]), 64)


class Ramps:
    """So many that the cache is still being filled at the end of a long run."""

    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        return torch.arange(index, index + 16, dtype=torch.int32)


def spread(ramp):
    """Large on the wire, so that the sockets hold few batches and the server makes them as the trainer goes."""
    return {"ramp": ramp, "values": torch.rand(1024, 16) + ramp}


def cached():
    return Pipeline(Ramps(), transform=spread, cache="CACHED" in os.environ)
