"""Loading and collating one pipeline's samples, the same way in any worker."""

import hashlib
import random
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import worker as torch_worker

from batchwire.errors import DataError
from batchwire_server.collate.flat import FlatBatches
from batchwire_server.ipc.jobs import name_indices
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.worker.stacking import Lend, collate_into
from batchwire_server.worker.targets import user_traceback

USER_FAILURES = (Exception, SystemExit)


class Skip(NamedTuple):
    place: int  # In the batch. A sample that is drawn twice may fail only once.
    sample: int
    reason: str


Skipped = list[Skip]

_SEEDS = struct.Struct("<QIQI")


def seed_generators(purpose: str, seed: int, epoch: int, position: int) -> int:
    """Gives `random`, NumPy and torch a seed each, so their streams differ. Returns a fourth, for user code."""
    words = hashlib.blake2b(f"{purpose}:{seed}:{epoch}:{position}".encode(), digest_size=_SEEDS.size).digest()
    for_random, for_numpy, for_torch, for_user = _SEEDS.unpack(words)
    random.seed(for_random)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)  # A hundred times faster than torch.manual_seed.
    return int(for_user)


class Fetcher:
    def __init__(self, name: str, pipeline: Pipeline, flat: FlatBatches | None = None) -> None:
        self.name, self.pipeline, self.flat = name, pipeline, flat
        self.dataset = pipeline.dataset
        self.skips = pipeline.on_error == "skip"
        loader = pipeline.loader
        self.unbatched = loader is not None and loader.batch_sampler is None
        # DataLoader(sampler=BatchSampler(...), batch_size=None) hands the dataset a whole list as its key.
        self.list_keys = False
        self._init_fn = None if loader is None else loader.worker_init_fn
        self._fetch_many = None if self.unbatched else getattr(self.dataset, "__getitems__", None)
        self._set_epoch = getattr(self.dataset, "set_epoch", None)
        self._seeds: tuple[int, int, int] = (0, 0, 0)

    def begin(self, epoch: int) -> None:
        """Before each job. Pipelines may share a dataset, so its epoch is never assumed."""
        if self._init_fn is not None:
            self._announce(seed_generators("init", 0, 0, 0))
            self.call("worker_init_fn", self._init_fn, 0)
            self._init_fn = None
        if self._set_epoch is not None:
            seed_generators("set_epoch", 0, epoch, 0)
            self.call("The dataset's set_epoch", self._set_epoch, epoch)

    def seed(self, seed: int, epoch: int, position: int) -> None:
        self._seeds = seed, epoch, position
        own_seed = seed_generators("batch", seed, epoch, position)
        self._announce(own_seed)
        if self.pipeline.reseed is not None:
            self.call("reseed", self.pipeline.reseed, own_seed)

    def _announce(self, seed: int) -> None:
        torch_worker._worker_info = torch_worker.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=self.dataset)

    def call(self, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except USER_FAILURES as error:
            raise self.failure(what, error) from None

    def failure(self, what: str, error: BaseException) -> DataError:
        return DataError(f"{what} of {self.name!r} raised {_summary(error)}\n\nIn the worker:\n{user_traceback(error)}")

    def load(self, indices: list[int]) -> tuple[Any, Skipped]:
        """The samples, and in skip mode those left out. Call `seed` first."""
        if self.list_keys:
            return [self.call(f"Loading samples {name_indices(indices)}", self.dataset.__getitem__, indices)], []
        if self._fetch_many is None:
            return self._load_each(indices)
        try:
            samples = self._fetch_many(indices)
        except USER_FAILURES as error:
            # One by one, from the same seeds, to learn which sample it was.
            self.seed(*self._seeds)
            loaded = self._load_each(indices)
            if not self.skips:
                raise self.failure(f"Loading samples {name_indices(indices)}", error) from None
            return loaded
        if self.skips and isinstance(samples, list | tuple) and any(sample is None for sample in samples):
            skipped = [Skip(place, indices[place], "is None") for place, sample in enumerate(samples) if sample is None]
            return [sample for sample in samples if sample is not None], skipped
        return samples, []

    def _load_each(self, indices: list[int]) -> tuple[list[Any], Skipped]:
        dataset = self.dataset
        samples: list[Any] = []
        skipped: Skipped = []
        for index in indices:
            try:
                sample = dataset[index]
            except USER_FAILURES as error:
                if not self.skips:
                    raise self.failure(f"Sample {index}", error) from None
                skipped.append(Skip(len(samples) + len(skipped), index, f"raised {_summary(error):.300}"))
            else:
                if sample is None and self.skips:
                    skipped.append(Skip(len(samples) + len(skipped), index, "is None"))
                else:
                    samples.append(sample)
        return samples, skipped

    def collate(self, samples: Any, indices: list[int], lend: Lend | None = None) -> Any:
        try:
            if lend is not None and self.pipeline.collate_fn is default_collate:
                return collate_into(lend, samples[0] if self.unbatched else samples)
            return self.pipeline.collate_fn(samples[0] if self.unbatched else samples)
        except USER_FAILURES as error:
            raise self.failure(f"Collating samples {name_indices(indices)}", error) from None


def _summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except USER_FAILURES:
        return type(error).__name__
