"""torchvision's recipes: classification in v1 and v2, detection, segmentation, keypoints and video."""

import json

import torch
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import datasets, transforms, tv_tensors
from torchvision.io import decode_image
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from tests.support.libraries import CLASSES, SAMPLES, data
from tests.support.libraries.with_files import read_frames

NORMAL = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def unzip(samples):
    return tuple(zip(*samples, strict=True))


def image_folder():
    steps = [transforms.RandomResizedCrop(24), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset = datasets.ImageFolder(data("photos"), transforms.Compose([*steps, transforms.Normalize(**NORMAL)]))
    return DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2, pin_memory=True)


def _evaluation_photos():
    steps = [v2.Resize(28), v2.CenterCrop(24), v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
    return datasets.ImageFolder(data("photos"), v2.Compose([*steps, v2.Normalize(**NORMAL), v2.ToPureTensor()]))


def evaluation():
    return DataLoader(_evaluation_photos(), batch_size=4)


def mixup_cutmix():
    steps = [v2.ToImage(), v2.RandomResizedCrop(24), v2.TrivialAugmentWide(), v2.ToDtype(torch.float32, scale=True)]
    dataset = datasets.ImageFolder(data("photos"), v2.Compose([*steps, v2.Normalize(**NORMAL), v2.RandomErasing()]))
    mix = v2.RandomChoice([v2.MixUp(num_classes=len(CLASSES)), v2.CutMix(num_classes=len(CLASSES))])
    return DataLoader(dataset, batch_size=4, shuffle=True, collate_fn=lambda samples: mix(*default_collate(samples)))


def channels_last():
    def collate(samples):
        images, labels = default_collate(samples)
        return images.contiguous(memory_format=torch.channels_last), labels

    return DataLoader(_evaluation_photos(), batch_size=4, collate_fn=collate)


def pil_images():
    """For a processor that runs on the trainer. The masks are palette images."""
    return DataLoader(datasets.VOCSegmentation(data("voc")), batch_size=4, collate_fn=unzip)


def detection():
    steps = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomPhotometricDistort(p=1),
            v2.RandomZoomOut(fill={tv_tensors.Image: (123, 117, 104), "others": 0}, side_range=(1, 1.5)),
            v2.RandomIoUCrop(),
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )
    dataset = datasets.wrap_dataset_for_transforms_v2(datasets.VOCDetection(data("voc"), transforms=steps))
    return DataLoader(dataset, batch_size=4, shuffle=True, collate_fn=unzip)


def segmentation():
    steps = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResize(32, 48),
            v2.RandomCrop(32, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
            v2.RandomHorizontalFlip(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, scale=True),
        ]
    )
    dataset = datasets.wrap_dataset_for_transforms_v2(datasets.VOCSegmentation(data("voc"), transforms=steps))
    return DataLoader(dataset, batch_size=4, shuffle=True, drop_last=True)


class Annotated(Dataset):
    """Images with the targets that `annotate(name, size)` gives."""

    def __init__(self, annotate, steps):
        self.paths = sorted(data("voc/VOCdevkit/VOC2012/JPEGImages").iterdir())
        self.annotate, self.steps = annotate, steps

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = tv_tensors.Image(decode_image(self.paths[index]))
        return self.steps(image, {**self.annotate(self.paths[index].stem, image.shape[-2:]), "image_id": index})


def instance_masks():
    def annotate(name, size):
        numbered = decode_image(data(f"voc/VOCdevkit/VOC2012/SegmentationClass/{name}.png"))
        masks = numbered == numbered.unique()[1:, None, None]
        boxes = tv_tensors.BoundingBoxes(masks_to_boxes(masks), format="XYXY", canvas_size=size)
        return {"boxes": boxes, "masks": tv_tensors.Mask(masks), "labels": torch.ones(len(masks), dtype=torch.int64)}

    steps = v2.Compose([v2.RandomAffine(15), v2.ConvertBoundingBoxFormat("CXCYWH")])
    return DataLoader(Annotated(annotate, steps), batch_size=4, shuffle=True, collate_fn=unzip)


def keypoints():
    boxes = json.loads(data("voc/boxes.json").read_text())

    def annotate(name, size):
        corners = torch.tensor(boxes[name], dtype=torch.float32).view(-1, 2, 2)
        return {"keypoints": tv_tensors.KeyPoints(corners, canvas_size=size)}

    steps = v2.Compose([v2.RandomRotation(30, expand=True), v2.RandomHorizontalFlip(), v2.ClampKeyPoints()])
    return DataLoader(Annotated(annotate, steps), batch_size=4, collate_fn=unzip)


class Videos(Dataset):
    steps = v2.Compose([v2.UniformTemporalSubsample(4), v2.RandomResizedCrop(16), v2.ColorJitter(0.4)])

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        frames = torch.from_numpy(read_frames(data(f"clips/{index:02}.mp4"))).permute(0, 3, 1, 2)
        return self.steps(tv_tensors.Video(frames)), index % 2


def video():
    return DataLoader(Videos(), batch_size=4, shuffle=True, collate_fn=unzip)


def one_box():
    """A box at the left edge of an image that is 100 wide, for the trainer to transform."""
    image = tv_tensors.Image(torch.arange(100, dtype=torch.uint8).expand(3, 10, 100))
    boxes = tv_tensors.BoundingBoxes([[0, 0, 20, 10]], format="XYXY", canvas_size=(10, 100))
    return DataLoader([(image, {"boxes": boxes})], collate_fn=unzip)
