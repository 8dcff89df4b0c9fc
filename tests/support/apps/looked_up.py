"""Datasets whose samples tell their own index, for the tests that look samples and steps up."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader

from batchwire_server import PadCollate, Pipeline, mix, packed, shards
from tests.support import Server
from tests.support.apps.inspected import Made
from tests.support.apps.iterables import Uneven

BAD = {1, 4, 5, 6, 7, 22}
NAN = 37


def _noisy(index):
    return {"input_ids": [index + 1] * (1 + index % 5), "noise": torch.rand(1) + (torch.nan if index == NAN else 0)}


def _dirty(index):
    if index in BAD:
        raise ValueError("unreadable")
    return index


class Dated(Made):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return f"sample {index} of epoch {self.epoch}"


noisy = Pipeline(
    DataLoader(Made(2048, _noisy), batch_size=4, collate_fn=PadCollate(stack=["noise"])),
    labels=[index % 3 for index in range(2048)],
    lengths=[1 + index % 5 for index in range(2048)],
)
dirty = Pipeline(DataLoader(Made(23, _dirty), batch_size=4), on_error="skip")
billion = DataLoader(Made(10**9, int), batch_size=32)
dated = DataLoader(Dated(6, None), batch_size=2)
mixed = mix({"few": [0, 1, 2], "many": list(range(3, 40))}, {"few": 1, "many": 1})
reweighted = mix({"few": [0, 1, 2], "many": list(range(3, 40))}, {"few": 1, "many": 3})
rows = packed([{"input_ids": [index + 1] * (1 + index % 9)} for index in range(60)], 16)
lanes = DataLoader(Uneven(41, 0, 18), batch_size=4)


def _lengths(file):
    return map(len, file)


def lines():
    return Pipeline(shards(__file__, _lengths))


def more_lines():
    return Pipeline(shards([__file__, str(Path(__file__).with_name("iterables.py"))], _lengths))


def scaled(factor=1):
    return DataLoader([factor * index for index in range(24)], batch_size=4)


def serve(names, *flags):
    return Server(*[f"{__name__}:{name}" for name in names.split()], "--workers", 2, *flags)
