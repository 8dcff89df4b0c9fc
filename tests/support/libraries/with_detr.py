"""Detection in the manner of DETR: images padded into a class of the script's own, with an enum and paths."""

import enum
import json

import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler
from torchvision.transforms import v2

import batchwire
from tests.support.libraries import data


@batchwire.register
class NestedTensor:
    def __init__(self, tensors, mask):
        self.tensors, self.mask = tensors, mask

    def to(self, device):
        return NestedTensor(self.tensors.to(device), self.mask.to(device))

    def decompose(self):
        return self.tensors, self.mask


@batchwire.register
class Crowding(enum.Enum):
    SINGLE = "single"
    SEVERAL = "several"


class Scenes(Dataset):
    def __init__(self):
        self.boxes = list(json.loads(data("voc/boxes.json").read_text()).items())
        self.steps = v2.Compose([v2.RandomResize(24, 40), v2.ColorJitter(0.4), v2.PILToTensor()])

    def __len__(self):
        return len(self.boxes)

    def __getitem__(self, index):
        name, boxes = self.boxes[index]
        with Image.open(path := data(f"voc/VOCdevkit/VOC2012/JPEGImages/{name}.jpg")) as image:
            target = {
                "boxes": torch.tensor(boxes) / torch.tensor(image.size).repeat(2),
                "path": path,
                "crowding": Crowding.SINGLE if len(boxes) == 1 else Crowding.SEVERAL,
            }
            return self.steps(image) / 255, target


def pad_images(samples):
    images, targets = zip(*samples, strict=True)
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    padded, mask = torch.zeros(len(images), 3, height, width), torch.ones(len(images), height, width, dtype=torch.bool)
    for row, image in enumerate(images):
        padded[row, :, : image.shape[1], : image.shape[2]] = image
        mask[row, : image.shape[1], : image.shape[2]] = False
    return NestedTensor(padded, mask), targets


def padded_scenes():
    scenes = Scenes()
    return DataLoader(scenes, batch_sampler=BatchSampler(RandomSampler(scenes), 4, True), collate_fn=pad_images)
