"""One lane's pass over an iterable dataset, as a `DataLoader` worker would make it.

It needs a process whose copy of the dataset has never been used. The samples draw from generators that are seeded once.
What is done with them afterwards draws from others, seeded for each batch, so that a replay can leave it out.
"""

import os
import random
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, default_collate, default_convert, graph_settings

from batchwire_server.faults import CollationError
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.epochs import MAX_REPLAYED, find_targets, names_used
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.generators import Generators, seed_generators
from batchwire_server.pipeline.snapshots import unshared
from batchwire_server.pipeline.streams.keyed import Keyed
from batchwire_server.pipeline.torch_internals import LaneInfo, swap_worker_info, worker_dataset
from batchwire_server.sampling.keys import derive_key
from batchwire_server.transforms.packed_streams import PackedIterable
from batchwire_server.worker.lanes.leftovers import Leftovers


class Pass:
    """The items of one lane in one epoch: samples, or the keys that `load` turns into samples."""

    def __init__(self, name: str, pipeline: Pipeline, seed: int, epoch: int, lane: int, lanes: int) -> None:
        self.pipeline, self.user = pipeline, Fetcher(name, pipeline)
        self._seed, self._epoch, self._lane, self._lanes = seed, epoch, lane, lanes
        self.keyed = pipeline.dataset if isinstance(pipeline.dataset, Keyed) else None
        self.dataset = pipeline.dataset if self.keyed is None else self.keyed.dataset
        self._pipe = self.dataset.documents if isinstance(self.dataset, PackedIterable) else self.dataset
        self.source = {"dataset": self.dataset} if self.keyed is None else {"sampler": self.keyed.sampler}
        self.work = {"collate_fn": pipeline.collate_fn, "transform": pipeline.transform}
        if self.keyed is not None:
            self.work["dataset"] = self.dataset
        self._targets = find_targets({**self.source, **self.work})
        self._generators = Generators({})
        self._is_plain = (
            self.keyed is None
            and pipeline.transform is None
            and pipeline.collate_fn in (default_collate, default_convert)
        )
        # As under num_workers=0, which matters: Hugging Face shuffles in another way within a worker.
        self._is_worker = pipeline.lanes is not None or pipeline.defaults.workers > 0
        self._seeded_epoch: int | None = None
        self._own_seed = 0
        self.leftovers = Leftovers(self.source, is_alike=lanes == 1 or self.keyed is not None)
        # Where a local loader would keep what a pass changes, and nothing else tells the epoch.
        is_kept = self.keyed is not None or pipeline.defaults.keeps_dataset
        self.needs_history = is_kept and not find_targets(self.source) and not isinstance(self._pipe, IterDataPipe)
        self.forgets_work = pipeline.defaults.keeps_dataset and not find_targets(self.work)

    def prepare(self, carries_over: bool) -> Iterator[None]:
        """Brings the dataset to the start of its epoch, and yields after each earlier one, since that may be slow.

        Where a pass leaves something behind, as by `self.epoch += 1`, each earlier one is begun.
        """
        _as_only_rank()
        has_history = (self._targets or carries_over) and self._epoch <= MAX_REPLAYED
        epochs = range(0 if has_history else self._epoch, self._epoch + 1)
        with unshared(self._targets, names_used(self._targets)):
            for epoch in epochs:
                self.set_epoch(epoch)
                if epoch == (epochs[0] if carries_over else self._epoch):
                    self._start_worker(epoch)
                if carries_over and epoch < self._epoch:
                    self.leftovers.taste(self.items(epoch), epoch, epoch in (0, self._epoch - 1))
                yield

    def set_epoch(self, epoch: int) -> None:
        seed_generators("set_epoch", 0, epoch, 0)
        for path, target in self._targets.items():
            self.user.call(f"{path}.set_epoch", target.set_epoch, epoch)

    def _start_worker(self, epoch: int) -> None:
        self.seed_lane(epoch)
        if isinstance(self._pipe, IterDataPipe):
            graph_settings.apply_sharding(self._pipe, self._lanes, self._lane)
        for hook, dataset in self.pipeline.defaults.init_hooks if self._is_worker else ():
            with worker_dataset(dataset):
                self.user.call("worker_init_fn", hook, self._lane)
        self._generators = Generators(self.work)

    def seed_lane(self, epoch: int) -> None:
        # As in torch, `seed - id` is the same in all lanes. Datasets shuffle their files by it.
        base = derive_key("lanes", self._seed, epoch) >> 33
        self._seeded_epoch, self._own_seed = epoch, (own := base + self._lane)
        info = LaneInfo(id=self._lane, num_workers=self._lanes, seed=own, dataset=self.dataset)
        swap_worker_info(info if self._is_worker else None)
        drawn = own if self.keyed is None else base  # Every lane must see the same keys.
        random.seed(drawn)
        np.random.seed(derive_key("numpy", drawn) >> 32)
        torch.default_generator.manual_seed(drawn)
        if isinstance(self._pipe, IterDataPipe):
            graph_settings.apply_random_seed(self._pipe, torch.Generator().manual_seed(base))

    def items(self, epoch: int | None = None) -> Generator[Any]:
        """Of an earlier epoch, a sampler gives all its keys, so that every lane leaves it in the same state."""
        share = (self._lane, self._lanes) if epoch is None else (0, 1)
        epoch = self._epoch if epoch is None else epoch
        # A `worker_init_fn` that has just run has the last word on the seeds.
        if self.keyed is not None or epoch != self._seeded_epoch:
            self.seed_lane(epoch)
        if self.keyed is not None:
            yield from self.keyed.keys(*share)
            return
        if self.pipeline.reseed is not None:
            self.pipeline.reseed(self._own_seed)
        yield from self.dataset

    @contextmanager
    def seeded(self, position: int) -> Iterator[None]:
        """For the work on the batch that begins with this item of the lane."""
        if self._is_plain:
            yield
            return
        with self._generators.put_back():
            own = seed_generators(f"lane {self._lane}", self._seed, self._epoch, position)
            self._generators.seed(own)
            if self.keyed is not None and self.pipeline.reseed is not None:
                self.user.call("reseed", self.pipeline.reseed, own)
            yield

    def load(self, item: Any, transforms: bool = True) -> Any:
        """Raises what user code raises."""
        sample = item if self.keyed is None else self.keyed.load(item)
        transform = self.pipeline.transform
        if not transforms or transform is None or (sample is None and self.user.skips):
            return sample
        return list(map(transform, sample)) if self.keyed and self.keyed.is_batched else transform(sample)

    def collate(self, samples: list[Any], what: str) -> Any:
        try:
            return self.pipeline.collate_fn(samples[0] if self.pipeline.defaults.unbatched else samples)
        except USER_FAILURES as error:
            raise self.user.failure(f"Collating {what}", error, CollationError) from None


def _as_only_rank() -> None:
    """The server deals batches to ranks, so a dataset must not divide itself by a launcher's variables."""
    for name, value in (("RANK", "0"), ("WORLD_SIZE", "1"), ("LOCAL_RANK", "0"), ("LOCAL_WORLD_SIZE", "1")):
        if name in os.environ:
            os.environ[name] = value
