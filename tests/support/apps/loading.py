"""One of each kind of target and sampler. Most samples are their own index."""

import random
import threading

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from batchwire_server import Pipeline, mix

LABELS = [0] * 900 + [1] * 100
WEIGHTS = [1 / 900] * 900 + [1 / 100] * 100


class Squares:
    """No torch `Dataset`: only the two methods."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index * index


class Backwards(data.Sampler):
    def __iter__(self):
        return iter(range(9, -1, -1))


class Rotated(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(np.arange(10), -self.epoch))


class Growing(data.Sampler):
    """Batches of 1, 2, 3 and 4, shuffled in place with the global generator."""

    def __init__(self):
        self.indices = list(range(10))

    def __iter__(self):
        random.shuffle(self.indices)
        return (self.indices[start:stop] for start, stop in [(0, 1), (1, 3), (3, 6), (6, 10)])


class LongerEachEpoch(Rotated):
    def __iter__(self):
        return iter(range(2 + self.epoch))


class Halves(data.DistributedSampler):
    pass


class ManyAtOnce(Squares):
    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Curriculum(Squares):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class Opened(Squares):
    handle = "closed"

    def __getitem__(self, index):
        return self.handle


def open_handle(worker_id):
    data.get_worker_info().dataset.handle = f"opened by {worker_id}"


class Faulty:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return decode_photo(index)


def decode_photo(index):
    if index == 205:
        raise OSError("truncated photo")
    return index


def picky_collate(samples):
    if 7 in samples:
        raise KeyError("no seven")
    return samples


class Broken(data.Sampler):
    def __iter__(self):
        yield 0
        raise ZeroDivisionError("no more")


class Stuck(Squares):
    """Sample 2 takes long enough to be interrupted. The start-up probes do not read it."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 2:
            threading.Event().wait(3)
        return index


class Animals(Squares):
    def __init__(self):
        self.classes, self.class_to_idx = ["cat", "dog"], {"cat": 0, "dog": 1}
        self.facts = {3: (1, "a"), "mean": torch.tensor([0.5, 0.25]), "counts": np.arange(100_000)}


def factory():
    return DataLoader(range(4), batch_size=2)


class holder:
    inner = range(3)


bare = Squares()
ten = list(range(10))
array = np.arange(12.0).reshape(4, 3)
empty = []
endless = range(10**9)
numbers = DataLoader(range(50), batch_size=4, shuffle=True)
piped = Pipeline(range(5), collate_fn=lambda samples: {"sum": sum(samples)}, label_names=["no", "yes"])
inherited = DataLoader(range(10), batch_size=4, shuffle=True, drop_last=True, collate_fn=tuple, num_workers=1)
rewrapped = Pipeline(DataLoader(range(10), batch_size=4, drop_last=True), collate_fn=sum)
seeded = DataLoader(range(50), batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(7))
single = DataLoader([{"x": np.full(2, index)} for index in range(3)], batch_size=None)
by_lists = DataLoader(
    data.TensorDataset(torch.arange(10)), sampler=data.BatchSampler(range(10), 4, False), batch_size=None
)
many_at_once = DataLoader(ManyAtOnce(), batch_size=3, collate_fn=list)
curriculum = Curriculum()
initialised = DataLoader(Opened(), batch_size=5, worker_init_fn=open_handle)

held_out = DataLoader(range(100), batch_size=4, sampler=data.SubsetRandomSampler(range(90, 100)))
weighted = DataLoader(LABELS, batch_size=100, sampler=data.WeightedRandomSampler(WEIGHTS, 1000))
classes = Pipeline(LABELS, labels=LABELS)
own_sampler = DataLoader(range(10), batch_size=4, sampler=Backwards())
own_batches = DataLoader(range(10), batch_sampler=Growing())
torch_batches = DataLoader(range(10), batch_sampler=data.BatchSampler(data.SequentialSampler(range(10)), 3, True))
distributed = DataLoader(range(12), batch_size=2, sampler=data.DistributedSampler(range(12), 4, 1))
distributed_subclass = DataLoader(range(12), batch_size=2, sampler=Halves(range(12), 2, 1))
named = Pipeline(
    range(10),
    samplers={
        "rotated": Rotated(),
        "growing": Growing(),
        "listed": [3, 1, -1],
        "torch": data.RandomSampler(range(10), num_samples=4),
        "longer": LongerEachEpoch(),
        "broken": Broken(),
        "outside": [0, 10],
    },
)
animals = Pipeline(data.Subset(Animals(), [4, 2]), expose=["facts"])
lopsided = mix({name: Pipeline(range(5), labels=[0, 0, 0, 1, 1]) for name in "ab"}, {"a": 1, "b": 0})
text_keys = DataLoader(range(2), sampler=["a", "b"])
texts = Pipeline([[1] * (1 + index * 37 % 90) for index in range(300)], collate_fn=list)

faulty = DataLoader(Faulty(), batch_size=2)
picky = DataLoader(range(10), batch_size=3, collate_fn=picky_collate)
stuck = Stuck()


def jitter(sample):
    return sample + torch.rand(3)


uncached, cached = (Pipeline(torch.arange(120.0).view(40, 3), transform=jitter, cache=cache) for cache in (False, True))

SERVED = [
    *[
        "factory",
        "holder.inner",
        "bare",
        "ten",
        "array",
        "empty",
        "endless",
        "numbers",
        "piped",
        "inherited",
        "rewrapped",
    ],
    *["seeded", "single", "by_lists", "many_at_once", "curriculum", "initialised", "held_out", "weighted", "classes"],
    *["own_sampler", "own_batches", "torch_batches", "distributed", "distributed_subclass", "named", "text_keys"],
    *["texts", "faulty", "picky", "stuck", "animals", "lopsided", "uncached", "cached"],
]
