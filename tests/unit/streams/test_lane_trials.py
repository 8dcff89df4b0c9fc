"""What start-up makes of an iterable dataset, and what each of its epochs sees."""

import os
import random
from itertools import count, repeat

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from batchwire.errors import SettingsError
from batchwire.wire.settings import Cursor
from batchwire_server import Pipeline
from batchwire_server.worker.lanes import describe
from batchwire_server.worker.lanes.describe import examine
from tests.support.apps.iterables import Uneven, lane
from tests.support.inline_server import on_server


@pytest.fixture(autouse=True)
def _trials_end_by_count(monkeypatch):
    """Or what they find would depend on the machine's load."""
    for name in ("_MORE", "_FAR"):
        monkeypatch.setattr(describe, name, (getattr(describe, name)[0], 60))


class Of(IterableDataset):
    def __init__(self, make, **attributes):
        vars(self).update(attributes, make=make)

    def __iter__(self):
        return iter(self.make(self))


def numbers(target, epoch=0, **asked):
    reading = on_server(target, lambda server: server.read(Cursor(epoch=epoch), batch_size=1000, **asked))
    return [number for step in reading.steps for number in step.batch.tolist()], [one.message for one in reading.told]


@pytest.mark.parametrize(
    "make",
    [
        lambda _: range(3),
        lambda _: count(),
        lambda _: lane() and count(),
        lambda _: random.sample(range(600), 600),
    ],
    ids=["finite", "endless", "asks", "shuffled"],
)
def test_lanes_that_repeat_each_other_are_refused(make):
    with pytest.raises(SettingsError, match=r"Each of its 2 lanes yields the same.*lanes=1"):
        examine("data", Pipeline(DataLoader(Of(make), num_workers=2)))
    assert examine("data", Pipeline(DataLoader(Of(make), num_workers=2), lanes=1)).facts.lanes == 1


def _header_first(_):
    yield from repeat(0, 300)
    yield from range(lane()[0], 50, lane()[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda _: (random.randrange(10**4) for _ in range(3000)),
        lambda _: iter(random.random, None),
        lambda _: repeat(0, 20 // lane()[1]),
        _header_first,
    ],
    ids=["draws", "noise", "constant", "header"],
)
def test_lanes_that_are_rightly_alike_or_random_are_served_without_a_word(make):
    def work(server):
        assert not server.dataset.warnings
        return server.read(batch_size=500, stop=12)

    assert on_server(Pipeline(Of(make), lanes=2), work).told == []


def test_lanes_that_meet_only_later_bring_a_warning():
    files = Of(lambda _: (1000 * file + at for file in random.sample(range(9), 9) for at in range(1000)))
    assert "its lanes yield the same samples in other orders" in numbers(Pipeline(files, lanes=2))[1][0]


def test_a_lane_sees_what_a_worker_sees():
    def start(number):
        get_worker_info().dataset.own = number

    def make(self):
        files = random.Random(get_worker_info().seed - self.own).sample(range(30), 30)
        return self.rng.sample(files, 30)[self.own :: 2]

    target = DataLoader(Of(make, rng=random.Random(1)), num_workers=2, worker_init_fn=start)
    first, second = numbers(target)[0], numbers(target, 1)[0]
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second


def test_a_data_pipe_is_divided_as_torch_divides_it():
    pipe = IterableWrapper(range(40)).shuffle().sharding_filter()
    assert sorted(numbers(Pipeline(pipe, lanes=2))[0]) == list(range(40))


def _counts_epochs(self):
    self.epoch += 1
    return random.Random(self.epoch).sample(range(20), 20)


@pytest.mark.parametrize("make", [_counts_epochs, lambda self: self.rng.sample(range(20), 20)])
def test_what_a_pass_leaves_for_the_next_is_kept_where_a_local_loader_keeps_it(make):
    local = Of(make, epoch=0, rng=random.Random(0))
    expected = [list(local) for _ in range(3)]
    assert numbers(DataLoader(Of(make, epoch=0, rng=random.Random(0))), 2)[0] == expected[2]
    assert numbers(DataLoader(Of(make, epoch=0, rng=random.Random(0)), num_workers=1), 2)[0] == expected[0]


def test_a_generator_that_a_pass_keeps_drawing_from_gives_each_epoch_new_draws():
    target = Of(lambda self: (self.rng.random() for _ in range(100)), rng=random.Random(0))
    assert not {*numbers(target)[0]} & {*numbers(target, 1)[0]}


def test_what_cannot_be_carried_over_brings_a_warning():
    def counts_at_the_end(self):
        yield from range(self.epoch, 500)
        self.epoch += 1

    assert "a pass changes dataset.epoch" in numbers(Of(counts_at_the_end, epoch=0))[1][0]
    once = Of(lambda self: self.left, left=iter(range(20)))
    assert "one-shot iterator" in examine("data", Pipeline(once)).warnings[0]
    assert numbers(once, 1)[0] == list(range(20))


def test_a_generator_with_no_seed_brings_a_warning():
    def found(seed):
        return examine("data", Pipeline(Of(lambda self: self.rng.permutation(9), rng=np.random.default_rng(seed))))

    assert "made with no seed, Of.rng" in found(None).warnings[0]
    assert (found(2**63).warnings, found(2**63).is_lasting, found(None).is_lasting) == ([], True, False)


def test_one_ranks_share_is_refused_and_a_launchers_variables_are_hidden(monkeypatch):
    with pytest.raises(SettingsError, match=r"dataset.inner has world_size=4"):
        examine("data", Pipeline(Of(list, inner=Of(list, rank=0, world_size=4))))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    by_variables = Of(lambda _: range(int(os.environ["RANK"]), 6, int(os.environ["WORLD_SIZE"])))
    assert numbers(by_variables)[0] == list(range(6))


def test_the_fingerprint_follows_the_samples_and_not_the_lanes():
    def content(dataset, lanes=1):
        return examine("data", Pipeline(dataset, lanes=lanes)).facts.content

    assert content(Uneven(4, 9)) == content(Uneven(4, 9), 2) != content(Uneven(5, 9))
    assert content(Of(lambda _: os.urandom(20))) == content(Of(lambda _: os._exit(1))) == ""


def test_a_subclass_of_the_loader_must_hand_its_batches_on():
    class Logged(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    class Doubled(DataLoader):
        def __iter__(self):
            return ([2 * torch.ones(1)] for _ in super().__iter__())

    assert examine("data", Pipeline(Logged(Uneven(3))), probe=False).facts.lanes == 1
    with pytest.raises(SettingsError, match="changes the batches"):
        examine("data", Pipeline(Doubled(Uneven(3))), probe=False)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(3), {"lanes": 2}, "lanes is for an IterableDataset"),
        (range(3), {"exact": False}, "exact is for an IterableDataset"),
        (Uneven(1), {"lanes": 0}, "lanes must be an integer"),
        (Uneven(1), {"exact": "no"}, "exact must be True or False"),
    ],
)
def test_bad_options_are_refused(dataset, options, message):
    with pytest.raises(SettingsError, match=message):
        Pipeline(dataset, **options)
