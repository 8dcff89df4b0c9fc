"""albumentations on images that OpenCV reads. Each `Compose` owns its generators, whether or not it has a seed."""

import json

import albumentations as A
import cv2
import torch
from albumentations.pytorch import ToTensorV2
from torch.utils.data import DataLoader, Dataset

from tests.support.libraries import data


class Scenes(Dataset):
    """`targets` are the keywords that the transform gets besides `image`."""

    def __init__(self, transform, *targets):
        self.boxes = list(json.loads(data("voc/boxes.json").read_text()).items())
        self.transform, self.targets = transform, targets

    def __len__(self):
        return len(self.boxes)

    def __getitem__(self, index):
        (name, boxes), root = self.boxes[index], data("voc/VOCdevkit/VOC2012")
        image = cv2.cvtColor(cv2.imread(str(root / f"JPEGImages/{name}.jpg")), cv2.COLOR_BGR2RGB)
        mask = cv2.imread(str(root / f"SegmentationClass/{name}.png"), cv2.IMREAD_GRAYSCALE)
        known = {"mask": mask, "bboxes": boxes, "labels": list(range(len(boxes)))}
        return self.transform(image=image, **{target: known[target] for target in self.targets})


def _compose(*first, **options):
    colour = A.OneOf([A.RandomBrightnessContrast(p=1), A.GaussNoise(p=1)], p=1)
    return A.Compose([*first, A.HorizontalFlip(), colour, A.Normalize(), ToTensorV2()], **options)


def unseeded():
    return DataLoader(Scenes(_compose(A.RandomResizedCrop((24, 24)))), batch_size=4, shuffle=True)


def seeded():
    transform = _compose(A.Affine(rotate=(-20, 20), p=1), A.RandomCrop(32, 32), seed=137)
    return DataLoader(Scenes(transform, "mask"), batch_size=4, shuffle=True, num_workers=2)


def boxes():
    def collate(samples):
        targets = [{"boxes": sample["bboxes"], "labels": sample["labels"]} for sample in samples]
        return torch.stack([sample["image"] for sample in samples]), targets

    params = A.BboxParams("pascal_voc", label_fields=["labels"], min_visibility=0.3)
    transform = _compose(A.RandomCrop(32, 32), bbox_params=params)
    return DataLoader(Scenes(transform, "bboxes", "labels"), batch_size=4, collate_fn=collate)
