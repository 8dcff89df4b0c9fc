"""Images as `ToTensor` and `Normalize` leave them, behind each kind of dataset."""

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from batchwire_server import Pipeline, mix

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def normalised(*shape, seed=0):
    """Its last three dimensions are those of an RGB image."""
    pixels = torch.randint(256, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    return (pixels.float().div(255) - MEAN) / STD


def photo(index):
    return normalised(3, 112, 112, seed=index)


class Photos:
    def __len__(self):
        return 8000

    def __getitem__(self, index):
        return photo(index)


class Feed(IterableDataset):
    def __iter__(self):
        return map(photo, range(8000))


def mixed_up(samples):
    batch = default_collate(samples)
    return 0.3 * batch + 0.7 * batch.roll(1, 0)


photos = DataLoader(Photos(), batch_size=8)
mixup = DataLoader(Photos(), batch_size=8, collate_fn=mixed_up)
lanes = DataLoader(Feed(), batch_size=8)
mixed_lanes = DataLoader(Feed(), batch_size=8, collate_fn=mixed_up)
windows = mix({"feed": Pipeline(Feed())}, {"feed": 1})

SERVED = ["photos", "mixup", "lanes", "mixed_lanes", "windows"]
