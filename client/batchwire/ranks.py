"""The discovery of this process's rank and world size."""

import os

import torch.distributed

from batchwire.errors import SettingsError
from batchwire.integrations.accelerate import ranks_per_model
from batchwire.integrations.lightning_runs import trainer_ranks


def find_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Asked anew for each loop, since frameworks build loaders before the process group exists."""
    if world_size == 1:
        return rank or 0, 1
    if rank is not None and world_size is not None:
        return rank, world_size
    if (sharing := ranks_per_model()) > 1:
        raise SettingsError(
            f"Each model is split over {sharing} processes, which must see the same batches. "
            "Pass the data-parallel rank= and world_size=."
        )
    found_rank, found_size = trainer_ranks() or _process_ranks()
    rank, world_size = found_rank if rank is None else rank, world_size or found_size
    if rank is None and world_size > 1:
        # Guessing 0 would give every process the same samples.
        raise SettingsError(
            f"The world size is {world_size}, but this process's rank is unknown. Pass rank=, or set RANK. "
            "Under Lightning it is known from setup() on."
        )
    return rank or 0, world_size


def is_alone(world_size: int | None) -> bool:
    """Whether no other process must agree with this one on an order."""
    return (world_size or 1) == _process_ranks()[1] == 1


def _process_ranks() -> tuple[int | None, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return _variable("RANK"), _variable("WORLD_SIZE") or 1


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.removeprefix("-").isdecimal():
        raise SettingsError(f"The variable {name} must be an integer, not {text!r}.")
    return int(text) if text and int(text) >= 0 else None  # Some launchers set -1 for "not distributed".
