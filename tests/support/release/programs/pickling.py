"""Pickles of the objects that a user can hold. `unpickling.py` opens them."""

import pickle

import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler

import batchwire
from batchwire import RemoteLoader
from batchwire_server import PadCollate, SimpleDataset, pad_collate
from tests.support.release.programs.recording import hide_transformers, take


def make(url):
    """Each pickle, by its name in `unpickling.USES`."""
    hide_transformers()
    used = _after(RemoteLoader(url, "dirty", device="cpu", prefetch=3, timeout=20), None, 3)
    samples = SimpleDataset([([5, 6, 7], 0), ([8], 1), ([9, 9], 0)])
    objects = {
        "a fresh loader": RemoteLoader(url, "augmented", batch_size=5, seed=3, rank=1, world_size=2),
        "a loader that left a loop": used,
        "a loader with replicas": _after(RemoteLoader([url, url.replace("127.0.0.1", "localhost")], "augmented"), 2),
        "a loader with weights": RemoteLoader(url, "tokens", sampler=WeightedRandomSampler(range(1, 24), 15)),
        "a loader with a subset": _after(RemoteLoader(url, "tokens", sampler=SubsetRandomSampler(range(3, 20))), 1),
        "a loader that batches by length": _after(RemoteLoader(url, "tokens", bucket=True, max_tokens=80), None),
        "a restored loader": _restored(RemoteLoader(url, "dirty", batch_size=3), used.state_dict()),
        "loader.last": used.last,
        "loader.stats()": used.stats(),
        "loader.dataset": used.dataset,
        "loader.sampler": (used.sampler, used),
        "loader.batch_sampler": used.batch_sampler,
        "a batch of records": RemoteLoader(url, "nested").peek(),
        "the stand-in for BatchEncoding": RemoteLoader(url, "mappings").peek()[0],
        "an error": batchwire.DataError("Sample 3 raised"),
        "SimpleDataset": samples,
        "PadCollate": PadCollate(pad_value={0: 9}, side="left", multiple=4, mask_dtype=torch.bool, lengths=True),
        "pad_collate": pad_collate,
        "a DataLoader": DataLoader(samples, batch_size=2, collate_fn=PadCollate(max_length=2)),
    }
    pickles = {name: pickle.dumps(value) for name, value in objects.items()}
    with RemoteLoader(url, "augmented") as running:
        loop = iter(running)
        next(loop), next(loop)
        return {**pickles, "a loader in mid-epoch": pickle.dumps(running)}


def _after(loader, *loops):
    len(loader)
    for steps in loops:
        take(loader, steps)
    return loader


def _restored(loader, state):
    loader.load_state_dict(state)
    loader.set_epoch(state["epoch"])
    return loader
