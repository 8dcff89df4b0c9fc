"""The options that a server names to `loader.stats()`: those that its dataset could use, and does not."""

import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from batchwire_server import Pipeline, SimpleDataset, mix
from batchwire_server.sources.images import source
from batchwire_server.sources.images.options import ImageSourceOptions
from batchwire_server.worker.trials.levers import unused_levers
from tests.support.apps.pixels import Photos


class RandomResizedCrop:
    def __call__(self, image):
        return image


class ImageFolder(Photos):
    def __init__(self, *steps):
        self.transform = list(steps)


def levers(dataset, **options):
    return unused_levers(Pipeline(dataset, **options).dataset)


def test_python_datasets():
    assert levers(Photos(), cache=True) == levers(ImageFolder(), transform=RandomResizedCrop(), cache=True) == ()
    assert levers(Photos()) == levers(Photos(), transform=abs) == levers(ImageFolder()) == ("cache",)
    assert levers(Subset(ImageFolder(RandomResizedCrop()), [0])) == ("cache", "random-resized-crop")
    assert levers(ImageFolder(), transform=RandomResizedCrop()) == ("cache", "random-resized-crop")
    assert unused_levers(mix({"a": Pipeline(Photos()), "b": Pipeline(Photos())}, {"a": 1, "b": 1}).dataset) == (
        "cache",
    )


def test_samples_in_memory_have_nothing_to_keep():
    assert levers([1, 2]) == levers(TensorDataset(torch.ones(2))) == levers(SimpleDataset([([1], 0)])) == ()


def test_an_image_folder(tmp_path):
    (tmp_path / "images/cat").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "images/cat/0.png")
    for cached, expected in [(False, ("cache-samples",)), (True, ())]:
        options = ImageSourceOptions(source=str(tmp_path / "images"), cache_samples=cached)
        assert unused_levers(source.load(options, tmp_path / "cache").dataset) == expected
