"""Datasets with something to see in them, for the tests of previews, the inspector and the commands."""

import os
import random
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from batchwire_server import PadCollate, Pipeline, SimpleDataset, pad_collate, shards

WORDS = ["[PAD]", "the", "cat", "sat", "on", "a", "mat", "##s"]
MARKUP = "<img src=x onerror=\"document.title='run'\"><b id=injected>[bold red]b[/]</b> :smile:"
CONTROLS = "\x1b[2J\x07\x9b\u202e\r"


class Made:
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def sentence(index):
    return [1 + place for place in range(2 + index % 6)], int(index % 4 == 0)


def _dirty(index):
    if index == 3:
        raise ValueError(f"unreadable {MARKUP}{CONTROLS}")
    return index


def _fatal(index):
    if index == 3:
        os._exit(7)
    return index


def _slow(index):
    time.sleep(0.02)
    return [index]


def _picture(index):
    image = torch.zeros(3, 224, 224, dtype=torch.uint8)
    image[index % 3] = 255
    return {"pixel_values": image, "labels": index % 3}


def _augmented(index):
    ids = torch.randint(1, 1000, [2 + index % 5])
    return {"input_ids": ids, "noise": torch.randn(2) + random.random() + np.random.rand(), "labels": index % 3}


words = Pipeline(
    DataLoader(Made(60, sentence), batch_size=6, collate_fn=pad_collate),
    labels=[sentence(index)[1] for index in range(60)],
    label_names=["plain", "fourth", "unused"],
    decode=lambda ids: [WORDS[number] for number in ids],
)
augmented = Pipeline(
    Made(50, _augmented), collate_fn=PadCollate(stack=["noise"]), labels=[index % 3 for index in range(50)]
)
pictures = Pipeline(DataLoader(Made(64, _picture), batch_size=64), label_names=["red", "green", "blue"])
odd = DataLoader(
    TensorDataset(
        torch.tensor([[float("nan"), float("inf")], [-float("inf"), 0.5]]), torch.tensor([2**63 - 1, -(2**63)])
    ),
    batch_size=2,
)
marked = Pipeline(
    SimpleDataset([{"input_ids": [1, 2], MARKUP + CONTROLS: MARKUP + CONTROLS + "\udc80", "labels": 0}] * 2),
    collate_fn=PadCollate(),
    labels=[0, 0],
    label_names=[MARKUP + CONTROLS + "\udc80"],
    decode=lambda ids: [MARKUP + CONTROLS for _ in ids],
)
skipping = Pipeline(DataLoader(Made(8, _dirty), batch_size=4), on_error="skip")
failing = DataLoader(Made(8, _dirty), batch_size=4)
fatal = DataLoader(Made(100, _fatal), batch_size=4)
slow = Made(100_000, _slow)
huge = Made(10**9, sentence)
empty = SimpleDataset([])


def given():
    cycle = np.arange(3_000_000) % 4
    return Pipeline(Made(len(cycle), sentence), collate_fn=pad_collate, labels=cycle, lengths=cycle + 1)


def streamed():
    """The lines of this file, as bytes."""
    return Pipeline(
        shards(__file__, lambda file: ({"input_ids": list(line)} for line in file)), collate_fn=PadCollate()
    )
