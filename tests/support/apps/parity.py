"""Loaders as people write them, to be run both locally and through a server."""

from functools import cache
from inspect import signature

import datasets
import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding, PreTrainedTokenizerFast

from batchwire_server import PadCollate, SimpleDataset, pad_collate

WORDS = ["[PAD]", "[UNK]", "[MASK]", *["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "quickly"]]
rng = np.random.default_rng(0)


def floats(*shape):
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


def sentence():
    return " ".join(rng.choice(WORDS[3:], rng.integers(1, 30)))


@cache
def tokenizer():
    inner = Tokenizer(models.WordLevel({word: place for place, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]")


def with_lengths(samples):
    rows, labels = zip(*samples, strict=True)
    return pad_sequence(rows, batch_first=True), torch.tensor(labels), torch.tensor([len(row) for row in rows])


def with_boolean_mask(samples):
    ids = pad_sequence([torch.tensor(sample["tokens"]) for sample in samples], batch_first=True)
    return {"ids": ids, "mask": ids != 0, "names": [sample["name"] for sample in samples]}


def detection_collate(samples):
    images, boxes, labels = zip(*samples, strict=True)
    return torch.stack(images), list(boxes), list(labels)


def triplet_collate(samples):
    return tuple(tokenizer()(list(texts), padding=True, return_tensors="pt") for texts in zip(*samples, strict=True))


class Records(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {"x": np.full(3, index, np.float32), "y": index, "weight": index / 7, "name": f"n{index}", "on": True}


PAIRS = SimpleDataset([(list(range(1, n + 1)), label % 3) for label, n in enumerate([4, 4, 7, 2, 9, 1, 3, 3, 5, 6])])
FRAMES = [(floats(1 + index * 7 % 23, 5), index % 4) for index in range(21)]
NAMED = [{"tokens": list(range(1, 2 + index * 11 % 60)), "name": f"doc{index}"} for index in range(21)]
PHOTOS = [(floats(3, 96, 96), floats(index % 4, 4), torch.arange(index % 4)) for index in range(10)]
TRIPLETS = [(sentence(), sentence(), sentence()) for _ in range(19)]
# Tokenized here, before the workers are forked, and again in them by `triplet_collate`.
ENCODED = datasets.Dataset.from_dict(dict(tokenizer()([text for texts in TRIPLETS for text in texts])))

pairs = DataLoader(PAIRS, batch_size=3, collate_fn=pad_collate)
table = DataLoader(TensorDataset(floats(100, 3), torch.arange(100)), batch_size=32)
sequences = DataLoader([row for row, _ in FRAMES], batch_size=4, collate_fn=pad_sequence)
lengths = DataLoader(FRAMES, batch_size=4, collate_fn=with_lengths)
masked = DataLoader(NAMED, batch_size=8, collate_fn=with_boolean_mask)
padded = DataLoader(NAMED, batch_size=8, collate_fn=PadCollate(side="left", mask_dtype=torch.bool, lengths=True))
detection = DataLoader(PHOTOS, batch_size=4, collate_fn=detection_collate)
triplets = DataLoader(TRIPLETS, batch_size=8, collate_fn=triplet_collate)
records = DataLoader(Records(), batch_size=4)
arrow = DataLoader(ENCODED, batch_size=8, collate_fn=DataCollatorWithPadding(tokenizer()))
COMPARED = ["pairs", "table", "sequences", "lengths", "masked", "padded", "detection", "triplets", "records", "arrow"]

# The transformers that goes with the lowest tokenizers has no seed here.
SEED = {"seed": 1} if "seed" in signature(DataCollatorForLanguageModeling).parameters else {}
language_model = DataLoader(ENCODED, batch_size=8, collate_fn=DataCollatorForLanguageModeling(tokenizer(), **SEED))
SERVED = [*COMPARED, "language_model"]
