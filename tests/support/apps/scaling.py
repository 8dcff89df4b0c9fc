"""Datasets for the tests of replicas, Ray and shared work. Variables make one server differ from the others."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from batchwire_server import PadCollate, Pipeline


class Tokens(Dataset):
    """Draws on all three generators. Each load is noted in the file LOADS, and waits for as long as DELAY's says."""

    def __init__(self, size=600, bad=(), fatal=(), stuck=()):
        self.size, self.bad, self.fatal, self.stuck = size, bad, fatal, stuck

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if loads := os.environ.get("LOADS"):
            with open(loads, "a") as file:
                file.write(f"{index}\n")
        if (delay := Path(os.environ.get("DELAY", ""))).is_file():
            time.sleep(float(delay.read_text() or 0))
        if index in self.bad:
            raise ValueError(f"sample {index} is rotten")
        if index in self.fatal:
            os._exit(3)
        if index in self.stuck:
            time.sleep(600)
        noise = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
        return {"input_ids": np.arange(1, 2 + index % 40) + index, "noise": noise, "labels": index % 3}


class Slow(Tokens):
    def __getitem__(self, index):
        time.sleep(0.004)
        return super().__getitem__(index)


class Pictures(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.randint(256, (3, 128, 128), dtype=torch.uint8), index


def pipeline(dataset, **options):
    collate = PadCollate(pad_value=int(os.environ.get("PAD", 0)), stack=["noise"])
    return Pipeline(DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=collate), **options)


tokens = pipeline(Tokens(), labels=[index % 3 for index in range(600)], samplers={"odd": range(1, 600, 2)})
slow = pipeline(Slow(2400))
sized = pipeline(Tokens(int(os.environ.get("SIZE", 64))))
dirty = pipeline(Tokens(bad={5, *range(16, 24)}), on_error="skip")
broken = pipeline(Tokens(bad={100}))
fatal = pipeline(Tokens(fatal={20}))
stuck = pipeline(Tokens(stuck={20}))
pictures = DataLoader(Pictures(), batch_size=8, shuffle=True)
