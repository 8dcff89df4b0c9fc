"""The data that contenders load: map-style datasets that need no torch, which TensorFlow's environment lacks."""

import csv
import functools
import os
import random
from collections import defaultdict

import numpy as np
from PIL import Image

from tests.benchmarks.processes import ROOT, scratch
from tests.benchmarks.results import Skipped, require

SIDE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TOKENIZER = "distilbert/distilbert-base-uncased"


def public_data(name):
    path = ROOT / os.environ.get("BATCHWIRE_TEST_DATA", "../shared/data") / name
    if not path.exists():
        raise Skipped(f"{name} is not under BATCHWIRE_TEST_DATA")
    return path.resolve()


def tokenizer_file():
    path = scratch() / "tokenizer.json"
    if not path.exists():
        from tokenizers import Tokenizer

        try:
            Tokenizer.from_pretrained(TOKENIZER).save(str(path))
        except Exception as error:
            raise Skipped(f"cannot download {TOKENIZER}: {error}") from None
    return path


def pad(rows, labels):
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64), np.array(labels, np.int64)


class Workload:
    """A batch is a tuple of arrays."""

    batch_size = 64
    light = False  # A batch is so cheap that the cost of each message matters.
    checked_batches = 4
    tolerance = 0  # The mean difference allowed in a value.

    def load(self, indices):
        return self.collate([self[index] for index in indices])

    def epoch(self, number):
        """The indices of each batch, shuffled."""
        order = np.random.default_rng(number).permutation(len(self)).tolist()
        return [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]

    def verify(self, batches):
        """Each loader shuffles in its own way, so each batch is rebuilt from the samples that it appears to hold."""
        seen = []
        for batch, indices in zip(batches, self.identify(batches), strict=True):
            require(len(indices) == self.batch_size, f"A batch has {len(indices)} samples.")
            for got, expected in zip(batch, self.load(indices), strict=True):
                forms = [f"{array.dtype}{list(array.shape)}" for array in (got, expected)]
                require(forms[0] == forms[1], f"A field is {forms[0]}, not {forms[1]}.")
                require(got.tobytes() == expected.tobytes() or self._close(got, expected), "A batch has wrong values.")
            seen += indices
        self.verify_order(seen)

    @staticmethod
    def verify_order(seen):
        require(len(set(seen)) == len(seen), "A sample came twice.")
        require(seen != sorted(seen), "The samples were not shuffled.")

    def _close(self, got, expected):
        return self.tolerance and np.abs(got.astype(np.int64) - expected).mean() <= self.tolerance


class Tokens(Workload):
    light = True
    checked_batches = 40

    def identify(self, batches):
        unseen = defaultdict(list)
        for index, key in enumerate(self.keys()):
            unseen[key].append(index)
        for ids, mask, labels in batches:
            indices = []
            for row, length, label in zip(ids, mask.sum(1), labels.tolist(), strict=True):
                left = unseen[row[:length].astype(np.int64).tobytes(), label]
                require(left, "A row is not in the dataset, or came twice.")
                indices.append(left.pop())
            yield indices


class Pad(Tokens):
    batch_size = 32

    def __init__(self, size=100_000):
        draw = np.random.default_rng(0)
        lengths = np.clip(draw.lognormal(4.3, 0.7, size), 4, 512).astype(np.int64)
        self.offsets = np.concatenate([[0], lengths.cumsum()])
        self.tokens = draw.integers(1, 30_000, self.offsets[-1])
        self.labels = draw.integers(0, 10, len(lengths))
        self.samples = list(zip(np.split(self.tokens, self.offsets[1:-1]), self.labels.tolist(), strict=True))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]

    @staticmethod
    def collate(samples):
        return pad(*zip(*samples, strict=True))

    def keys(self):
        return [(row.tobytes(), label) for row, label in self.samples]


class Tokenize(Tokens):
    def __init__(self):
        from tokenizers import Tokenizer

        with public_data("banking77/train.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        names = sorted({row["category"] for row in rows})
        self.samples = [(row["text"], names.index(row["category"])) for row in rows]
        self.tokenizer = Tokenizer.from_file(str(tokenizer_file()))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]

    def collate(self, samples):
        texts, labels = zip(*samples, strict=True)
        return pad([encoding.ids for encoding in self.tokenizer.encode_batch(texts)], labels)

    def keys(self):
        return [(np.array(self.tokenizer.encode(text).ids, np.int64).tobytes(), label) for text, label in self.samples]


class Images(Workload):
    """A sample's label is its index."""

    @staticmethod
    def collate(samples):
        images, labels = zip(*samples, strict=True)
        return np.stack(images), np.array(labels, np.int64)

    def identify(self, batches):
        return [labels.tolist() for _, labels in batches]


class Large(Images):
    def __init__(self):
        self.images = np.random.default_rng(0).integers(0, 256, (512, 3, SIDE, SIDE), np.uint8)

    def __len__(self):
        return 500 * self.batch_size

    def __getitem__(self, index):
        return self.images[index % len(self.images)], index


class Normalised(Large):
    """Images as `ToTensor` and `Normalize` leave them. They are made beforehand, so that loading takes little time."""

    def __init__(self):
        pixels = np.random.default_rng(0).integers(0, 256, (128, 3, SIDE, SIDE), np.uint8)
        mean, std = (np.array(values, np.float32)[:, None, None] for values in (MEAN, STD))
        self.images = (pixels.astype(np.float32) / 255 - mean) / std


class Jpeg(Images):
    tolerance = 1  # TensorFlow brings a decoder of its own.

    def __init__(self):
        self.paths = sorted(map(str, public_data("grocery_photos").glob("*/*.jpg")))

    def __len__(self):
        return 100 * self.batch_size

    @staticmethod
    def corner(index, width, height):
        """The crop is drawn from the index, so that every contender can be held to the same pixels."""
        draw = random.Random(index)
        return draw.randint(0, width - SIDE), draw.randint(0, height - SIDE)

    def __getitem__(self, index):
        with Image.open(self.paths[index % len(self.paths)]) as image:
            left, top = self.corner(index, *image.size)
            pixels = np.asarray(image.crop((left, top, left + SIDE, top + SIDE)))
        return np.ascontiguousarray(pixels.transpose(2, 0, 1)), index


class Ready(Workload):
    """One finished batch, over and over: it measures the stream alone, and is never raced against a loader."""

    def __init__(self):
        self.batch = np.random.default_rng(0).integers(0, 256, (self.batch_size, 3, SIDE, SIDE), np.uint8)

    def __len__(self):
        return 10**7

    def verify(self, batches):
        require(all(np.array_equal(got, self.batch) for (got,) in batches), "A batch has wrong values.")


def _imagenet():
    from tests.benchmarks.photos import ImageNet  # It imports this module.

    return ImageNet()


_KINDS = {
    "pad": Pad,
    "large": Large,
    "normalised": Normalised,
    "tokenize": Tokenize,
    "jpeg": Jpeg,
    "imagenet": _imagenet,
    "ready": Ready,
}


@functools.cache
def workload(name):
    return _KINDS[name]()


def load(name, indices):
    """For peers that pickle their function: each of their processes builds the data once."""
    return workload(name).load(indices)


def pad_file():
    """`pad` as a Parquet file of token lists."""
    path = scratch() / "pad.parquet"
    if not path.exists():
        import pyarrow as pa
        import pyarrow.parquet as pq

        data = workload("pad")
        tokens = pa.ListArray.from_arrays(data.offsets.astype(np.int32), data.tokens)
        pq.write_table(pa.table({"tokens": tokens, "label": data.labels}), path)
    return path
