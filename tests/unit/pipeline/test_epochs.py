"""A worker's dataset is as a local run's at each epoch, in whatever order the worker meets them."""

import copy
import functools
import io
import itertools
import multiprocessing
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from batchwire import DataError
from batchwire_server import Pipeline, mix, packed
from batchwire_server.pipeline.epochs import MAX_REPLAYED
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.generators import seed_generators

VISITS = [0, 3, 1, 1, 4, 0, 9, 2, 8, 9, 3, 7, 5, 6, 0, 9]
STATE = {"turns": 0}


@pytest.fixture(autouse=True)
def _every_call_is_quick(monkeypatch):
    """Even one that has to wait for a core."""
    monkeypatch.setattr("batchwire_server.pipeline.epochs._SLOW_SECONDS", 1000)
    monkeypatch.setattr("batchwire_server.pipeline.epochs._COSTLY_SECONDS", 1000)


class Changing:
    """`change(self, epoch)` is its `set_epoch`, and `read(self, index)` a sample."""

    def __init__(self, change, read=lambda self, index: self.items[index], **attributes):
        vars(self).update(attributes, change=change, read=read)

    def set_epoch(self, epoch):
        self.change(self, epoch)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(self, index)


def fetcher_of(dataset, **options):
    return Fetcher("train", dataset if isinstance(dataset, Pipeline) else Pipeline(dataset, **options))


def samples(dataset):
    return [repr(dataset[index]) for index in range(12)]


def local_run(dataset):
    seen = []
    for epoch in range(10):
        seed_generators("set_epoch", 0, epoch, 0)
        dataset.set_epoch(epoch)
        seen.append(samples(dataset))
    return seen


def switch_off(self, epoch):
    if epoch == 5:
        self.mosaic = False


def shuffle_groups(self, _):
    for group in self.groups.values():
        random.shuffle(group)


def make_then_change(self, epoch):
    if epoch == 2:
        self.items = list(range(12))
    random.shuffle(self.items)


def count_in_a_global():
    def count(self, epoch):
        STATE["turns"] += epoch

    STATE["turns"] = 0
    return Changing(count, lambda *_: STATE["turns"])


def count_in_a_closure():
    turns = 0

    def count(self, epoch):
        nonlocal turns
        turns += epoch

    return Changing(count, lambda *_: turns)


def count_in_a_class():
    class Own(Changing):
        turns = 0

    return Own(lambda self, epoch: setattr(Own, "turns", Own.turns + epoch), lambda self, _: self.turns)


def reset_on_a_new_epoch(self, epoch):
    if epoch != self.epoch:
        self.epoch, self.order = epoch, None
        self.cache.clear()
        vars(self).pop("shift", None)


class Lazy(Changing):
    @functools.cached_property
    def shift(self):
        return self.epoch

    def __getitem__(self, index):
        self.order = self.order or [self.epoch] * 12
        return self.order[index], self.cache.setdefault(index, self.epoch), self.shift


CHANGES = {
    "caches that loading fills": lambda: Lazy(reset_on_a_new_epoch, epoch=0, order=None, cache={}),
    "a parameter": lambda: Changing(
        lambda self, _: self.items.data.mul_(2), items=torch.nn.Parameter(torch.ones(12), requires_grad=False)
    ),
    "a tensor in shared memory": lambda: Changing(
        lambda self, _: self.items.copy_(self.items[torch.randperm(12)]), items=torch.arange(12).share_memory_()
    ),
    "a list in place": lambda: Changing(lambda self, _: random.shuffle(self.items), items=list(range(12))),
    "a long list in place": lambda: Changing(
        lambda self, _: self.items.append(self.items.pop(0)), items=[*range(10**5)]
    ),
    "an array in place": lambda: Changing(lambda self, _: np.random.shuffle(self.items), items=np.arange(12)),
    "a tensor in place": lambda: Changing(lambda self, epoch: self.items.add_(epoch), items=torch.arange(12)),
    "a set": lambda: Changing(lambda self, epoch: self.seen.add(epoch), lambda self, _: sorted(self.seen), seen=set()),
    "the last one's list": lambda: Changing(
        lambda self, _: setattr(self, "items", random.sample(self.items, 12)), items=range(12)
    ),
    "many small lists": lambda: Changing(
        shuffle_groups, lambda self, at: self.groups[at * 17], groups={key: [1, 2, 3, 4] for key in range(200)}
    ),
    "a switch at one epoch": lambda: Changing(switch_off, lambda self, _: getattr(self, "mosaic", True)),
    "a list that an earlier call made": lambda: Changing(make_then_change, items=[0] * 12),
    "a global": count_in_a_global,
    "a closure": count_in_a_closure,
    "a class": count_in_a_class,
}


@pytest.mark.parametrize("change", CHANGES)
def test_epochs_in_any_order_give_a_local_runs_samples(change):
    expected = local_run(CHANGES[change]())
    assert expected[0] != expected[9]
    fetcher = fetcher_of(CHANGES[change]())
    for epoch in VISITS:
        fetcher.begin(epoch)
        assert samples(fetcher.dataset) == expected[epoch]


def test_a_shuffle_by_the_datasets_own_generator_is_the_same_in_every_worker():
    def order(epochs):
        fetcher = fetcher_of(
            Changing(lambda self, _: self.rng.shuffle(self.items), items=list(range(12)), rng=random.Random())
        )
        for epoch in epochs:
            fetcher.begin(epoch)
            fetcher.seed(0, epoch, len(epochs))
        return list(fetcher.dataset.items)

    assert order([3]) == order(VISITS[:-5]) != order([4])


def counting():
    """Each call is written to a file, which no snapshot can take back."""
    return Changing(lambda self, epoch: (self.log.write("."), setattr(self, "items", [epoch] * 12)), log=io.StringIO())


def test_it_is_called_once_an_epoch_however_many_jobs_there_are():
    fetcher = fetcher_of(dataset := counting())
    for epoch in (0, 0, 0, 1, 1, 2, 2, 2):
        fetcher.begin(epoch)
    assert dataset.log.getvalue() == "..."


def test_a_slow_one_is_not_called_again_for_another_datasets_jobs(monkeypatch):
    monkeypatch.undo()
    log = io.StringIO()
    slow, other = fetcher_of(Changing(lambda *_: (log.write("."), time.sleep(0.06)))), fetcher_of(counting())
    for fetcher in (slow, other) * 3:
        fetcher.begin(0)
    assert log.getvalue() == "."


def test_nor_is_a_quick_one_for_those_of_a_dataset_that_has_none():
    quick, other = fetcher_of(dataset := counting()), fetcher_of(range(5))
    for fetcher in (quick, other) * 3:
        fetcher.begin(0)
    assert dataset.log.getvalue() == "."


def test_a_pipeline_that_only_reads_what_anothers_call_changes_does_not_follow_that_ones_epoch():
    (writer := fetcher_of(dataset := CHANGES["a list in place"]())).begin(3)
    assert writer.dataset.items != list(range(12))
    (reader := fetcher_of(dataset.items)).begin(0)
    assert reader.dataset == list(range(12))


def test_a_very_high_epoch_takes_one_call():
    fetcher = fetcher_of(dataset := counting())
    fetcher.begin(0)
    fetcher.begin(MAX_REPLAYED * 10**6)
    assert (dataset[0], dataset.log.getvalue()) == (MAX_REPLAYED * 10**6, "..")


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Forwarding(Wrapper):
    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)


WRAPPERS = {
    "Subset": lambda inner: Subset(inner, range(5)),
    "ConcatDataset": lambda inner: ConcatDataset([Subset(inner, range(5)), inner]),
    "StackDataset": lambda inner: StackDataset(a=inner, b=range(12)),
    "the user's own": Wrapper,
    "one that forwards": lambda inner: Subset(Forwarding(inner), range(5)),
    "a mix": lambda inner: mix({"a": Subset(inner, range(5)), "b": inner}, {"a": 1, "b": 1}),
    "packed rows": lambda inner: packed(Subset(inner, range(5)), 8),
    "the collate function": lambda inner: Pipeline(range(5), collate_fn=inner.__getitem__),
    "both": lambda inner: Pipeline(Forwarding(inner), collate_fn=inner.__getitem__),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_is_called_once_on_a_dataset_within_another(wrapper):
    inner = Changing(lambda self, epoch: self.calls.append(epoch), lambda *_: [1, 2], calls=[])
    fetcher_of(WRAPPERS[wrapper](inner)).begin(2)
    assert inner.calls == [0, 1, 2]


def test_it_is_called_on_each_of_very_many_parts():
    parts = [Changing(lambda self, epoch: setattr(self, "items", epoch)) for _ in range(1100)]
    fetcher_of(ConcatDataset(parts)).begin(0)
    assert {part.items for part in parts} == {0}


def test_data_whose_length_is_all_that_it_takes_is_not_copied():
    class Ordered(Changing):
        def set_epoch(self, epoch):
            self.order = np.random.permutation(len(self.rows))

    assert {"order", "rows"} & fetcher_of(Ordered(None, rows=[])).epochs._names == {"order"}


def test_pipelines_that_share_a_dataset_each_see_their_own_epoch():
    build = CHANGES["a list in place"]
    expected, dataset = local_run(build()), build()
    fetchers = [fetcher_of(Subset(dataset, range(12))) for _ in range(3)]
    for fetcher, epoch in zip(itertools.cycle(fetchers), VISITS):
        fetcher.begin(epoch)
        assert samples(dataset) == expected[epoch]


@pytest.mark.parametrize("shared", [lambda: multiprocessing.Value("i", 0), lambda: torch.tensor(0).share_memory_()])
def test_an_epoch_in_shared_memory_does_not_reach_the_other_workers(shared):
    def number(value):
        return int(getattr(value, "value", value))

    def change(self, epoch):
        self.epoch.fill_(epoch) if torch.is_tensor(self.epoch) else setattr(self.epoch, "value", epoch)

    others, counter = shared(), shared()
    fetcher = fetcher_of(dataset := Changing(change, epoch=others, counter=counter))
    for epoch in (0, 2, 1, 0, 3):
        fetcher.begin(epoch)
        assert (number(dataset.epoch), number(others)) == (epoch, 0)
    assert dataset.counter is counter


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: ConcatDataset([dataset])])
def test_a_change_of_length_is_refused_also_by_a_worker_that_begins_there(wrap):
    class Growing(Changing):
        def __len__(self):
            return self.size

    fetcher = fetcher_of(wrap(Growing(lambda self, epoch: setattr(self, "size", 12 + epoch // 2), size=12)))
    for _ in range(2):
        with pytest.raises(DataError, match=r"set_epoch\(2\) changes len\(dataset.*from 12 to 13"):
            fetcher.begin(2)
    fetcher.begin(1)
    assert len(fetcher.dataset) == 12


def test_a_change_that_cannot_be_taken_back_is_refused():
    def change(self, _):
        for value in vars(self).values():
            if isinstance(value, list):
                value.reverse()

    with pytest.raises(DataError, match=r"changes dataset\.rows in place"):
        fetcher_of(Changing(change, rows=list(range(10**5)))).begin(0)


def test_so_is_a_schedule_that_it_uses_up():
    dataset = Changing(lambda self, _: setattr(self, "size", next(self.sizes)), sizes=iter([8, 16]))
    with pytest.raises(DataError, match=r"draws from the iterator dataset\.sizes"):
        fetcher_of(dataset).begin(0)


def test_a_call_that_fails_halfway_leaves_nothing_behind():
    log = io.StringIO()

    def change(self, _):
        random.shuffle(self.items)
        if log.write(".") and log.getvalue() == "..":
            raise OSError("busy")

    fetcher = fetcher_of(dataset := Changing(change, items=list(range(12))))
    expected = local_run(copy.deepcopy(CHANGES["a list in place"]()))
    with pytest.raises(DataError, match="set_epoch of 'train' raised OSError: busy"):
        fetcher.begin(1)
    fetcher.begin(1)
    assert samples(dataset) == expected[1]
