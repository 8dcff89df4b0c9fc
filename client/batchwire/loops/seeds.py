"""The seed that a loader takes from the script, where neither its arguments, a state nor the served code chose one."""

from typing import TYPE_CHECKING

import torch

from batchwire.integrations.callers import called_from
from batchwire.integrations.lightning_runs import (
    calling_trainer,
    is_trainer_asking,
    own_seed,
    resume_seed,
    trainer_seed,
)
from batchwire.progress import Count, Progress
from batchwire.ranks import is_alone
from batchwire.wire.settings import Cursor

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

_CHOSEN_SEEDS = 2**32  # Unseeded, torch takes 64 random bits.


def torch_seed() -> int | None:
    """What the script gave `torch.manual_seed`."""
    return seed if (seed := torch.initial_seed()) < _CHOSEN_SEEDS else None


def is_left_open(loader: "RemoteLoader") -> bool:
    """Whether the served code chose no seed."""
    return loader._is_seed_open or "seed" in loader._remote.info()["defaults"].get("unset", ())


def follow_seed(loader: "RemoteLoader") -> None:
    """A loader that has been used keeps its seed, until a trainer with another one takes it and starts a new run."""
    seed = trainer_seed()  # First, since all ranks must ask.
    if "seed" not in loader._unset or loader._sampling.seed is not None:
        return
    is_new = loader.last is None and not loader._progress.used
    if seed is not None:
        if is_new or is_trainer_asking():
            _start_from(loader, seed, is_own=False)
    elif loader._has_own_seed and not is_alone(loader._world_size):
        _start_from(loader, None, is_own=False)  # Other ranks have joined, and it may be seed + rank.
    elif is_new and (seed := _own_seed(loader)) is not None and is_alone(loader._world_size):
        _start_from(loader, seed, is_own=True)


def keep_seed(loader: "RemoteLoader") -> None:
    """For a loader that has just been restored."""
    trainer, seed = calling_trainer(), loader._progress.base.seed
    if getattr(trainer, "ckpt_path", None) and seed is not None and "seed" in loader._unset and is_left_open(loader):
        resume_seed(trainer, seed)


def _own_seed(loader: "RemoteLoader") -> int | None:
    """An offloaded script is also run with no server, where its loaders follow torch's seed."""
    if called_from("transformers.trainer"):
        return None  # It has its own rule.
    return torch_seed() if loader._is_offloaded else own_seed()


def _start_from(loader: "RemoteLoader", seed: int | None, is_own: bool) -> None:
    progress, count = loader._progress, loader._count
    if seed != progress.base.seed:
        if not is_left_open(loader):
            return
        loader._progress = Progress(Cursor(seed=seed), named=progress.named)
        loader._count = count and Count(count.steps, named=count.named)
        loader._steps, loader._before, loader._told = None, None, {}
    loader._has_own_seed = is_own
