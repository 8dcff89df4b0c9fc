"""`Pipeline(cache=True)`: the same bytes as without, and the refusal of what cannot be cached."""

import io
import random
import threading
import time
import uuid
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    DataLoader,
    SequentialSampler,
    Subset,
    TensorDataset,
    get_worker_info,
)

from batchwire.errors import DataError, SettingsError
from batchwire_server import Pipeline, mix, packed
from batchwire_server.caching import folder, samples
from batchwire_server.ipc import jobs
from batchwire_server.worker.trials import fingerprint
from tests.support.caching import Worker

SIZE = 16
UNTRIED = 5  # The trial at start-up does not load this sample.


class Made:
    """Each sample is `make(self, index)`."""

    def __init__(self, make=lambda _, index: np.arange(index, index + 2000.0)):
        self.make, self.loads, self.rng = make, [], np.random.default_rng(0)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loads.append(index)
        return self.make(self, index)


class Epochal(Made):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Together(Made):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Augment:
    def __init__(self):
        self.rng, self.epoch = random.Random(0), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __call__(self, values):
        values += random.random() + np.random.rand() + torch.rand(1).item() + self.rng.random() + self.epoch
        return values


def with_a_local_class(cache):
    @dataclass
    class Local:
        values: object

    return Pipeline(Made(lambda _, index: Local(index)), transform=lambda one: one.values, cache=cache)


def with_a_random_collate(cache):
    dataset = Made()
    return Pipeline(dataset, collate_fn=lambda batch: np.stack(batch) + dataset.rng.random(), cache=cache)


def tokens(_, index):
    return {"input_ids": [index] * (index + 1)}


PIPELINES = {
    "plain": lambda cache: Pipeline(Made(), transform=Augment(), cache=cache),
    "no transform": lambda cache: Pipeline(TensorDataset(torch.arange(SIZE * 4.0).view(SIZE, 4)), cache=cache),
    "subset": lambda cache: Pipeline(Subset(Together(), range(SIZE)[::-2]), transform=Augment(), cache=cache),
    "an unused epoch": lambda cache: Pipeline(DataLoader(Epochal()), transform=Augment(), cache=cache),
    "a random collate": with_a_random_collate,
    "a local class": with_a_local_class,
    "seeded by index": lambda cache: Pipeline(Made(lambda _, at: np.random.default_rng(at).random(3)), cache=cache),
    "timed": lambda cache: Pipeline(Made(lambda _, index: (time.time(), get_worker_info(), index)[2]), cache=cache),
    "packed": lambda cache: packed(Pipeline(Made(tokens), cache=cache), 32),
    "mix": lambda cache: mix(
        {"a": Pipeline(Made(), transform=Augment(), cache=cache), "b": Made(lambda *_: np.random.rand(2000))},
        {"a": 1, "b": 1},
    ),
}


@pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)
def test_batches_and_fingerprints_are_those_without_a_cache(make, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_READINGS", (3, 3))
    plain = Worker(make(False), tmp_path)
    description, epochs = plain.describe(), [plain.epoch(epoch) for epoch in range(2)]

    cached = Worker(make(True), tmp_path)

    assert replace(cached.describe(), levers=()) == replace(description, levers=())
    for share in (0, 0.5):
        monkeypatch.setattr(samples, "_RECHECKED", share)
        assert [cached.epoch(epoch) for epoch in range(2)] == epochs
    assert len([path for path in tmp_path.glob("samples/*/records") if path.stat().st_size]) == 1


def test_each_sample_is_loaded_once_across_epochs_and_restarts_and_start_up_uses_no_cache(tmp_path):
    for expected in (range(SIZE), []):
        worker = Worker(Pipeline(dataset := Made(), transform=Augment(), cache=True), tmp_path)
        worker.epoch(0), worker.epoch(1)
        assert sorted(dataset.loads) == list(expected)

    worker.describe()
    assert dataset.loads


@pytest.mark.parametrize("most_mb", [None, 0])
def test_a_transform_in_place_changes_neither_the_cache_nor_the_dataset(tmp_path, monkeypatch, most_mb):
    monkeypatch.setitem(folder.bounds, tmp_path, most_mb)
    part = Pipeline(TensorDataset(rows := torch.zeros(SIZE, 3)), transform=lambda one: one[0].add_(1), cache=True)
    worker = Worker(mix({"a": part}, {"a": 1}), tmp_path)
    worker.describe()

    assert worker.epoch() == worker.epoch() == Worker(Pipeline(torch.ones(SIZE, 3)), tmp_path).epoch()
    assert not rows.any()


def test_a_small_cache_keeps_its_first_samples(tmp_path, monkeypatch):
    monkeypatch.setitem(folder.bounds, tmp_path, 0.1)
    worker = Worker(Pipeline(Made(), transform=Augment(), cache=True), tmp_path)
    worker.epoch(0)
    first = [index for index in range(SIZE) if worker.store.get(index)]

    assert worker.epoch(1) == Worker(Pipeline(Made(), transform=Augment()), tmp_path).epoch(1)
    assert len(first) == 6 and first == [index for index in range(SIZE) if worker.store.get(index)]


def test_failures_and_odd_samples_are_not_kept(tmp_path, caplog):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:-900])

    def make(_, index):
        odd = {1: lambda: 1 / 0, 3: lambda: None, 5: threading.Lock, 7: lambda: Image.open(io.BytesIO(cut))}
        return odd.get(index, lambda: index)()

    def read(sample):
        return len(sample.tobytes() if isinstance(sample, Image.Image) else type(sample).__name__)

    cut = path.read_bytes()
    plain, cached = (
        Worker(Pipeline(Made(make), transform=read, on_error="skip", cache=cache), tmp_path) for cache in (False, True)
    )

    assert cached.epoch() == cached.epoch() == plain.epoch()
    assert cached.store.held()[0] == SIZE - 4
    assert caplog.text.count("samples such as 5 are not cached, since they hold a lock") == 1


def forked_draw(_):
    state = random.getstate()
    value = random.random()
    random.setstate(state)
    return value


def lazy_draw(self):
    self.late = getattr(self, "late", None) or random.Random(0)
    return self.late.random()


RANDOM = {
    "random": (lambda _: random.random() > 1, "draws from the random module"),
    "numpy": (lambda _: np.random.rand(), "draws from NumPy's"),
    "torch": (lambda _: torch.rand(1).item(), "draws from torch's"),
    "seeding": (lambda _: random.seed(3) or 0, "or seeds it"),
    "owned": (lambda self: self.rng.random() > 1, "draws from dataset.rng"),
    "made on first use": (lazy_draw, "draws from dataset.late"),
    "unseeded numpy": (lambda _: np.random.default_rng().random(), "loaded twice"),
    "unseeded random": (lambda _: random.Random().random(), "loaded twice"),
    "uuid": (lambda _: uuid.uuid4().int % 2**62, "calls urandom"),
    "clock": (lambda _: time.perf_counter_ns(), "calls perf_counter_ns"),
    "worker's seed": (lambda _: get_worker_info().seed % 2**62, "calls get_worker_info"),
    "torch's seed": (lambda _: torch.initial_seed() % 2**62, "calls initial_seed"),
    "put back": (forked_draw, "loaded twice"),
}


@pytest.mark.parametrize(("draw", "message"), RANDOM.values(), ids=RANDOM)
def test_a_random_dataset_is_refused_at_start_up_or_when_it_shows_and_never_skipped(draw, message, tmp_path):
    with pytest.raises(SettingsError, match=f"cache=True is refused for data.*{message}"):
        Worker(Pipeline(Made(lambda self, _: draw(self)), cache=True), tmp_path)

    rarely = Made(lambda self, index: draw(self) if index == UNTRIED else 0)
    worker = Worker(Pipeline(rarely, on_error="skip", cache=True), tmp_path)
    with pytest.raises(DataError, match=f"Sample {UNTRIED} .*{message}"):
        worker.epoch()
    assert worker.store.get(UNTRIED) is None


class Shuffled(Made):
    def __init__(self):
        super().__init__(lambda self, index: self.order[index])
        self.order = list(range(SIZE))

    def set_epoch(self, epoch):
        if epoch >= 3:
            self.order.reverse()


def test_a_dataset_that_follows_the_epoch_is_refused_as_soon_as_it_may(tmp_path):
    with pytest.raises(SettingsError, match=r"set_epoch changes dataset\.epoch"):
        Worker(Pipeline(Epochal(lambda self, index: index + (self.epoch > 50)), cache=True), tmp_path)

    worker = Worker(Pipeline(Shuffled(), cache=True), tmp_path)
    assert worker.epoch(0) == worker.epoch(2)
    with pytest.raises(DataError, match=r"set_epoch changes dataset\.order"):
        worker.epoch(3)


class Padding(Made):
    def __getitems__(self, indices):
        return [np.full(max(indices) + 1, index) for index in indices]


class Collated(Made):
    def __getitems__(self, indices):
        return np.stack([self[index] for index in indices])


def by_lists(dataset):
    return DataLoader(dataset, sampler=BatchSampler(SequentialSampler(dataset), 4, False), batch_size=None)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Made(lambda self, _: len(self.loads)), "loaded twice"),
        (Made(lambda *_: {"lock": threading.Lock()}), "cannot be kept, since it holds a lock"),
        (Padding(), "not the same from __getitems__"),
        (Collated(), "gives a batch rather than a list"),
        (by_lists(TensorDataset(torch.arange(8))), "lists of indices"),
        (ChainDataset([]), "this ChainDataset has none"),
    ],
)
def test_other_refusals(dataset, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        Worker(Pipeline(dataset, cache=True), tmp_path)


def test_a_transform_that_rests_on_the_last_load_is_refused(tmp_path):
    dataset = Made()

    with pytest.raises(SettingsError, match="makes something else of sample 0"):
        Worker(Pipeline(dataset, transform=lambda values: values + dataset.loads[-1], cache=True), tmp_path)


def test_a_change_that_nothing_sees_is_found_by_check_and_by_loading_hits_again(tmp_path, monkeypatch):
    worker = Worker(Pipeline(dataset := Made(lambda _, index: index), cache=True), tmp_path)
    worker.epoch()
    dataset.make = lambda _, index: index + (index == UNTRIED)

    assert worker.run(jobs.CompareBatch(dataset="data", batch=worker.job([UNTRIED]))).differences
    monkeypatch.setattr(samples, "_RECHECKED", 1)
    with pytest.raises(DataError, match=f"Sample {UNTRIED} is no longer what the cache holds"):
        worker.epoch()
    assert worker.store.held()[0] == 0
    assert worker.epoch() == Worker(Pipeline(dataset), tmp_path).epoch()
