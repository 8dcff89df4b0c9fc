"""`Pipeline(transform=...)` over a map-style dataset."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, Sampler

from batchwire.errors import SettingsError
from batchwire_server import Pipeline, SimpleDataset, mix, packed, pad_collate
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc import jobs
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.plan import Draws
from batchwire_server.worker.batches import flat_batches
from batchwire_server.worker.runner import Runner
from batchwire_server.worker.trials.describe import describe


def fetched(pipeline, indices, epoch=0, position=0):
    fetcher = Fetcher("data", pipeline)
    fetcher.begin(epoch)
    return fetcher.seeded(0, epoch, position, fetcher.fetch, indices)


def double_in_place(sample):
    sample["input_ids"] = sample["input_ids"] * 2
    return sample


def test_it_runs_once_through_packing_and_mixing_and_leaves_the_dataset_as_it_was():
    source = Pipeline([{"input_ids": [1, 2]}], transform=double_in_place)
    mixed = mix({"a": packed(source, 4)}, {"a": 1})
    assert [fetched(mixed, [0]).samples[0]["input_ids"].tolist() for _ in range(2)] == [[1, 2, 1, 2]] * 2


class Epochal:
    classes, mean, epoch = ("no", "yes"), 0.5, 0

    def __init__(self):
        self.generator, self.calls = random.Random(), []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [self.epoch, self.generator.random()]

    def __call__(self, sample):
        return sample + self[0]


class Forwarding:
    def __init__(self):
        self.inner = Epochal()

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("kind", [Epochal, Forwarding])
def test_the_dataset_and_the_transform_both_get_epochs_and_seeds(kind):
    def sample(position):
        pipeline = Pipeline(kind(), transform=Epochal(), expose=["mean"])
        assert pipeline.attributes == {"classes": ("no", "yes"), "mean": 0.5}
        return fetched(pipeline, [0], 3, position).samples[0]

    first, again, other = sample(0), sample(0), sample(1)
    assert (first, first[::2]) == (again, [3, 3])
    assert not {*first[1::2]} & {*other[1::2]}


def test_getitems_is_used_unless_it_gives_a_collated_batch():
    class Rows(list):
        def __getitems__(self, indices):
            return [self[index] + 10 for index in indices]

    class Columns(list):
        def __getitems__(self, indices):
            return torch.tensor(indices), torch.tensor(indices)

    assert fetched(Pipeline(Rows([1, 2]), transform=str), [0, 1]).samples == ["11", "12"]
    assert fetched(Pipeline(Columns([1, 2]), transform=str), [0, 1]).samples == ["1", "2"]


def test_a_sample_that_is_none_or_that_the_transform_fails_on_is_skipped():
    samples, _, skipped = fetched(Pipeline(["1", None, "x"], transform=int, on_error="skip"), [0, 1, 2])
    assert (samples, [reason[:17] for _, reason in skipped]) == ([1], ["is None", "raised ValueError"])


def test_the_path_that_runs_no_user_code_is_not_taken():
    dataset = SimpleDataset([([1, 2], 0), ([3], 1)])
    assert flat_batches(Pipeline(dataset, collate_fn=pad_collate)) is not None
    assert flat_batches(Pipeline(dataset, collate_fn=pad_collate, transform=tuple)) is None


def test_check_compares_with_the_users_loader_over_transformed_samples():
    loader = DataLoader(range(8), batch_size=2)
    runner = Runner({"data": Pipeline(loader, transform=lambda number: -number)}, ServerSettings())
    batch = jobs.MakeBatches(dataset="data", seed=0, epoch=0, batches=[Draws(0, 0, 2, [1, 2])])
    assert runner.run(jobs.CompareBatch("data", batch), None) == jobs.Comparison()
    assert loader.dataset == range(8)


def test_a_sampler_that_changes_the_dataset_within_is_still_refused():
    class Scaled:
        scale = 1

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index * self.scale

    class Scaling(Sampler):
        def __init__(self, dataset):
            self.dataset = dataset

        def set_epoch(self, epoch):
            self.dataset.scale = epoch + 1

        def __iter__(self):
            return iter(range(4))

    dataset = Scaled()
    with pytest.raises(SettingsError, match="Its Scaling changes"):
        describe(Fetcher("data", Pipeline(DataLoader(dataset, sampler=Scaling(dataset)), transform=float)), True)
