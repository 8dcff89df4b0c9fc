"""What a function takes from its process and not from its arguments: global settings, and global generators."""

import random
from collections import OrderedDict
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, random_split

from batchwire import offload
from batchwire.offloading.ambient import read_globals

SETTINGS = None


@dataclass
class Flat:
    fold: int = 0
    lr: float = 0.1


@dataclass
class Nested:
    data: Flat = field(default_factory=Flat)


def as_module(**values):
    vars(module := ModuleType("config")).update(values)
    return module


def by_attribute():
    return SETTINGS.fold, SETTINGS.data.fold, SETTINGS.root


def by_key():
    return SETTINGS["fold"]


@pytest.mark.parametrize(
    ("function", "holder"),
    [
        (by_attribute, Flat),
        (by_attribute, lambda **values: Nested(Flat(**values))),
        (by_attribute, lambda **values: type("CFG", (), values)),
        (by_attribute, lambda **values: as_module(**values, root=f"/home/{values['lr']}")),
        (by_key, OrderedDict),
        (by_key, lambda **values: values | {"device": torch.device("cpu")}),
    ],
    ids=["dataclass", "nested", "class", "module", "dict subclass", "dict with an object"],
)
def test_a_global_configuration_counts_by_the_settings_that_are_read(monkeypatch, function, holder):
    def digests(**values):
        monkeypatch.setitem(globals(), "SETTINGS", holder(**values))
        return read_globals(function)

    assert digests(fold=0, lr=0.5) == digests(fold=0, lr=0.1) != digests(fold=1, lr=0.1)


def torch_split(seed):
    return DataLoader(random_split(range(9), [4, 5])[0])


def numpy_split(seed):
    return DataLoader(np.random.permutation(9)[:4])


def python_split(seed):
    return DataLoader(random.sample(range(9), 4))


def with_generator(seed):
    return DataLoader(random_split(range(9), [4, 5], generator=torch.Generator().manual_seed(seed))[0])


def seeded_inside(seed):
    np.random.seed(seed)
    return DataLoader(np.random.permutation(9)[:4])


def synthetic(seed):
    return DataLoader(torch.rand(9), shuffle=True)


def test_a_split_that_the_scripts_seed_does_not_reach_is_warned_of(bridge, monkeypatch):
    monkeypatch.setattr("batchwire.offloading.calls.torch_seed", lambda: 5)  # The bridge seeds this very process.
    for function in (torch_split, numpy_split, python_split):
        with pytest.warns(UserWarning, match="the script's seed, 5, does not reach"):
            bridge.serve(offload(function))(5)
    for function in (with_generator, seeded_inside, synthetic):
        bridge.serve(offload(function))(5)
    monkeypatch.setattr("batchwire.offloading.calls.torch_seed", lambda: None)
    bridge.serve(offload(torch_split))(5)
