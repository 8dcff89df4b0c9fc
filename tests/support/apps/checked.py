"""Datasets with one kind of fault each, for `batchwire check`."""

import os
import signal
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from batchwire_server import Pipeline
from tests.support.apps.inspected import CONTROLS, MARKUP, Made


def _loader(make, size=40, **options):
    return DataLoader(Made(size, make), batch_size=4, **options)


def _raising(index):
    if index in (5, 6, 30):
        raise ValueError(f"row {index} {MARKUP}{CONTROLS}")
    return None if index == 20 else torch.zeros(3 if index == 7 else 2)


def _crashing(index):
    if index == 13:
        os.kill(os.getpid(), signal.SIGSEGV)
    return index


def _stuck(index):
    if index == 13:
        time.sleep(3600)
    return index


class _Unseeded(Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(40).tolist())


class _Endless(IterableDataset):
    __iter__ = None


@dataclass
class _Box:
    corners: torch.Tensor

    def area(self):
        return self.corners.prod()


def _boxes(samples):
    return defaultdict(list, boxes=[_Box(torch.rand(2)) for _ in samples])


def _halving(samples):
    return torch.stack([sample.div_(2) for sample in samples])


_drawn_at_import = os.getpid()

raising = _loader(_raising)
skipping = Pipeline(_loader(lambda index: None if index < 5 else index), on_error="skip")
ragged = Made(40, lambda index: torch.zeros(1 + (index == 35)))
unsendable = _loader(lambda index: index, size=4, collate_fn=lambda samples: {"thing": object()})
crashing = _loader(_crashing)
stuck = _loader(_stuck)
noisy = _loader(lambda index: {"steady": torch.rand(2), "noise": np.random.default_rng().random()})
per_load = _loader(lambda index: _drawn_at_import)
reordered = _loader(lambda index: index, sampler=_Unseeded())
boxed = _loader(lambda index: index, size=10, collate_fn=_boxes, num_workers=1)
in_place = DataLoader([torch.ones(2) for _ in range(8)], batch_size=4, collate_fn=_halving)
refused = DataLoader(_Endless())
hopeless = _loader(lambda index: 1 / 0, size=10**9)
