"""A user's sampler gives one order for each seed and epoch, wherever it keeps its randomness."""

import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

from batchwire import LimitError, SettingsError
from batchwire_server import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker.user_samplers import run_sampler


def run(sampler, seed=0, epoch=0):
    fetcher = Fetcher("train", Pipeline(range(40), samplers={"mine": sampler}))
    return run_sampler(fetcher, "mine", seed, epoch, 1000)[0].tolist()


class Sorted:
    """Orders the samples by whatever `draw` takes from `source`."""

    def __init__(self, draw, source=None):
        self.draw, self.source = draw, source

    def __iter__(self):
        return iter(sorted(range(40), key=lambda _: self.draw(self.source)))


class Chained:
    def __init__(self, *parts):
        self.parts = {"all": list(parts)}

    def __iter__(self):
        return itertools.chain(*self.parts["all"])


def seeded_torch():
    return data.RandomSampler(range(40), generator=torch.Generator().manual_seed(1))


def locked(sampler):
    sampler.lock = threading.Lock()
    return sampler


SAMPLERS = {
    "random": lambda: Sorted(lambda _: random.random()),
    "numpy": lambda: Sorted(lambda _: np.random.rand()),
    "torch": lambda: Sorted(lambda _: torch.rand(())),
    "Random": lambda: Sorted(random.Random.random, random.Random(1)),
    "RandomState": lambda: Sorted(np.random.RandomState.rand, np.random.RandomState(1)),
    "Generator": lambda: Sorted(np.random.Generator.random, np.random.default_rng()),
    "in a batch sampler": lambda: data.BatchSampler(seeded_torch(), 7, False),
    "in a list in a dict": lambda: Chained(seeded_torch()),
    "cannot be copied": lambda: locked(Chained(seeded_torch())),
    "wrapped DistributedSampler": lambda: Chained(data.DistributedSampler(range(40), 3, 2, drop_last=True)),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_same_epoch_repeats_and_the_next_differs(kind):
    sampler = SAMPLERS[kind]()
    first, second = run(sampler), run(sampler, epoch=1)
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second
    assert run(sampler) == run(SAMPLERS[kind]()) == first
    assert run(sampler, seed=1) != first or "Distributed" in kind


def test_two_generators_in_one_sampler_get_different_seeds():
    order = run(Chained(seeded_torch(), seeded_torch()))
    assert order[:40] != order[40:]


def test_a_sampler_that_counts_its_own_epochs_is_warned_about(caplog):
    class Counting:
        def __init__(self):
            self.epoch = 0

        def __iter__(self):
            self.epoch += 1
            return iter([self.epoch])

    class Told(Counting):
        def set_epoch(self, epoch):
            self.epoch = epoch

    assert (run(Told(), epoch=3), caplog.text) == ([4], "")
    assert run(Counting(), epoch=3) == [1]
    assert "counts epochs in 'epoch'" in caplog.text


def test_an_outer_set_epoch_has_the_last_word():
    class Doubling(Chained):
        def set_epoch(self, epoch):
            self.parts["all"][0].set_epoch(2 * epoch)

    inner = data.DistributedSampler(range(40), 1, 0)
    assert run(Doubling(inner), epoch=3) == run(Chained(inner), epoch=6)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ([0, 1.0], "yielded 1.0. Only integer indices"),
        ([[0, "a"]], "Only integer indices"),
        ([2**63], "Only integer indices"),
        ([-41], "holds index -41"),
        ([[0], []], "an empty batch"),
        ([0, [1, 2]], "both lists and single indices"),
        ([[1, 2], 0], "both lists and single indices"),
        (iter([0]), "runs only once"),
    ],
)
def test_what_is_no_order_is_refused(sampler, message):
    with pytest.raises(SettingsError, match=message):
        run(sampler)


def test_a_sampler_that_never_ends_is_stopped():
    class Endless:
        def __iter__(self):
            return itertools.repeat(0)

    with pytest.raises(LimitError, match="max_draws=1,000"):
        run(Endless())
