"""Which settings the served code leaves to the trainer."""

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, DistributedSampler, RandomSampler

from batchwire_server import Pipeline, mix
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker.trials.describe import describe

DATA = list(range(10))
ALL = ("batch_size", "shuffle", "seed")


@pytest.mark.parametrize(
    ("source", "unset"),
    [
        (DATA, ALL),
        (DataLoader(DATA), ("seed",)),
        (DataLoader(DATA, shuffle=True), ("seed",)),
        (DataLoader(DATA, generator=torch.Generator().manual_seed(0)), ()),
        (DataLoader(DATA, sampler=RandomSampler(DATA, generator=torch.Generator())), ()),
        (DataLoader(DATA, sampler=DistributedSampler(DATA, 1, 0)), ()),
        (mix({"a": DATA, "b": DATA}, {"a": 1, "b": 1}), ALL),
        (mix({"a": DATA, "b": DataLoader(DATA)}, {"a": 1, "b": 1}), ("seed",)),
        (mix({"a": DATA, "b": DataLoader(DATA, generator=torch.Generator())}, {"a": 1, "b": 1}), ()),
    ],
)
def test_what_no_code_chose_is_unset(source, unset):
    pipeline = source if isinstance(source, Pipeline) else Pipeline(source)
    assert describe(Fetcher("train", pipeline), probe=False).defaults.unset == unset


def test_an_iterable_dataset_decides_its_own_order():
    assert Pipeline(ChainDataset([])).defaults.of_iterable().unset == ("batch_size", "seed")
