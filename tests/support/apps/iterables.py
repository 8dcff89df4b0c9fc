"""Iterable datasets, and loaders over them."""

import os
import random
import signal
import warnings
from itertools import count
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from batchwire_server import Pipeline

FAULTS = os.environ.get("FAULTS")


def lane():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class Uneven(IterableDataset):
    """Each lane has a number of samples of its own, and each sample is (epoch, lane, place in the lane)."""

    def __init__(self, *lengths):
        self.lengths, self.epoch = lengths, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        own, lanes = lane()
        for number in range(own, len(self.lengths), lanes):
            for place in range(self.lengths[number]):
                yield torch.tensor([self.epoch, number, place])


class Noisy(IterableDataset):
    """It has no end. A file FAULTS/kill-N kills the lane that meets sample N: once, if it is empty.

    With `clock` the file is clock-N, so that the lanes of earlier tests, which still read ahead, do not take it.
    """

    def __init__(self, clock=False):
        self.clock = clock

    def __iter__(self):
        own, lanes = lane()
        draws, name = (random.SystemRandom(), "clock") if self.clock else (random, "kill")
        for number in count(own, lanes):
            if number % 100 == 0 and FAULTS and (fault := Path(FAULTS, f"{name}-{number}")).exists():
                if not fault.read_text():
                    fault.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            yield {"number": number, "noise": draws.random()}


def jitter(samples):
    return {**torch.utils.data.default_collate(samples), "jitter": torch.rand(1), "other": random.random()}


class Pictures(IterableDataset):
    def __iter__(self):
        return (torch.full((3, 224, 224), float(number)) for number in range(lane()[0], 30, lane()[1]))


inline = DataLoader(Uneven(23, 0, 9), batch_size=4)
one = DataLoader(Uneven(23, 0, 9), batch_size=4, num_workers=1, drop_last=True)
with warnings.catch_warnings(action="ignore"):  # Of more workers than cores.
    three = DataLoader(Uneven(41, 0, 18), batch_size=4, num_workers=3)
unbatched = DataLoader(Uneven(5, 3), batch_size=None, num_workers=2)
pictures = DataLoader(Pictures(), batch_size=4, num_workers=2)
bare = Uneven(10)
noisy = DataLoader(Noisy(), batch_size=5, num_workers=2, collate_fn=jitter)
clocked = DataLoader(Noisy(clock=True), batch_size=5, num_workers=2)
inexact = Pipeline(clocked, exact=False)
