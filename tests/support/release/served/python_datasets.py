"""Datasets written in Python, one for each way in which the server treats user code."""

import dataclasses
import os
import random
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info
from transformers import BatchEncoding, BatchFeature

from batchwire_server import PadCollate, Pipeline, SimpleDataset, mix, packed, pad_collate

SIZE = 23
PAIRS = [(list(range(1, 2 + index * index % 37)), int(index % 5 == 0)) for index in range(SIZE)]

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Target:
    boxes: list
    note: str


class Computed:
    """Each sample is a function of its key."""

    def __init__(self, function):
        self.function = function

    def __len__(self):
        return SIZE

    def __getitem__(self, key):
        return self.function(key)


def loader(function, **options):
    return DataLoader(Computed(function), **{"batch_size": 4, **options})


def augment(index):
    return {"index": index, "python": random.random(), "numpy": np.random.rand(2), "torch": torch.rand(3)}


# Orders and padding


class Shuffled:
    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE))


tokens = Pipeline(
    DataLoader(SimpleDataset(PAIRS), batch_size=4, shuffle=True, collate_fn=pad_collate),
    lengths=[len(ids) for ids, _ in PAIRS],
    labels=[label for _, label in PAIRS],
    label_names=["common", "rare"],
    samplers={"own": Shuffled(), "own_batches": [[3, 1], [4], [15, 9, 2], [6, 5], [8]]},
)
left_padded = Pipeline(
    loader(lambda index: {"input_ids": PAIRS[index][0], "name": f"n{index}"}),
    collate_fn=PadCollate(side="left", multiple=8, mask_dtype=torch.bool, lengths=True),
    lengths=lambda sample: len(sample["input_ids"]),
)
table = DataLoader(
    data.Subset(data.TensorDataset(torch.randn(30, 3), torch.arange(30)), range(3, 26)),
    batch_size=5,
    sampler=data.WeightedRandomSampler(range(1, SIZE + 1), 17, generator=torch.Generator().manual_seed(4)),
)

# Randomness


class ManyAtOnce(Computed):
    def __getitems__(self, indices):
        shared = random.random()
        samples = map(self.function, indices)
        return [sample and {**sample, "shared": shared} for sample in samples]


class ByEpoch(Computed):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index, self.epoch


def by_worker_seed(index):
    info = get_worker_info()
    return index, info.id, info.num_workers, str(info.seed), np.random.default_rng(info.seed).random(2)


def mix_up(samples):
    return torch.tensor(samples)[torch.randperm(len(samples))] * random.random() + np.random.rand()


def with_noise(index):
    return {"index": index, "noise": os.urandom(8).hex()}


own_generator = random.Random()

augmented = loader(augment, shuffle=True)
worker_seeded = loader(by_worker_seed)
reseeded = Pipeline(loader(lambda index: (index, own_generator.random())), reseed=own_generator.seed)
many_at_once = DataLoader(ManyAtOnce(augment), batch_size=4)
by_epoch = DataLoader(ByEpoch(None), batch_size=4)
random_collate = loader(float, collate_fn=mix_up)
never_repeats = loader(with_noise)
list_keys = loader(
    lambda indices: (torch.tensor(indices), torch.rand(len(indices))),
    batch_size=None,
    sampler=data.BatchSampler(data.RandomSampler(range(SIZE)), 5, drop_last=False),
)
unbatched = loader(augment, batch_size=None)
# Samples of unequal shapes: they make no batch together, so each is probed alone.
ragged = loader(lambda index: torch.rand(index + 1), batch_size=1)

# What the release seeded, called or read less thoroughly than later ones do


class Owning(Computed):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __getitem__(self, index):
        return {"index": index, "noise": self.rng.random(3)}


class KeptSeed(Computed):
    def __getitem__(self, index):
        return index, random.Random(self.seed + index).random()


def keep_seed(_):
    get_worker_info().dataset.seed = get_worker_info().seed


class Record:
    def __init__(self, index):
        self.values = torch.arange(9.0) + index


owned = DataLoader(Owning(), batch_size=4, shuffle=True)
kept_seed = DataLoader(KeptSeed(None), batch_size=4, shuffle=True, worker_init_fn=keep_seed)
inner_epochs = DataLoader(data.Subset(ByEpoch(None), range(SIZE)), batch_size=4, shuffle=True)
records = loader(Record, shuffle=True, collate_fn=lambda some: torch.stack([one.values for one in some]))

# Containers and arrays


def nest(index):
    return {
        "tuple": (torch.rand(2), [index, {"deep": np.float32(index), 7: None, (1, 2): True}]),
        "ordered": OrderedDict(b=1.5, a=float("-inf")),
        "namedtuple": Pair(torch.tensor(index), np.arange(index)),
        "dataclass": Target([torch.ones(index % 3, 4)], "é\udcff"),
        "namespace": SimpleNamespace(raw=b"\x00\xff", root=1 + 2j),
        "sets": [{index, 100}, frozenset({index})],
        "objects": np.array([[None, "a"], [index, 2.5]], dtype=object),
        "packed": pack_sequence([torch.ones(2, 2), torch.rand(3 + index, 2)], enforce_sorted=False),
        "integers": [-(2**70), 2**64, 2**64 - 1, -(2**63)],
        "scalars": [np.int16(index), np.bool_(True), torch.tensor(0.5)],
    }


NUMBERS = ["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]


def every_dtype(indices):
    shared = ["bool", *NUMBERS, "complex64", "complex128"]
    values = np.arange(6).reshape(2, 3) + indices[0]
    return [
        [values.astype(name) for name in (*shared, "U3", "S3", "M8[s]", "m8[ms]", ">i4")],
        [torch.tensor(values).to(getattr(torch, name)) for name in (*shared, "bfloat16", "float8_e4m3fn")],
        [torch.zeros(0), torch.zeros(4, 0), torch.tensor(values).T, np.array(7)],
    ]


def every_encoding(indices):
    ones_first = torch.arange(500) < torch.tensor(indices)[:, None] + 100
    masks = [mask.to(dtype) for mask in (ones_first, ones_first.flip(1)) for dtype in (torch.bool, torch.int64)]
    bounds = [(0, 2**8), (-(2**7), 2**7), (0, 2**16), (-(2**15), 2**15), (-(2**31), 2**31), (0, 2**40)]
    numbers = [torch.randint(low, high, (2000,)) for low, high in bounds]
    return [*masks, *numbers], [tensor.numpy() for tensor in (*masks, *numbers)]


def transformers_mappings(indices):
    return BatchEncoding({"input_ids": torch.tensor([indices])}), BatchFeature({"pixel_values": torch.rand(2, 2)})


nested = loader(nest, collate_fn=list)
dtypes = loader(int, collate_fn=every_dtype)
encodings = loader(int, collate_fn=every_encoding)
mappings = loader(int, collate_fn=transformers_mappings)

# Failures


def sometimes_bad(index):
    if index in (3, 8, 9, 10, 11):
        raise ValueError("a bad sample")
    return None if index == 17 else augment(index)


dirty = Pipeline(loader(sometimes_bad), on_error="skip")
dirty_at_once = Pipeline(DataLoader(ManyAtOnce(sometimes_bad), batch_size=4), on_error="skip")
broken = loader(lambda index: 1 // (index - 22))
unsendable = loader(int, collate_fn=lambda indices: [object() if 22 in indices else 0])

# Packing and mixing

pad = PadCollate()


def documents(first_token, seed, **options):
    """A `DataLoader` whose tokens show whether its `worker_init_fn` has run, and under which seed."""
    shifts = [0]

    def start_worker(worker_id):
        shifts.append(worker_id + random.randrange(1, 100))

    def document(index):
        return {"input_ids": [first_token + shifts[-1] + token for token in PAIRS[index][0]]}

    generator = torch.Generator().manual_seed(seed)
    return loader(document, generator=generator, worker_init_fn=start_worker, collate_fn=pad, **options)


rows = packed(documents(100, 5, batch_size=3, shuffle=True, drop_last=True), 24, pad_value=1, separator=2)
mixed = mix(
    {"web": documents(200, 6, batch_size=5, shuffle=True, drop_last=True), "books": documents(400, 7)},
    {"web": 3, "books": 1},
    epoch_size=33,
)
mixed_rows = mix(
    {"web": packed(documents(600, 8, shuffle=True, drop_last=True), 16), "books": packed(documents(800, 9), 16)},
    {"web": 1, "books": 2},
)
