"""MONAI's segmentation tutorial on NIfTI files, through each of its datasets and loaders."""

import numpy as np
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, Dataset, ThreadDataLoader, pad_list_data_collate

from tests.support.libraries import data

KEYS = ["image", "label"]


def _scans():
    images = sorted(data("volumes").glob("image*"))
    return [{"image": str(path), "label": str(path).replace("/image", "/label")} for path in images]


def preparation():
    return T.Compose(
        [
            T.LoadImaged(KEYS),
            T.EnsureChannelFirstd(KEYS),
            T.ScaleIntensityRanged("image", a_min=0, a_max=160, b_min=0, b_max=1, clip=True),
            T.Orientationd(KEYS, axcodes="RAS", labels=(("L", "R"), ("P", "A"), ("I", "S"))),
            T.Spacingd(KEYS, pixdim=(3, 3, 3), mode=("bilinear", "nearest")),
        ]
    )


def _augmentation(*first):
    noise = [T.RandFlipd(KEYS, prob=0.5, spatial_axis=0), T.RandGaussianNoised("image", prob=1)]
    return T.Compose([*preparation().transforms, *first, *noise])


def resampled():
    return DataLoader(Dataset(_scans(), preparation()), batch_size=2)


def cached_patches():
    patches = T.RandCropByPosNegLabeld(KEYS, "label", (4, 4, 4), pos=1, neg=1, num_samples=2, image_key="image")
    dataset = CacheDataset(_scans(), _augmentation(patches), num_workers=2, progress=False)
    return DataLoader(dataset, batch_size=2, shuffle=True, num_workers=2)


def threaded():
    warp = T.RandAffined(KEYS, prob=1, rotate_range=(0, 0, 0.3), mode=("bilinear", "nearest"))
    dataset = CacheDataset(_scans(), _augmentation(warp), progress=False)
    return ThreadDataLoader(dataset, batch_size=2, shuffle=True, num_workers=0)


def padded_foreground():
    dataset = Dataset(_scans(), _augmentation(T.CropForegroundd(KEYS, "label", allow_smaller=True)))
    return DataLoader(dataset, batch_size=2, collate_fn=pad_list_data_collate)


def threaded_repeats():
    return ThreadDataLoader(Dataset(_scans(), preparation()), batch_size=2, repeats=2)


def noise():
    """400 equal samples, which only a transform's own generator tells apart."""
    blanks = [{"image": np.zeros((1, 2, 2), np.float32)}] * 400
    return DataLoader(Dataset(blanks, T.Compose([T.RandGaussianNoised("image", prob=1)])), batch_size=8, num_workers=2)
