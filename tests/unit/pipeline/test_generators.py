"""Generators that user code owns are found and seeded, so a batch is the same in any worker and at any time."""

import copy
import functools
import os
import random
import threading
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info

from batchwire_server import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher

KINDS = {
    "Generator": (np.random.default_rng, lambda rng: rng.random()),
    "Philox": (lambda: np.random.Generator(np.random.Philox()), lambda rng: rng.random()),
    "BitGenerator": (np.random.PCG64, lambda bits: np.random.Generator(bits).random()),
    "RandomState": (np.random.RandomState, lambda rng: rng.randn()),
    "RandomState on PCG64": (lambda: np.random.RandomState(np.random.PCG64()), lambda rng: rng.randn()),
    "Random": (random.Random, lambda rng: rng.gauss()),
    "torch": (torch.Generator, lambda rng: torch.rand((), generator=rng, dtype=torch.float64).item()),
}
MODULE_RNG = np.random.default_rng()


class Drawn:
    """Each sample is `draw(self)`."""

    def __init__(self, draw, **attributes):
        vars(self).update(attributes, draw=draw)

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.draw(self)


def batches(pipeline, starts, epoch=0):
    """As one new worker makes them, by each batch's first index."""
    fetcher = Fetcher("train", pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline, collate_fn=list))
    fetcher.begin(epoch)

    def load(indices):
        return fetcher.collate(fetcher.fetch(indices).samples, indices)

    return {start: fetcher.seeded(0, epoch, start, load, [start, start + 1, start + 2]) for start in starts}


def assert_repeats_and_never_draws_twice(build):
    starts = range(0, 60, 3)
    forwards = batches(build(), starts)
    assert batches(build(), reversed(starts)) == forwards
    assert batches(build(), [30]) == {30: forwards[30]}
    draws = [draw for batch in (*forwards.values(), *batches(build(), starts, 1).values()) for draw in batch]
    assert len(set(draws)) == 120


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_generator(kind):
    make, draw = KINDS[kind]
    assert_repeats_and_never_draws_twice(lambda: Drawn(lambda self: draw(self.rng), rng=make()))


class Slotted:
    __slots__ = ("rng", "unset")

    def __init__(self):
        self.rng = random.Random()

    def __call__(self, _):
        return self.rng.random()


class Base:
    rng = random.Random()

    def __call__(self, _):
        return self.rng.random()


class Derived(Base):
    pass


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = random.Random()

    def forward(self, _):
        return self.rng.random()


def from_the_module(_):
    return through_a_helper()


def through_a_helper():
    return MODULE_RNG.random()


def in_a_closure():
    rng = random.Random()
    return Drawn(lambda _: rng.random())


def far_down():
    inner = Drawn(Slotted())
    for _ in range(40):
        inner = Subset(inner, range(60))
    return inner


def in_a_thread_local():
    local = threading.local()
    local.rng = random.Random()
    return Drawn(lambda self: self.local.rng.random(), local=local)


def make_on_first_use(self):
    if getattr(self, "rng", None) is None:
        self.rng = np.random.default_rng(get_worker_info().seed)
    return self.rng.random()


def make_for_this_process(self):
    if self.pid != os.getpid():
        self.pid, self.rng = os.getpid(), random.Random(7)
    return self.rng.random()


def start_worker(_):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


def keep_the_seed(_):
    get_worker_info().dataset.seed = torch.initial_seed() % 2**32


class ByKeptSeed(Drawn):
    def __getitem__(self, index):
        return random.Random(self.seed + index).random()


class MadeEachEpoch(Drawn):
    def set_epoch(self, epoch):
        self.transform = Drawn(None, rng=np.random.default_rng(epoch))


class ForgetsEachEpoch(Drawn):
    def set_epoch(self, epoch):
        self.rng = None


HOMES = {
    "slots": lambda: Drawn(Slotted()),
    "a base class": lambda: Drawn(Derived()),
    "a module of torch's": lambda: Drawn(torch.nn.Sequential(torch.nn.Identity(), Layer())),
    "a global": lambda: Drawn(from_the_module),
    "a closure": in_a_closure,
    "a default": lambda: Drawn(lambda _, rng=random.Random(): rng.random()),  # noqa: B008
    "a partial": lambda: Drawn(functools.partial(lambda rng, _: rng.random(), random.Random())),
    "a bound method": lambda: Drawn(lambda self: self.uniform(), uniform=np.random.default_rng().uniform),
    "containers": lambda: Drawn(lambda self: self.all["a"][0][0].random(), all={"a": (deque([random.Random()]),)}),
    "a long list": lambda: Drawn(lambda self: self.all[1021].random(), all=[random.Random() for _ in range(1100)]),
    "one of many parts": lambda: Subset(ConcatDataset([[0]] * 99 + [Drawn(Slotted())] + [[0]]), range(99, 159)),
    "far down": far_down,
    "a thread local": in_a_thread_local,
    "the collate function": lambda: Pipeline(
        range(60), collate_fn=(lambda one: lambda some: [*map(one, some)])(Layer())
    ),
    "first use, from None": lambda: Drawn(make_on_first_use, rng=None),
    "first use, a new attribute": lambda: Drawn(make_on_first_use),
    "first use, late": lambda: ConcatDataset([Subset(Drawn(make_on_first_use), range(20)) for _ in range(3)]),
    "first use, in a dict": lambda: Drawn(lambda self: self.all.setdefault(id(self), random.Random()).random(), all={}),
    "first use, replacing one": lambda: Drawn(make_for_this_process, pid=0, rng=random.Random()),
    "first use in each epoch": lambda: ForgetsEachEpoch(make_on_first_use),
    "worker_init_fn": lambda: DataLoader(Drawn(lambda self: self.rng.random()), worker_init_fn=start_worker),
    "a seed from worker_init_fn": lambda: DataLoader(ByKeptSeed(None), worker_init_fn=keep_the_seed),
    "set_epoch": lambda: MadeEachEpoch(lambda self: self.transform.rng.random()),
}


@pytest.mark.parametrize("home", HOMES)
def test_a_generator_is_found_wherever_it_is_kept(home):
    assert_repeats_and_never_draws_twice(HOMES[home])


def test_one_that_is_made_anew_in_each_epoch_is_found_again():
    fetcher = Fetcher("train", Pipeline(ForgetsEachEpoch(make_on_first_use), collate_fn=list))
    for epoch in range(3):
        fetcher.begin(epoch)
        got = {at: fetcher.seeded(0, epoch, at, fetcher.fetch, [at, at + 1, at + 2]).samples for at in (0, 3)}
        assert got == batches(ForgetsEachEpoch(make_on_first_use), (3, 0), epoch)


def pairs(first, second):
    dataset = Drawn(lambda self: (self.first.random(), self.second.random()), first=first, second=second)
    return [pair for batch in batches(dataset, range(0, 60, 3)).values() for pair in batch]


def test_generators_draw_streams_of_their_own():
    assert len({draw for pair in pairs(random.Random(1), random.Random(2)) for draw in pair}) == 120


def test_generators_that_were_seeded_alike_stay_in_step_as_for_an_image_and_its_mask():
    drawn = pairs(np.random.RandomState(5), np.random.RandomState(5))
    assert [image for image, _ in drawn] == [mask for _, mask in drawn]
    assert len(set(drawn)) == 60


def test_those_that_draw_at_other_rates_do_not():
    crop, flip = np.random.default_rng(0), np.random.default_rng(0)
    drawn = batches(Drawn(lambda _: (crop.random(2)[0], flip.random())), range(0, 60, 3))
    assert all(batch[0][0] != batch[0][1] for batch in drawn.values())


class LazilyShuffled:
    def __init__(self):
        self.rng = np.random.default_rng(42)

    @functools.cached_property
    def order(self):
        return self.rng.permutation(len(self)).tolist()

    def __len__(self):
        return 21

    def __getitem__(self, index):
        return self.order[index]


@pytest.mark.parametrize("start", [0, 18, 60])
def test_what_is_drawn_on_first_use_and_kept_is_a_local_workers_whichever_batch_comes_first(start):
    def build():
        return ConcatDataset([LazilyShuffled() for _ in range(3)])

    assert batches(build(), [start])[start] == [build()[index] for index in range(start, start + 3)]


def test_records_that_point_back_at_their_dataset_are_no_trap():
    def build():
        dataset = Drawn(lambda self: self.rng.random(), rng=random.Random())
        dataset.clips = [{"video": dataset, "rng": dataset.rng} for _ in range(2000)]
        return dataset

    assert_repeats_and_never_draws_twice(build)


def test_another_pipeline_that_shares_generators_does_not_change_their_streams():
    def shared():
        first, second = random.Random(1), random.Random(1)
        return Drawn(lambda _: (first.random(), first.random(), second.random()))

    batches(used := shared(), [0])
    assert batches(used, [3]) == batches(shared(), [3])


def test_reseed_has_the_last_word():
    seeds, dataset = [], Drawn(lambda self: self.rng.random(), rng=random.Random())
    pipeline = Pipeline(dataset, collate_fn=list, reseed=lambda seed: (seeds.append(seed), dataset.rng.seed(seed)))
    assert batches(pipeline, [0])[0][0] == random.Random(seeds[0]).random()


def test_the_global_generators_keep_their_streams_where_a_dataset_holds_them():
    def draw(_):
        return random.random(), np.random.rand(), torch.rand(()).item()

    holding = Drawn(draw, own=(random.random, np.random.rand, torch.default_generator))
    assert batches(holding, [0]) == batches(Drawn(draw), [0])


def test_a_generator_made_for_each_sample_is_left_to_its_own_seed():
    class ByIndex(Drawn):
        def __getitem__(self, index):
            self.loads += 1
            self.rng = random.Random(index)
            return self.rng.random()

    dataset = ByIndex(None, loads=0)
    drawn = [draw for batch in batches(dataset, range(0, 60, 3)).values() for draw in batch]
    assert drawn == [random.Random(index).random() for index in range(60)]
    assert dataset.loads <= 60 + 8 + 2 * 3  # The first samples, and two batches made again.


def test_the_search_runs_no_user_code_and_reads_little_of_large_data():
    class Touchy:
        def __getattr__(self, name):
            raise SystemExit(name)

        @property
        def __class__(self):
            raise SystemExit

    rows = [{"id": index, "tags": [index]} for index in range(50_000)]
    rng = random.Random()
    fetcher = Fetcher("train", Pipeline(Drawn(None, rows=rows, touchy=Touchy(), rng=rng, again=[copy.copy, rng])))
    fetcher.begin(0)
    assert fetcher.generators.paths == ["dataset.rng"]
    assert len(fetcher.generators._watch._sized) < 20
