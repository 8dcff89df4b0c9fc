"""A `DataLoader` subclass is served where its own `__iter__` changes nothing, and refused by name where it does."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from batchwire import SettingsError
from batchwire_server import Pipeline, mix
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker.trials.describe import describe


class Images(TensorDataset):
    def __init__(self):
        super().__init__(torch.full((400, 3), 255.0), torch.arange(400))
        self.order = list(range(400))

    def set_epoch(self, epoch):
        self.epoch = epoch


def loader_with(iterate, **methods):
    """`iterate(self, batches)` is its `__iter__`."""

    class Own(DataLoader):
        loops = 0

        def __iter__(self):
            self.loops += 1
            return iterate(self, super().__iter__())

    return type("Derived", (Own,), methods)(Images(), batch_size=4, num_workers=2, persistent_workers=True)


def described(dataset):
    return describe(Fetcher("train", dataset if isinstance(dataset, Pipeline) else Pipeline(dataset)), probe=True)


def logs_and_counts(self, batches):
    print("a new epoch")
    for batch in batches:
        self.seen = getattr(self, "seen", 0) + len(batch[0])
        yield batch


def sets_the_epoch(self, batches):
    self.dataset.set_epoch(self.loops)
    return batches


def reshuffles(self, batches):
    random.shuffle(self.dataset.order)
    return batches


HARMLESS = {
    "hands on": lambda _, batches: batches,
    "logs and counts": logs_and_counts,
    "sets the epoch": sets_the_epoch,
    "moves to the CPU": lambda _, batches: ((x.to("cpu"), y.to("cpu")) for x, y in batches),
    "reads by its length": lambda self, batches: (next(batches) for _ in range(len(self))),
}
HARMFUL = {
    "divides": (lambda _, batches: ((x / 255, y) for x, y in batches), "changes the batches"),
    "divides in place": (lambda _, batches: ([x.div_(255), y] for x, y in batches), "changes the batches in place"),
    "seldom mixes": (
        lambda _, batches: ((x * 0.5 if random.random() < 0.02 else x, y) for x, y in batches),
        "changes the batches",
    ),
    "changes after a warm-up": (
        lambda self, batches: ((x + 1 if self.loops > 2 else x, y) for x, y in batches),
        "changes the batches",
    ),
    "mixes where there are several": (
        lambda _, batches: ((x * 0.5 if len(x) > 1 else x, y) for x, y in batches),
        "changes the batches",
    ),
    "sorts in place": (
        lambda _, batches: ([x, y.copy_(y.sort().values)] for x, y in batches),
        "changes the batches in",
    ),
    "names the fields": (lambda _, batches: ({"x": x, "y": y} for x, y in batches), "changes the batches"),
    "stops early": (lambda _, batches: itertools.islice(batches, 50), "changes the number"),
    "never ends": (lambda _, batches: itertools.cycle(batches), "changes the number"),
    "drops the first": (lambda _, batches: itertools.islice(batches, 1, None), "changes the batches"),
    "has a loop of its own": (
        lambda self, _: (self.dataset[rows] for rows in self.batch_sampler),
        "changes the batches",
    ),
    "reshuffles the dataset": (reshuffles, r"changes dataset\.order"),
    "raises": (lambda self, batches: self.missing, "does not simply hand on"),
}


@pytest.fixture(autouse=True)
def _no_hurry(monkeypatch):
    monkeypatch.setattr("batchwire_server.worker.trials.loader_subclasses._LOOPS", (4, 4))
    monkeypatch.setattr("batchwire_server.worker.trials.loader_subclasses._SECONDS", 1000)


@pytest.mark.parametrize("kind", HARMLESS)
def test_a_harmless_one_is_served(kind, capsys):
    loader = loader_with(HARMLESS[kind])
    assert described(loader).defaults.batch_size == 4
    assert (loader.loops, loader.dataset.epoch, capsys.readouterr().out) == (0, 0, "")
    assert "set_epoch" not in vars(loader.dataset)


@pytest.mark.parametrize("kind", HARMFUL)
def test_any_other_is_refused(kind):
    iterate, fault = HARMFUL[kind]
    with pytest.raises(SettingsError, match=rf"Own\.__iter__ {fault}"):
        described(loader_with(iterate))


def test_so_is_one_with_another_length_or_in_a_mix():
    with pytest.raises(SettingsError, match="changes the number of batches"):
        described(loader_with(HARMLESS["hands on"], __len__=lambda _: 7))
    with pytest.raises(SettingsError, match=r"Own\.__iter__"):
        described(mix({"a": loader_with(HARMFUL["divides"][0])}, {"a": 1}))


def test_a_subclasss_own_set_epoch_may_hand_the_call_on_and_no_more():
    def served(set_epoch):
        return described(type("Own", (DataLoader,), {"set_epoch": set_epoch})(Images(), batch_size=4))

    assert served(lambda self, epoch: self.dataset.set_epoch(epoch)).warnings == []
    with pytest.raises(SettingsError, match=r"Own\.set_epoch changes dataset\.size"):
        served(lambda self, epoch: epoch > 100 and setattr(self.dataset, "size", 64))


def test_a_wrapper_is_told_the_way_in():
    class OnDevice:
        def __init__(self, batches):
            self.batches = batches

        def __iter__(self):
            return iter(self.batches)

    with pytest.raises(SettingsError, match=r"__iter__\. Serve its \.batches, and wrap the RemoteLoader in OnDevice"):
        Pipeline(OnDevice(DataLoader(range(3))))
