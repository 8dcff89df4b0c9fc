"""Tar shards of JPEG images, decoded, resized and cropped: by batchwire, and by WebDataset."""

import numpy as np
import torch
from torch.utils.data import DataLoader

from tests.benchmarks.contenders.base import peer
from tests.benchmarks.contenders.epochs import Epochs, Served
from tests.benchmarks.corpora import CROP, IMAGES, decoded, photo, shard_files
from tests.benchmarks.results import require
from tests.benchmarks.servers import CROPPED


class _ImageEpochs(Epochs):
    def tally(self, batches):
        """Each batch's first image is kept, and checked once the clock has stopped."""
        labels, kept = [], []
        for batch in batches:
            pixels = batch["pixel_values"].numpy()
            require((pixels.dtype, pixels.shape[1:]) == (np.uint8, (3, CROP, CROP)), "A batch has the wrong form.")
            kept.append((len(labels), pixels[0].copy()))
            labels += batch["labels"].tolist()
        require(all(np.array_equal(got, decoded(photo(labels[at]))) for at, got in kept), "An image is wrong.")
        require(sorted(labels) == list(range(len(labels))), "A sample came twice, or not at all.")
        require(labels != sorted(labels), "The samples were not shuffled.")
        return {"batches": len(labels) / IMAGES, "images": len(labels)}


class Batchwire(Served, _ImageEpochs):
    flags, batch_size = CROPPED, IMAGES


def _sample(members):
    return {"pixel_values": torch.from_numpy(decoded(members["jpg"])), "labels": int(members["cls"])}


class WebDataset(_ImageEpochs):
    package = "webdataset"

    def __init__(self, *arguments, **options):
        self._webdataset = peer("webdataset")
        super().__init__(*arguments, **options)

    def settings(self):
        return [
            *({"workers": count, "prefetch": 2} for count in self.workers),
            {"workers": self.workers[0], "prefetch": 8},
        ]

    def prepare(self, corpus, workers, prefetch):
        files = list(map(str, shard_files(self.folders[corpus])))
        samples = self._webdataset.WebDataset(files, shardshuffle=len(files), empty_check=False)
        loader = DataLoader(
            samples.shuffle(self.windows[corpus] // workers).map(_sample),
            batch_size=IMAGES,
            num_workers=workers,
            prefetch_factor=prefetch,
            persistent_workers=True,
        )

        def epoch(seed):
            yield from loader

        return epoch
