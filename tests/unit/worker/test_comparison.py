"""The comparison with the real loader, through a real runner. What a server would refuse is handed to it directly."""

import random
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, default_collate
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from batchwire import DataError
from batchwire.wire.frames import COMPACT_ENCODINGS, ENCODINGS
from batchwire_server import Pipeline, SimpleDataset, mix, pad_collate
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc import jobs
from batchwire_server.ipc.slots import Inline
from batchwire_server.sampling.plan import Draws
from batchwire_server.worker.runner import Runner
from tests.support.apps.inspected import Made

# torch warns of a sampler's or a loader's options on small machines, and batchwire of attributes that it loses.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NOISY = Made(40, lambda index: {"x": torch.rand(2), "y": np.random.rand(), "z": random.random(), "index": index})
PIXELS = Made(40, lambda index: torch.full((2,), 255.0))


@pytest.fixture(autouse=True)
def _not_left_as_a_worker(monkeypatch):
    monkeypatch.setattr(torch_worker, "_worker_info", None)
    monkeypatch.setitem(torch_collate.default_collate_fn_map, torch.Tensor, torch_collate.collate_tensor_fn)


def unrefused(loader):
    """A pipeline that serves the loader's dataset and collate, whatever the loader itself does."""
    inner = getattr(loader, "loader", loader)
    pipeline = Pipeline(DataLoader(inner.dataset, batch_size=4, collate_fn=inner.collate_fn))
    pipeline.defaults = replace(pipeline.defaults, loader=loader)
    return pipeline


def run(pipeline, job):
    return Runner({"train": pipeline}, ServerSettings()).run(job, Inline().write)


def compared(target, indices=(3, 1, 2), encodings=ENCODINGS):
    draws = Draws(2, 8, 11, list(indices))
    batch = jobs.MakeBatches(dataset="train", seed=7, epoch=1, batches=[draws], encodings=encodings)
    return run(target if isinstance(target, Pipeline) else Pipeline(target), jobs.CompareBatch("train", batch))


def ordered(loader, batches):
    indices, sizes = np.concatenate(batches).astype(np.int64), np.array(list(map(len, batches)))
    return run(unrefused(loader), jobs.CompareOrder("train", 0, indices, sizes))


def in_fours(indices):
    return list(BatchSampler(indices, 4, drop_last=False))


class Logging(DataLoader):
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from super().__iter__()


class Endless(DataLoader):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class Counted(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        for _ in range(len(self.sampler) // self.batch_size):
            yield next(batches)


class Staged(Made):
    def set_epoch(self, epoch):
        self.make = lambda index: index + 100 * epoch


class Announcing(DataLoader):
    def __iter__(self):
        self.dataset.set_epoch(5)
        return super().__iter__()


def accelerated():
    loaders = pytest.importorskip("accelerate.data_loader")
    return unrefused(loaders.prepare_data_loader(DataLoader(NOISY, 4), num_processes=1, process_index=0))


def popping(samples):
    return {"index": [sample.pop("index") for sample in samples], **default_collate(samples)}


SOUND = {
    "bare": lambda: NOISY,
    "workers": lambda: DataLoader(NOISY, 4, shuffle=True, num_workers=2, persistent_workers=True, timeout=5),
    "generator": lambda: DataLoader(NOISY, 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "batch sampler": lambda: DataLoader(NOISY, batch_sampler=[[0, 1], [2]]),
    "lists as keys": lambda: DataLoader(
        data.TensorDataset(torch.rand(9)), None, sampler=BatchSampler(range(9), 4, False)
    ),
    "another collate": lambda: Pipeline(DataLoader(NOISY, 4), collate_fn=len),
    "changes fresh samples": lambda: DataLoader(NOISY, 4, collate_fn=popping),
    "flat": lambda: Pipeline(SimpleDataset([([1] * (n + 1), n) for n in range(9)]), collate_fn=pad_collate),
    "mix": lambda: mix({"a": NOISY, "b": NOISY}, {"a": 1, "b": 1}),
    "large": lambda: Made(9, lambda index: torch.rand(2**17)),
    "skips": lambda: Pipeline(Made(9, lambda index: random.random() / (index - 1)), on_error="skip"),
    "logging": lambda: unrefused(Logging(NOISY, 4)),
    "endless": lambda: unrefused(Endless(NOISY, 4)),
    "tells the epoch": lambda: unrefused(Announcing(Staged(9, int), 4)),
    "accelerate": accelerated,
    "counted": lambda: unrefused(Counted(NOISY, 4)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_pipeline_equals_its_loader_down_to_the_random_draws(name):
    assert compared(SOUND[name]()) == jobs.Comparison()


def test_an_unbatched_loader_is_given_single_indices():
    assert compared(DataLoader(NOISY, batch_size=None), [5]) == jobs.Comparison()


def test_the_loader_is_left_as_it_was():
    loader = Logging(NOISY, 4, num_workers=1)
    before = dict(vars(loader))
    compared(unrefused(loader))
    assert vars(loader) == before


class Boxes(torch.Tensor):
    """As torchvision's: its geometry is in a public attribute."""


class Volume(torch.Tensor):
    """As MONAI's: its geometry is behind a property."""

    affine = property(lambda self: self._meta["affine"])


def annotated(samples):
    boxes, volume = torch.tensor([[0, 0, 20, 10]]).as_subclass(Boxes), torch.ones(2).as_subclass(Volume)
    boxes.canvas_size, volume._meta = (10, 100), {"affine": 3 * torch.eye(4)}
    return {"boxes": boxes, "volume": volume}


def test_lost_boxes_and_geometry_are_found():
    found = compared(DataLoader(PIXELS, 4, collate_fn=annotated), encodings=COMPACT_ENCODINGS).differences
    assert [(one.path, one.served, one.unregistered, one.harmless) for one in found] == [
        ("batch['boxes']", "type Tensor, without canvas_size", "Boxes", False),
        ("batch['volume']", "type Tensor, without _meta", "Volume", False),
    ]


class Dividing(DataLoader):
    def __iter__(self):
        return (batch / 255 for batch in super().__iter__())


class Prefetching:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter([batch / 255 for batch in self.loader])


@pytest.mark.parametrize("loader", [Dividing(PIXELS, 4), Prefetching(DataLoader(PIXELS, 4))])
def test_an_iter_that_changes_values_is_named(loader):
    comparison = compared(unrefused(loader))
    (one,) = comparison.differences
    assert (one.own, one.served[:5], one.method) == ("1.0 at [0, 0]", "255.0", f"{type(loader).__name__}.__iter__")
    assert comparison.unsteady == []


def test_a_harmless_iter_is_not_blamed_for_what_the_codec_loses():
    found = compared(unrefused(Logging(PIXELS, 4, collate_fn=annotated)), encodings=()).differences
    assert [one.method for one in found] == ["", ""]


@pytest.mark.parametrize(("times", "told"), [(0, "no batch"), (2, "several batches")])
def test_an_iter_that_drops_or_repeats_batches_is_named(times, told):
    class Echoing(DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() for _ in range(times))

    (one,) = compared(unrefused(Echoing(PIXELS, 4))).differences
    assert (one.own, one.method) == (told, "Echoing.__iter__")


@pytest.mark.parametrize(
    ("batches", "told"),
    [(lambda: [0], "does not draw from the loader's batch_sampler"), (lambda: 1 / 0, "ZeroDivision")],
)
def test_a_loader_that_cannot_be_given_the_indices_is_an_error(batches, told):
    class Own(DataLoader):
        def __iter__(self):
            return iter(batches())

    error = compared(unrefused(Own(PIXELS, 4)))
    assert isinstance(error, DataError) and told in str(error)


def test_what_does_not_repeat_is_told_apart_from_a_difference():
    calls = count()
    assert set(compared(Made(9, lambda index: {"same": 0, "calls": next(calls)})).unsteady) == {"batch['calls']"}
    stored = [torch.ones(2) for _ in range(9)]
    negating = DataLoader(stored, 4, collate_fn=lambda samples: torch.stack([one.neg_() for one in samples]))
    assert set(compared(negating).unsteady) == {"batch"}
    assert "KeyError" in compared(DataLoader([NOISY[0] for _ in range(9)], 4, collate_fn=popping)).failure


class Share(data.Sampler):
    """As timm's samplers: one rank's, and no `DistributedSampler`."""

    num_replicas, rank = 2, 0

    def __iter__(self):
        return iter(range(self.rank, 40, self.num_replicas))


@pytest.mark.parametrize("sampler", [Share(), data.DistributedSampler(NOISY, 2, 1)])
def test_a_sampler_of_one_rank_must_be_served_whole(sampler):
    loader = DataLoader(NOISY, 4, sampler=sampler)
    assert f"{type(sampler).__name__} has num_replicas=2" in ordered(loader, in_fours(sampler)).fault
    assert ordered(loader, in_fours(range(40))).fault is None


def test_another_shuffle_is_no_fault():
    shuffled = in_fours(random.Random(0).sample(range(40), 40))
    assert ordered(DataLoader(NOISY, 4, shuffle=True), shuffled) == (
        None,
        "40 draws in 10 batches, as the real loader has",
    )
    assert ordered(DataLoader(NOISY, 4, sampler=data.WeightedRandomSampler([1] * 40, 8)), shuffled[:2]).fault is None
    assert ordered(DataLoader(Made(5, int), 4, shuffle=True, drop_last=True), [[4, 2, 1, 0]]).fault is None


def test_a_share_that_no_attribute_shows_is_counted():
    share = range(0, 40, 2)
    assert "covers 20 of the 40 samples" in ordered(DataLoader(NOISY, 4, sampler=share), in_fours(share)).summary


class Short(DataLoader):
    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("loader", "served", "told"),
    [
        (
            DataLoader(NOISY, 4, shuffle=True),
            in_fours(range(36)),
            "has 40 draws in 10 batches, and the served one has 36",
        ),
        (DataLoader(NOISY, 8, shuffle=True), in_fours(range(40)), "has 40 draws in 5 batches"),
        (DataLoader(NOISY, 4, shuffle=True), in_fours([0, *range(39)]), "leaves out 1 of the samples, such as [39]"),
        (DataLoader(NOISY, 4), in_fours(range(39, -1, -1)), "the same batches in every epoch"),
        (Short(NOISY, 4), in_fours(range(40)), "Short.__len__ gives 3 batches"),
    ],
)
def test_an_epoch_that_covers_other_samples_is_a_fault(loader, served, told):
    assert told in ordered(loader, served).fault
