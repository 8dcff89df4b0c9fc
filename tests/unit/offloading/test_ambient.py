"""What a function takes from its process and not from its arguments: global settings, and global generators."""

import importlib
import random
import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, random_split

from batchwire import offload
from batchwire.offloading.ambient import read_globals
from batchwire.streams.session import Session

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


OPTIONS = "class Node: pass\ncfg = Node()\ncfg.size, cfg.lr = 4, 0.1"
SETS = """from parts_options import cfg
FOLD, UNREAD = 0, 0
class Numbers:
    def __len__(self): return cfg.size
    def __getitem__(self, index): return index + FOLD
shared = Numbers()"""


@pytest.mark.parametrize(
    "script",
    [
        "from parts.sets import Numbers\ndef make(): return Numbers()",
        "import parts.sets\ndef make(): return parts.sets.Numbers()",
        "from parts import sets\ndef make(): return sets.shared",
        "def make():\n    from parts.sets import Numbers\n    return Numbers()",
    ],
    ids=["class", "package", "instance", "imported inside"],
)
def test_a_global_that_another_file_reads_is_warned_of(bridge, monkeypatch, tmp_path, script):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts_options.py").write_text(OPTIONS)
    (tmp_path / "parts/sets.py").write_text(SETS)
    (tmp_path / "parts_script.py").write_text(script)
    monkeypatch.syspath_prepend(tmp_path)
    build = Session.build

    def call_with(change):
        def build_before_the_change(*arguments, **options):
            built = build(*arguments, **options)
            change(sys.modules["parts.sets"])
            return built

        monkeypatch.setattr(Session, "build", build_before_the_change)
        try:
            bridge.serve(offload(importlib.import_module("parts_script").make))()
        finally:
            for name in ("parts", "parts.sets", "parts_options", "parts_script"):
                del sys.modules[name]

    call_with(lambda sets: (setattr(sets, "UNREAD", 1), setattr(sets.cfg, "lr", 1.0)))
    with pytest.warns(UserWarning, match="reads the global parts.sets:FOLD, which has another value"):
        call_with(lambda sets: setattr(sets, "FOLD", 1))
    with pytest.warns(UserWarning, match="reads the global parts.sets:cfg.size, which has another value"):
        call_with(lambda sets: setattr(sets.cfg, "size", 5))


def test_loaders_know_whose_generator_they_share(bridge):
    def make():
        shared, own = (torch.Generator().manual_seed(1) for _ in range(2))
        return [DataLoader(range(9), shuffle=True, generator=one) for one in (shared, own, shared, None)]

    first, second, third, unseeded = (loader._generator for loader in bridge.serve(offload(make))())
    assert first == third != second
    assert (None in (first, second), unseeded) == (False, None)
