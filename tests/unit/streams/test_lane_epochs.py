"""What one pass over an iterable dataset leaves for the next."""

import random
from itertools import islice

import pytest
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from batchwire.wire.settings import Cursor
from tests.support.inline_server import on_server

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader")
ALL = list(range(120))


class Source(IterableDataset):
    def __init__(self, walk):
        self.walk, self.rng, self.held, self.files = walk, random.Random(0), [], list(range(4))
        self.at = self.epoch = self.n = 0
        self.rest = iter(ALL[::-1])

    def __iter__(self):
        worker = get_worker_info()
        return islice(self.walk(self), worker.id, None, worker.num_workers) if worker else self.walk(self)


class Keys:
    def __getitem__(self, key):
        return key


def buffered(self):
    for number in ALL:
        self.held.append(number)
        if len(self.held) >= 20:
            yield self.held.pop(self.rng.randrange(20))
    while self.held:
        yield self.held.pop()


def positioned(self):
    self.epoch += 1
    order = random.Random(self.epoch).sample(ALL, len(ALL))
    while self.at < len(ALL):
        self.at += 1
        yield order[self.at - 1]
    self.at = 0


def used_up(self):
    self.held = self.held or self.rng.sample(ALL, len(ALL))
    while self.held:
        yield self.held.pop()


def by_file(self):
    while self.at < 4:
        self.at += 1
        yield from range(self.at * 30 - 30, self.at * 30)
    self.at = 0


def shuffled_last(self):
    for file in self.files:
        yield from range(file * 30, file * 30 + 30)
    self.rng.shuffle(self.files)


def counted_late(self):
    self.n += 1
    yield from ALL[:20] + random.Random(self.n).sample(ALL[20:], 100)


def hidden(self):
    first = next(self.rest)
    yield from [first, *(number for number in ALL if number != first)]


def epochs(loader):
    async def work(server):
        return [await server.read(Cursor(epoch=epoch)) for epoch in range(3)]

    readings = on_server(loader, work)
    orders = [[number for step in one.steps for number in step.batch.tolist()] for one in readings]
    assert [sorted(order) for order in orders] == [ALL] * 3
    return orders, [notice.message for one in readings for notice in one.told if notice.warning]


@pytest.mark.parametrize("walk", [buffered, positioned, used_up])
@pytest.mark.parametrize("kind", ["alone", "persistent", "keys"])
def test_every_epoch_has_every_sample_once_in_an_order_of_its_own(walk, kind):
    if kind == "keys":
        loader = DataLoader(Keys(), sampler=Source(walk), batch_size=2, num_workers=3)
    else:
        loader = DataLoader(Source(walk), 10, num_workers=3 * (kind != "alone"), persistent_workers=kind != "alone")
    orders, warnings = epochs(loader)
    assert (len(set(map(tuple, orders))), warnings) == (3, [])


@pytest.mark.parametrize(
    ("walk", "path"),
    [(by_file, "dataset.at"), (shuffled_last, "dataset.files"), (counted_late, "dataset.n"), (hidden, "the dataset")],
)
def test_a_change_that_the_next_epoch_does_not_get_brings_a_warning(walk, path):
    _, warnings = epochs(DataLoader(Source(walk), batch_size=10))
    assert any(f"a pass changes {path}," in warning for warning in warnings)


class Counting:
    def __init__(self):
        self.batches = 0

    def __call__(self, samples):
        self.batches += 1
        return default_collate(samples)


def test_a_collate_function_whose_state_begins_anew_brings_a_warning():
    _, warnings = epochs(DataLoader(Source(used_up), batch_size=10, collate_fn=Counting()))
    assert any("keeps state between batches" in warning for warning in warnings)
