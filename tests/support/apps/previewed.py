"""Batches of the kinds that are easy to show wrongly."""

from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import batchwire
from batchwire_server import PadCollate, Pipeline, packed
from batchwire_server.collate.pairs import PairCollate
from batchwire_server.collate.tokenize import HuggingFaceEncoder
from tests.support.apps.inspected import Made
from tests.support.chats import byte_level

JAPANESE = "日本語の文章です。"
LENGTHS = [3, 12, 5, 9]
TIMESTAMPS = [1_700_000_000.25 + second for second in range(12)]
TOKENIZER = byte_level()
ENCODER = HuggingFaceEncoder("bytes", TOKENIZER.to_str(), {}, None)


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def by_sample(samples):
    return tuple(zip(*samples, strict=True))


def scene(index):
    """A white rectangle on blue, 96 wide and 64 high, with its box and its mask."""
    image, masks = torch.zeros(3, 64, 96), torch.zeros(1, 64, 96, dtype=torch.uint8)
    left = 8 + index % 40
    image[2], image[:, 16:48, left : left + 40], masks[0, 16:48, left : left + 40] = 0.5, 1, 1
    return image, {
        "boxes": torch.tensor([[left, 16, left + 40, 48.0]]),
        "labels": torch.tensor([1]),
        "masks": masks,
        "image_id": 1000 + index,
        "area": torch.tensor([float("nan") if index == 70 else 1280.0]),
        "iscrowd": torch.zeros(1, dtype=torch.int64),
        "file": f"scene-{index}.jpg",
    }


def _features(index):
    row = torch.arange(40.0) + 100 * index
    if index == 25:
        row[7] = torch.nan
    return row


def _volume(index):
    values = torch.arange(5 * 300 * 200.0).reshape(5, 300, 200)
    values[4, 250, 100:140] = torch.nan
    values[3, 299, 199] = -torch.inf
    return {"volume": values}


def _longest_first(samples):
    samples.sort(key=len, reverse=True)
    return pad_sequence(samples, batch_first=True)


def _chat(index):
    prompt, answer = ids(f"Question {index}?"), ids(" Answer" + "!" * index)
    return {"input_ids": prompt + answer, "completion_mask": [0] * len(prompt) + [1] * len(answer)}


def _pair(index):
    sides = {"chosen_": ids(f"good {index}"), "rejected_": ids(f"bad {index}")}
    masks = {f"{side}completion_mask": [1] * len(tokens) for side, tokens in sides.items()}
    return {f"{side}input_ids": tokens for side, tokens in sides.items()} | masks


@dataclass
class Parts:
    ragged: torch.Tensor
    sparse: torch.Tensor


@batchwire.register
class Wrapped:
    def __init__(self, samples):
        self.parts = Parts(torch.nested.nested_tensor(samples, layout=torch.jagged), torch.eye(3).to_sparse())


class Sequences(IterableDataset):
    def __iter__(self):
        return map(_sequence, range(4))


def loader(size, make, **options):
    return DataLoader(Made(size, make), **{"batch_size": size, **options})


def _sequence(index):
    return torch.arange(1, LENGTHS[index] + 1) + 20 * index


def _words(index):
    return {"words": [["red", "apple"], ["green", "pear"]][index]}


detection = Pipeline(loader(80, scene, batch_size=64, collate_fn=by_sample), label_names=["nothing", "card"])
numbers = loader(12, lambda index: {"loss": torch.tensor([12345.678, 0.99996]), "time": TIMESTAMPS[index]})
indexed = Pipeline(
    loader(3, lambda index: (index, scene(index)[0], 2 - index)), labels=[2, 1, 0], label_names=["ant", "bee", "cat"]
)
unlabelled = loader(3, lambda index: (scene(index)[0], 7 + index))
transposed = loader(2, _words)
listed = loader(2, _words, collate_fn=PadCollate())
time_first = loader(4, _sequence, collate_fn=pad_sequence)
flowing = DataLoader(Sequences(), batch_size=4, collate_fn=_longest_first)
longest_first = loader(4, _sequence, collate_fn=_longest_first)
categories = loader(4, lambda index: torch.tensor([[3, 1, 0, 0], [2, 2, 1, 4], [1, 5, 2, 0], [4, 1, 1, 2]][index]))
prepadded = loader(2, lambda index: {"input_ids": torch.tensor([[5, 6, 0, 0], [5, 6, 7, 8]][index])})
japanese = Pipeline(loader(1, lambda _: {"input_ids": ids(JAPANESE)}, collate_fn=PadCollate()), decode=ENCODER.decode)
features = loader(32, _features)
volumes = loader(2, _volume)
long_rows = loader(32, lambda index: {"input_ids": torch.arange(1, 1025) + index}, collate_fn=PadCollate())
wide = loader(2, lambda index: {f"column{number}": index + number for number in range(300)})
chats = Pipeline(loader(2, _chat, collate_fn=PadCollate()), decode=ENCODER.decode)
pairs = Pipeline(loader(2, _pair, collate_fn=PairCollate(0)), decode=ENCODER.decode)
packed_chats = packed(chats, 48)
registered = loader(2, _sequence, collate_fn=Wrapped)


def typed():
    """The scenes as torchvision's types: boxes by their centres, the same turned, and a map of classes."""
    from torchvision import tv_tensors

    def make(index):
        image, target = scene(index)
        boxes = {"CXCYWH": [28.0 + index, 32, 40, 32], "CXCYWHR": [28.0 + index, 32, 32, 40, 90]}
        drawn = {
            name: tv_tensors.BoundingBoxes([box], format=name, canvas_size=(64, 96)) for name, box in boxes.items()
        }
        return tv_tensors.Image(image), {**drawn, "parts": tv_tensors.Mask(target["masks"][0] * 3)}

    return loader(2, make, collate_fn=by_sample)


def photos():
    from PIL import Image

    def make(index):
        target = scene(index)[1]
        return Image.new("RGB", (96, 64), "navy"), {"bbox": [50, 16, 40, 32], "mask": target["masks"][0].numpy()}

    return Pipeline(loader(2, make, collate_fn=by_sample), labels=["day", "night"])
