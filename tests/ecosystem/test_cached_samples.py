"""`cache=True` over the datasets and the samples of other libraries."""

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from batchwire_server import Pipeline
from tests.support.caching import Worker

AUGMENT = v2.Compose([v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.ToImage()])


class Boxed:
    def __init__(self, root):
        self.root, self.boxes = root, h5py.File(root / "boxes.h5")["boxes"]

    def __len__(self):
        return len(self.boxes)

    def __getitem__(self, index):
        image = tv_tensors.Image(cv2.imread(f"{self.root}/cat/{index:02}.png").transpose(2, 0, 1))
        return image, tv_tensors.BoundingBoxes(self.boxes[index], format="XYWH", canvas_size=image.shape[1:])


@pytest.mark.parametrize("dataset", [ImageFolder, Boxed])
def test_the_same_bytes_across_a_restart_and_a_changed_file(dataset, tmp_path):
    def start(cache):
        return Worker(Pipeline(dataset(root), transform=AUGMENT, cache=cache), tmp_path / "cache")

    def draw(index, seed):
        pixels = np.random.default_rng(seed).integers(0, 256, (20, 30, 3), np.uint8)
        Image.fromarray(pixels).save(root / f"cat/{index:02}.png")

    ((root := tmp_path / "data") / "cat").mkdir(parents=True)
    for index in range(16):
        draw(index, index)
    with h5py.File(root / "boxes.h5", "w") as file:
        file["boxes"] = np.tile([2, 3, 15, 12], (16, 1))

    assert start(True).epoch(0) == start(False).epoch(0)
    assert (restarted := start(True)).store.held()[0] == 16
    assert restarted.epoch(1) == start(False).epoch(1)
    draw(5, 99)
    assert start(True).epoch(1) == start(False).epoch(1)
