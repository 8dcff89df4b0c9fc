"""The workload `imagenet` as a user writes it with torchvision, for DataLoader and for the server."""

from functools import partial

from PIL import Image
from torchvision import transforms
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms import v2

from batchwire_server import Pipeline
from tests.benchmarks.workloads import MEAN, SIDE, STD, workload

_CROP_PIL = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
_CROP_TENSOR = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])


def _open(path):
    with Image.open(path) as image:
        image.load()
        return image


def _decode(path):
    return decode_jpeg(read_file(path))


class Photos:
    def __init__(self, read, transform=None):
        self.paths, self.read, self.transform = workload("imagenet").paths, read, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = self.read(self.paths[index])
        return self.transform(image) if self.transform else image, index


DECODERS = {
    "decode_jpeg": partial(Photos, _decode, _CROP_TENSOR),
    "PIL": partial(Photos, _open, transforms.Compose([*_CROP_PIL, transforms.PILToTensor()])),
}


def _augment(sample):
    image, label = sample
    return _CROP_TENSOR(image), label


def user_cached():
    """The same work as `DECODERS["decode_jpeg"]`, split where it turns random."""
    return Pipeline(Photos(_decode), transform=_augment, cache=True)


def user_floats():
    """The usual training pipeline, which gives float32."""
    return Photos(_open, transforms.Compose([*_CROP_PIL, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]))
