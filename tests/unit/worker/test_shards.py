"""A sampler that yields one rank's share gives every rank's draws, or is refused."""

import itertools
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from torch.utils import data

from batchwire import LimitError, SettingsError
from batchwire_server import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker.trials.describe import describe
from batchwire_server.worker.user_samplers import run_sampler


def fetcher_of(sampler, size, **options):
    return Fetcher(
        "train", Pipeline(data.DataLoader(range(size), **(options or {"sampler": sampler, "batch_size": 4})))
    )


def served(sampler, size=48, epoch=0):
    return run_sampler(fetcher_of(sampler, size), None, 0, epoch, 1000)[0].tolist()


def local(make, ranks, epoch=0):
    """Each step's batches, rank after rank."""
    samplers = [make(rank) for rank in range(ranks)]
    for sampler in samplers:
        sampler.epoch = epoch
    steps = zip(*(data.BatchSampler(sampler, 4, False) for sampler in samplers), strict=True)
    return [index for step in steps for batch in step for index in batch]


class Strided:
    def __init__(self, size, num_replicas, rank, repeats=1):
        self.size, self.num_replicas, self.rank, self.repeats, self.epoch = size, num_replicas, rank, repeats, 0
        self.kept = -(-size // num_replicas)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(self.size).repeat(self.repeats).tolist()
        return iter((order * 2)[self.rank :: self.num_replicas][: self.kept])


class Repeating(Strided, data.DistributedSampler):
    def __init__(self, size, num_replicas, rank, repeats):
        data.DistributedSampler.__init__(self, range(size), num_replicas, rank)
        super().__init__(size, num_replicas, rank, repeats)


class Precomputed:
    def __init__(self, num_replicas=2, rank=0):
        self.num_replicas, self.rank, self.share = num_replicas, rank, list(range(rank, 48, num_replicas))

    def __iter__(self):
        return iter(self.share)


class SeededByRank(Precomputed):
    def __iter__(self):
        return iter(random.Random(self.rank).choices(self.share, k=24))


class PrecomputedSubclass(SeededByRank, data.DistributedSampler):
    def __init__(self):
        data.DistributedSampler.__init__(self, range(48), 2, 0)
        super().__init__()

    def __iter__(self):
        return iter(random.Random(self.rank).choices(self.share, k=self.num_samples))


@pytest.mark.parametrize("kind", [Strided, Repeating])
@pytest.mark.parametrize(("ranks", "repeats"), [(2, 3), (3, 3), (2, 4), (4, 3)])
def test_repeated_augmentation_gives_each_rank_its_local_batches(kind, ranks, repeats):
    for epoch in range(2):
        expected = local(lambda rank: kind(48, ranks, rank, repeats), ranks, epoch)
        assert served(kind(48, ranks, 1, repeats), epoch=epoch) == expected


@pytest.mark.parametrize("size", [48, 49, 2])
def test_every_sample_comes_once_without_the_padding(size):
    assert sorted(served(Strided(size, 3, 2), size)) == list(range(size))


@pytest.mark.parametrize(
    ("count", "rank"),
    [
        ("world_size", "rank"),
        ("_world_size", "_rank"),
        ("num_processes", "process_index"),
        ("nranks", "local_rank"),
        ("num_tasks", "rank"),
        ("n_gpus", "rank"),
        ("dp_world_size", "dp_rank"),
    ],
)
def test_other_names_in_a_part_that_cannot_be_copied(count, rank):
    class Inner:
        def __iter__(self):
            return iter(range(getattr(self, rank), 48, getattr(self, count)))

    class Outer:
        def __iter__(self):
            return iter(self.inner)

    outer = Outer()
    outer.inner, outer.lock = Inner(), threading.Lock()
    vars(outer.inner).update({count: 2, rank: 0})
    assert sorted(served(outer)) == list(range(48))
    assert vars(outer.inner) == {count: 2, rank: 0}


def test_a_batch_samplers_batches_stay_whole():
    class Batches(data.BatchSampler):
        pass

    fetcher = fetcher_of(None, 48, batch_sampler=Batches(Strided(48, 2, 0), 4, False))
    indices, bounds = run_sampler(fetcher, None, 0, 0, 1000)
    assert (indices.tolist(), set(np.diff(bounds))) == (local(lambda rank: Strided(48, 2, rank), 2), {4})


@pytest.mark.parametrize("sampler", [Precomputed(), SeededByRank(), PrecomputedSubclass()], ids=type)
def test_a_share_that_the_constructor_chose_is_refused(sampler):
    with pytest.raises(SettingsError, match=r"has num_replicas=2.* Build it with num_replicas=1 and rank=0"):
        describe(fetcher_of(sampler, 48), True)


def test_what_yields_everything_is_served_as_it_is():
    whole = Precomputed(1)
    assert served(whole) == list(range(48))
    whole.num_replicas = 4
    assert served(whole) == list(range(48))
    assert served(Repeating(48, 1, 0, 3)) == list(Repeating(48, 1, 0, 3))


@pytest.mark.parametrize("options", [{}, {"drop_last": True}])
def test_a_subclass_that_can_be_one_rank_keeps_that_order(options):
    class Backwards(data.DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    assert served(Backwards(range(49), 3, 1, **options), 49) == list(Backwards(range(49), 1, 0))


def test_a_subclass_that_draws_at_random_as_one_rank_draws_as_many():
    class Drawing(data.DistributedSampler):
        def __iter__(self):
            return iter(random.choices(range(48), k=self.num_samples))

    assert served(Drawing(range(48), 2, 0)) == served(Drawing(range(48), 1, 0))


def test_a_sharded_sampler_that_never_ends_is_stopped():
    class Endless(Precomputed):
        def __iter__(self):
            return itertools.cycle(self.share)

    with pytest.raises(LimitError, match="max_draws=1,000"):
        served(Endless())


class Holding:
    def __init__(self, indices, **attributes):
        vars(self).update(attributes, indices=indices)

    def __iter__(self):
        return iter(self.indices)


SETTINGS = [
    {"args": SimpleNamespace(world_size=2, rank=0)},
    {"cfg": {"world_size": 2, "rank": 0}},
    {"num_gpus": 2, "rank": 0},
    {"num_gpus": 2, "num_nodes": 3, "rank": 0},
]


@pytest.mark.parametrize("settings", SETTINGS[:3])
def test_a_share_chosen_by_settings_that_it_holds_is_refused(settings):
    with pytest.raises(SettingsError, match=r"one rank's share.*=2"):
        served(Holding(range(0, 48, 2), **settings))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("count", [48, 40, 10])
def test_one_that_only_holds_the_settings_is_served_and_a_short_one_warned_of(settings, count, caplog):
    assert served(Holding(range(count), **settings)) == list(range(count))
    assert ("If that is one rank's share" in caplog.text) == (count == 10)


@pytest.mark.parametrize("settings", [{"num_tasks": 2}, {"num_tasks": 2, "rank": 0, "world_size": 1}])
def test_a_count_of_something_else_is_no_count_of_ranks(settings):
    assert served(Holding(range(24), **settings)) == list(range(24))


def test_a_rank_in_a_dict_is_followed():
    class Configured(Holding):
        def __iter__(self):
            return iter(self.indices[self.cfg["rank"] :: self.cfg["num_replicas"]])

    sampler = Configured(range(48), cfg={"num_replicas": 2, "rank": 0}, lock=threading.Lock())
    assert (sorted(served(sampler)), sampler.cfg["rank"]) == (list(range(48)), 0)
