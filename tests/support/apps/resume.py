"""Datasets for the tests of resuming. Each batch says which samples it holds."""

import os
import random

import torch
from torch.utils.data import DataLoader

from batchwire_server import Pipeline, mix

SIZE = 60
LENGTHS = [1 + index * 7 % 40 for index in range(SIZE)]
EDITION = int(os.environ.get("RESUME_TEST_EDITION", 0))


class Noisy:
    def __init__(self, size=SIZE):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.rand(2)


class Logged(Noisy):
    """Appends each index that it loads to a file."""

    def __getitem__(self, index):
        with open(os.environ["RESUME_TEST_LOG"], "a") as log:
            log.write(f"{index}\n")
        return index


class Batches:
    def __iter__(self):
        order = random.sample(range(SIZE), SIZE)
        return (order[start : start + 5] for start in range(0, SIZE, 5))


class Unrepeatable:
    def __iter__(self):
        return iter(sorted(range(SIZE), key=lambda _: os.urandom(4)))


train = Pipeline(
    DataLoader(Noisy(), batch_size=8, shuffle=True),
    lengths=LENGTHS,
    labels=[index % 10 == 0 for index in range(SIZE)],
    samplers={"batches": Batches(), "unrepeatable": Unrepeatable()},
)
mixed = mix({"a": Noisy(7), "b": Noisy(50)}, {"a": 1, "b": 2}, epoch_size=SIZE)
huge = DataLoader(Logged(10**9), batch_size=4)
edited = DataLoader([index + EDITION for index in range(SIZE)], batch_size=8)
versioned = Pipeline(edited, fingerprint="v1")
reweighted = mix(
    {"a": range(1000), "b": range(1000, 2000), **({"c": range(2000, 3000)} if EDITION else {})},
    {"a": 1, "b": 2, "c": 1} if EDITION else {"a": 3, "b": 1},
    epoch_size=400,
)

SERVED = ["train", "mixed", "huge", "edited", "versioned", "reweighted"]
