"""Datasets for the tests of the wire through a real server."""

import dataclasses
from collections import namedtuple
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import batchwire
from batchwire_server import Pipeline, SimpleDataset, pad_collate
from tests.support.codec import DTYPES, random_bits

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Targets:
    boxes: list
    note: str


def nested_batch(indices):
    x = torch.tensor(indices)
    return {
        "tuple": (x, [x + 1, {"deep": x.float(), 7: None, (1, 2): 2**64}]),
        "pair": Pair(x * 2, np.array(indices)),
        "targets": Targets([torch.ones(index, 4) for index in indices], "text"),
        "packed": pack_sequence([torch.ones(index + 1, 2) for index in indices], enforce_sorted=False),
    }


@batchwire.register
@dataclasses.dataclass
class Padded:
    images: torch.Tensor
    files: list

    def to(self, device):
        return Padded(self.images.to(device), self.files)


class Tagged(torch.Tensor):
    pass


def typed_batch(indices):
    images = random_bits(torch.float32, (2, 400, 400, 3), indices[0]).movedim(-1, 1)
    return Padded(images, [Path(f"{index}.png") for index in indices])


def tagged_batch(indices):
    tagged = torch.tensor(indices).as_subclass(Tagged)
    tagged.unit = "mm"
    return tagged


def every_dtype_batch(indices):
    odd = torch.tensor([1, 2, 3], dtype=torch.uint8)
    shapes = [(), (0,), (4, 0), (3, 70)]
    return [[odd, random_bits(dtype, shape, indices[0])] for dtype in DTYPES for shape in shapes]


def image_batch(indices, size=10_000_000):
    return np.full(size, indices[0] % 251, np.uint8), torch.tensor(indices)


def counted(indices):
    """`indices[0]` MB in which every word differs."""
    return torch.arange(indices[0] * 250_000, dtype=torch.int32)


def large_and_small(indices):
    image, labels = image_batch(indices, 400_000)
    return torch.from_numpy(image), labels, torch.ones(4, 50, dtype=torch.int64)


nested = DataLoader(range(6), batch_size=3, collate_fn=nested_batch)
every_dtype = Pipeline(range(2), collate_fn=every_dtype_batch)
images = Pipeline(range(60), collate_fn=lambda indices: tuple(map(torch.as_tensor, image_batch(indices))))
megabytes = Pipeline(range(200), collate_fn=counted)
editable = Pipeline(range(40), collate_fn=large_and_small)
unsendable = Pipeline(range(4), collate_fn=lambda indices: {"meta": [object() if indices == [2] else 0]})
typed = Pipeline(range(3), collate_fn=typed_batch)
tagged = Pipeline(range(3), collate_fn=tagged_batch)
uneven = Pipeline(
    SimpleDataset([(np.arange(500 if row % 8 == 3 else row % 5), row) for row in range(4000)]), collate_fn=pad_collate
)
table = DataLoader(TensorDataset(torch.arange(1000).reshape(5, 200)), batch_size=2)
