"""The warnings for a script that has left out a line that it needs here, and did not need with a `DataLoader`."""

from collections import Counter
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch

from batchwire.integrations.callers import called_from
from batchwire.integrations.lightning_runs import calling_trainer, own_seed
from batchwire.integrations.script import looks_resumed, script_epoch
from batchwire.loops.cautions import warn_once
from batchwire.loops.seeds import is_left_open, torch_seed
from batchwire.wire.messages import EpochLayout

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

_LOOKS = 3  # Loops in which to look for the script's epoch, since it may first take a batch or two to look at.
_TRAINERS_SEED = 42  # The Hugging Face Trainer seeds torch even where the script names no seed.
_NAME_IT = "Add loader.set_epoch(epoch) before each loop, or restore the loader with load_state_dict."
_trained: Counter[object] = Counter()  # The epochs of each order that this process has begun with gradients on.
_orders = WeakKeyDictionary["RemoteLoader", object]()  # Of each offloaded loader's latest loop.


def check_seed(loader: "RemoteLoader", layout: EpochLayout) -> None:
    """For a first loop whose seed was left to the server."""
    if not (seed := torch_seed()) or layout.cursor.seed or (seed == _TRAINERS_SEED and _is_under_trainer()):
        return
    # A server that does not say has the seed 0, which the served code has hardly chosen.
    if "seed" not in loader._remote.info()["defaults"].get("unset", ["seed"]) or not _is_shuffled(loader, layout):
        return
    call = "seed_everything" if seed == own_seed() else "torch.manual_seed"
    line = (
        "Write @batchwire.offload(seed=...), or give the function the seed as an argument and its DataLoader "
        "generator=torch.Generator().manual_seed(seed)"
        if loader._is_offloaded
        else "Pass RemoteLoader(..., seed=seed)"
    )
    warn_once(
        loader,
        f"{call}({seed}) does not reach {loader._remote.dataset!r}: its order and augmentation have the seed 0 in "
        f"every run. {line}, with the same seed on every rank.",
        "seed",
    )


def check_epoch(loader: "RemoteLoader", layout: EpochLayout, taken: int, skipped: int | None) -> None:
    """Warns a loader that has never been told where it is. `taken` is the epoch that it has begun."""
    if not torch.is_grad_enabled():
        return
    dataset, cursor = loader._remote.dataset, layout.cursor
    _trained[order := (dataset, cursor.seed, cursor.sampler)] += 1
    if "epoch" not in loader._unset or taken >= _LOOKS or (not skipped and _is_under_trainer()):
        return
    trainer = calling_trainer()  # It names no epoch to a loader inside a wrapper that has no `sampler`.
    if (epoch := script_epoch() if trainer is None else trainer.current_epoch) is None:
        if not skipped or taken:
            return
        message = f"skip_first_batches is skipping {skipped} batches of epoch 0, whichever epoch is being resumed."
    else:
        loader._unset -= {"epoch"}
        # The script may have spent its earlier epochs in another order. One that counts from 1 is always one ahead.
        missed = epoch - taken - (_trained.total() - _trained[order])
        if missed < 1 or (missed == 1 and not (skipped or trainer or looks_resumed())):
            return
        message = (
            f"The script is at epoch {epoch}, and the loader of {dataset!r} has not been told, so it repeats the "
            f"batches of epoch {taken}."
        )
    if loader._count is not None or _is_shuffled(loader, layout):
        warn_once(loader, f"{message} {_NAME_IT}", "epoch")


def check_twins(loader: "RemoteLoader", layout: EpochLayout) -> None:
    """Two `DataLoader`s take turns at one generator, so they shuffle independently. One seed gives one order."""
    cursor = layout.cursor
    _orders[loader] = order = cursor.seed, cursor.epoch, cursor.draws, cursor.sampler, cursor.order
    for other, its in list(_orders.items()):
        is_beside = other is not loader and other._running and abs(other._progress.step - cursor.step) <= 1
        if not (is_beside and its == order and not layout.streamed and other._ranked().rank == loader._ranked().rank):
            continue
        is_shared = loader._generator is not None and loader._generator == other._generator
        if (is_shared or (is_left_open(loader) and is_left_open(other))) and _is_shuffled(loader, layout):
            warn_once(
                loader,
                f"{other._remote.dataset!r} and {loader._remote.dataset!r} have one seed and one length, so they are "
                "shuffled alike, and pair the same samples in every epoch. Give each DataLoader "
                "generator=torch.Generator().manual_seed(n) with an n of its own, and leave seed= out of offload.",
                "twins",
            )


def check_spurious_shuffle(loader: "RemoteLoader", layout: EpochLayout) -> None:
    """With no sampler, a local run's evaluation loader goes in order, and its predictions may be matched by place."""
    if loader._is_seed_open and not torch.is_grad_enabled() and _is_shuffled(loader, layout):
        warn_once(
            loader,
            f"{loader._remote.dataset!r} is shuffled by a DistributedSampler, which its function has made since the "
            "server has a process group. This run has none. To keep the dataset's order, give that sampler "
            "shuffle=False, or make it only where the world size is above 1.",
            "spurious",
        )


def _is_under_trainer() -> bool:
    return called_from("transformers.trainer") is not None


def _is_shuffled(loader: "RemoteLoader", layout: EpochLayout) -> bool:
    cursor, name = layout.cursor, layout.cursor.sampler or ""
    if name.startswith("user(") and not layout.slow_epochs:
        return loader._remote.layout(loader._ranked(), cursor.at_epoch(cursor.epoch + 1)).cursor.order != cursor.order
    return not name.startswith(("sequential(", "listed(")) and "shuffle=False" not in name
