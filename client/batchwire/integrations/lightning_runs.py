"""The ranks and the seed that Lightning would give the `DistributedSampler` that it adds to a `DataLoader`."""

import os
import sys
import threading
from typing import Any
from weakref import WeakKeyDictionary

from batchwire.integrations.callers import called_from, frames, module_of

_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_seeds: WeakKeyDictionary[Any, int | None] = WeakKeyDictionary()  # Rank 0's, for each trainer.


def calling_trainer() -> Any:
    """The `Trainer` that is running, if any. A thread that fetches for it finds it on the main thread's stack."""
    if not any(name in sys.modules for name in _TRAINERS):
        return None
    frame = called_from(*_TRAINERS)
    if frame is None and (main := threading.main_thread()) is not threading.current_thread():
        frame = called_from(*_TRAINERS, start=sys._current_frames().get(main.ident or 0))
    return None if frame is None else frame.f_locals.get("self")


def trainer_ranks() -> tuple[int, int] | None:
    """The data-parallel rank and world size. The process group may be an earlier trainer's, or split a model."""
    if not hasattr(trainer := calling_trainer(), "distributed_sampler_kwargs"):
        return None
    if (sharding := trainer.distributed_sampler_kwargs) is None:
        return 0, 1
    return sharding["rank"], sharding["num_replicas"]


def own_seed() -> int | None:
    """What this process gave `seed_everything`."""
    text = os.environ.get("PL_GLOBAL_SEED", "")
    return int(text) if text.isdecimal() else None


def trainer_seed() -> int | None:
    """What rank 0 had given `seed_everything` when the running trainer first took a loader."""
    if (trainer := calling_trainer()) is None:
        return None
    if trainer not in _seeds and is_trainer_asking():
        _seeds[trainer] = trainer.strategy.broadcast(own_seed())
    return _seeds.get(trainer)


def resume_seed(trainer: Any, seed: int) -> None:
    """A resumed run goes on with its checkpoint's seed, also in the loaders that have no state there."""
    _seeds[trainer] = seed


def is_trainer_asking() -> bool:
    """Whether Lightning itself is using a loader, as it does on all ranks at once. A hook may run on one alone."""
    return any(
        frame.f_code.co_name == "_check_dataloader_iterable" or module_of(frame).endswith("loops.fetchers")
        for frame in frames()
    )
