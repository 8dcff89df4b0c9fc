"""`TrainingArguments` as the defaults of a loader, for what neither it nor the served code chose."""

import warnings
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from transformers import TrainingArguments

from batchwire.errors import SettingsError
from batchwire.loader import RemoteLoader
from batchwire.progress import Count
from batchwire.wire.settings import Cursor, Sampling


@dataclass
class _Own:
    """What a loader was made with, so that another stage or trainer does not take these defaults for its choices."""

    sampling: Sampling
    has_seed: bool
    follows: bool = True


_OWN: WeakKeyDictionary[RemoteLoader, _Own] = WeakKeyDictionary()


def is_bare(loader: RemoteLoader) -> bool:
    """Whether it is served with no `DataLoader`."""
    return "batch_size" in loader._info()["defaults"].get("unset", ())


def follows_arguments(loader: RemoteLoader) -> bool:
    return loader in _OWN and _OWN[loader].follows


def follow_arguments(loader: RemoteLoader, args: Any, stage: str, saved: dict[str, Any] | None = None) -> None:
    """`saved` is what `BatchwireState` left in the checkpoint that is being resumed, if one is."""
    progress, served = loader._progress, loader._info()["defaults"]
    if loader not in _OWN:
        _OWN[loader] = _Own(loader._sampling, "seed" not in loader._unset)
        loader._unset -= {"seed"}  # Or torch's or Lightning's seed would take the place of the arguments'.
    own = _OWN[loader]
    sampling = _filled(loader, own.sampling, args, stage)
    seed = None if own.has_seed or "seed" not in served.get("unset", ()) else _seed(loader, args)
    # A checkpoint with no state is of a loader in another subclass or, if that lacks a batch size, of a dataset.
    is_local = saved is not None and not saved.get("loader") and sampling.batch_size != own.sampling.batch_size
    own.follows = saved is None or is_local or bool(saved.get("follows_arguments"))
    if not own.follows:
        if sampling != own.sampling or seed not in (None, served["seed"]):
            warnings.warn(
                f"This checkpoint's run took no batch size, shuffling or seed from TrainingArguments, so {loader!r} "
                "keeps that run's order, by its own and the served settings. A new run takes them.",
                stacklevel=1,
            )
        sampling, seed = own.sampling, None if seed is None else served["seed"]
    if sampling != loader._sampling or seed not in (None, progress.base.seed):
        loader._sampling = sampling
        loader._told.clear()
        # In the cursor, where the seed of a restored state replaces it.
        seed = progress.base.seed if seed is None else seed
        if progress.used:
            progress.move_to(Cursor(seed=seed), used=False)
            loader._count = loader._count and Count(loader._count.steps)
        else:
            progress.base = replace(progress.base, seed=seed)
    _warn_of_the_rest(loader, args, stage)


def check_batch_size(loader: Any, args: Any, stage: str, *, even_the_default: bool = False) -> None:
    """For a local loader too."""
    name = f"per_device_{stage}_batch_size"
    asked = getattr(args, name)
    is_asked = even_the_default or asked != getattr(TrainingArguments, name)
    if is_asked and loader.batch_size not in (None, getattr(args, f"{stage}_batch_size")):
        advice = "set the argument to it" if even_the_default else "leave the argument out"
        raise SettingsError(
            f"{name} is {asked}, but {loader!r} makes batches of {loader.batch_size}. "
            f"Give the loader that batch_size, or {advice}."
        )


def _filled(loader: RemoteLoader, own: Sampling, args: Any, stage: str) -> Sampling:
    unset, changes = loader._info()["defaults"].get("unset", ()), dict[str, Any]()
    if "batch_size" in unset and not _has_batch_sampler(loader, own):
        if own.batch_size is None and own.max_tokens is None:
            changes["batch_size"] = getattr(args, f"{stage}_batch_size")
        if own.drop_last is None and args.dataloader_drop_last:
            changes["drop_last"] = True
    is_shuffled = stage == "train" and _strategy(args) != "sequential"
    if "shuffle" in unset and own.shuffle is None and own.sampler is None and is_shuffled:
        changes["shuffle"] = True
    return replace(own, **changes)


def _has_batch_sampler(loader: RemoteLoader, own: Sampling) -> bool:
    if not isinstance(own.sampler, str) or own.max_tokens is not None:
        return False
    cut = loader._remote.layout(own, Cursor()).cursor.cut
    return cut is not None and cut.batch_size is None


def _seed(loader: RemoteLoader, args: Any) -> int:
    if args.data_seed is not None:
        return int(args.data_seed)
    if is_bare(loader):
        return int(args.seed)
    # The two defaults change places. So with no seed given anywhere, a served DataLoader has one order in every kind of
    # loop, and any two seeds still differ.
    return int({TrainingArguments.seed: 0, 0: TrainingArguments.seed}.get(args.seed, args.seed))


def _strategy(args: Any) -> str:
    by_length = getattr(args, "group_by_length", False)  # Its name in transformers 4.
    return "group_by_length" if by_length else str(getattr(args, "train_sampling_strategy", "random"))


def _warn_of_the_rest(loader: RemoteLoader, args: Any, stage: str) -> None:
    sampling, served, notes = loader._sampling, loader._info()["defaults"], []
    if "unset" not in served and sampling.batch_size is None and loader.batch_size == 1:
        notes.append(
            f"{loader!r} makes batches of 1: its server is too old to say which settings TrainingArguments may fill "
            "in. Upgrade it, or pass batch_size=, shuffle= and seed= to the loader."
        )
    if args.dataloader_drop_last and not loader.drop_last:
        notes.append(f"dataloader_drop_last has no effect on {loader!r}. Give the loader drop_last=True.")
    is_by_length = sampling.bucket or sampling.max_tokens is not None
    if stage == "train" and (strategy := _strategy(args)) not in ("random", "sequential") and not is_by_length:
        notes.append(f"{strategy} has no effect on {loader!r}. Give the loader bucket=True, or max_tokens=.")
    for note in notes:
        warnings.warn(note, stacklevel=1)
