"""timm's `create_loader` as its training and validation scripts call it, and its samplers for several ranks."""

import torch
from timm.data import AugMixDataset, FastCollateMixup, create_dataset, create_loader
from timm.data.distributed_sampler import OrderedDistributedSampler, RepeatAugSampler
from torch.utils.data import DataLoader

from tests.support.libraries import CLASSES, data

TRAINING = {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel"}


def _photos():
    return create_dataset("", root=str(data("photos")))


def _loader(dataset, **options):
    return create_loader(dataset, (3, 24, 24), batch_size=4, num_workers=2, device=torch.device("cpu"), **options)


def rand_augment():
    return _loader(_photos(), use_prefetcher=False, **TRAINING)


def prefetched():
    """A `PrefetchLoader`, which normalizes and erases the uint8 batches of the `DataLoader` within it."""
    return _loader(_photos(), **TRAINING)


def prefetched_evaluation():
    return _loader(_photos(), crop_pct=0.9)


def uint8_evaluation():
    return prefetched_evaluation().loader


def fast_mixup():
    mixup = FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=len(CLASSES))
    return _loader(_photos(), collate_fn=mixup, **TRAINING)


def augmentation_splits():
    return _loader(AugMixDataset(_photos(), num_splits=2), num_aug_splits=2, re_split=True, **TRAINING)


def multi_epochs():
    return _loader(_photos(), use_prefetcher=False, use_multi_epochs_loader=True, **TRAINING)


def scheduled_sizes():
    """Its sampler yields pairs of an index and a size."""
    return _loader(_photos(), use_prefetcher=False, input_size_choices=[16, 24], **TRAINING)


def ordered_shards(rank=0):
    return DataLoader(range(512), 32, sampler=OrderedDistributedSampler(range(512), num_replicas=2, rank=rank))


def repeated_shards(rank=0):
    return DataLoader(range(512), 32, sampler=RepeatAugSampler(range(512), num_replicas=2, rank=rank))
