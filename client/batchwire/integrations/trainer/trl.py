"""TRL's `SFTTrainer` and `DPOTrainer`, which prepare a dataset as they are made and collate it in their own way.

They take only a `datasets.Dataset`, so they are shown a stand-in for each loader. The batches of a bare dataset are
taken apart again, and go through TRL's own preparation and collator. Any others are final, and are checked against
the options that TRL would have applied.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchwire.errors import SettingsError
from batchwire.integrations.trainer.arguments import is_bare
from batchwire.integrations.trainer.collation import check_mapping, warn_of_collator
from batchwire.loader import RemoteLoader

Row = dict[str, Any]

_FIELDS = {"SFTTrainer": ("input_ids", "labels"), "DPOTrainer": ("input_ids", "attention_mask", "completion_mask")}
_PER_TOKEN = {"input_ids", "attention_mask", "labels", "completion_mask", "assistant_masks", "token_type_ids"}
_DOCUMENTS = "seq_lengths"  # Of those in a row that TRL has packed.
_IGNORED_LABEL = -100


def trl_kind(trainer: type) -> str | None:
    """Which of the two it is, if either."""
    names = [kind.__name__ for kind in trainer.__mro__ if kind.__module__.startswith("trl.")]
    return next((name for name in names if name in _FIELDS), None)


def refuse_own_sampling(trainer: type) -> None:
    for kind in trainer.__mro__:
        if kind.__module__.startswith("trl.") and {"get_train_dataloader", "_get_train_sampler"} & vars(kind).keys():
            raise SettingsError(f"{kind.__name__} draws its batches in a way of its own. Give it a local dataset.")


class Trl:
    """One TRL trainer's loaders."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._shown: list[tuple[Any, Any]] = []  # Each stand-in, and its loader.
        self._preparations: dict[RemoteLoader, Preparation] = {}
        self._asked: dict[str, Any] = {}  # The arguments of TRL's `_prepare_dataset`. Empty where that is skipped.

    def hide(self, given: Any) -> Any:
        """A stand-in for a loader, or for each in a dict. Anything else as it is."""
        if isinstance(given, dict) and any(isinstance(one, RemoteLoader | DataLoader) for one in given.values()):
            return {name: self.hide(one) for name, one in given.items()}
        if not isinstance(given, RemoteLoader | DataLoader):
            return given
        if not any(loader is given for _, loader in self._shown):
            from datasets import Dataset

            rows = self._first_rows(given) or [{"input_ids": [0], "labels": [0]}]
            self._shown.append((Dataset.from_list(rows), given))
        return next(shown for shown, loader in self._shown if loader is given)

    def reveal(self, given: Any) -> Any:
        if isinstance(given, dict) and any(self.reveal(one) is not one for one in given.values()):
            return {name: self.reveal(one) for name, one in given.items()}
        return next((loader for shown, loader in self._shown if shown is given), given)

    def prepare(self, method: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of `_prepare_dataset`, which is put off until a loader's batches come."""
        self._asked = inspect.signature(method).bind(dataset, *args, **kwargs).arguments | {"dataset": None}
        self._prepare = method
        return method(dataset, *args, **kwargs) if self.reveal(dataset) is dataset else dataset

    def refuse_early(self, args: Any, loaders: list[Any]) -> None:
        """Before TRL refuses it with advice that is of no use here."""
        finals = [loader for loader in loaders if "input_ids" in self.hide(loader).column_names]
        if finals and getattr(args, "assistant_only_loss", False):
            raise SettingsError(_no_effect("assistant_only_loss", finals[0], "label the other turns' tokens -100"))

    def preparation(self, trainer: Any, loader: Any, stage: str) -> "Preparation | None":
        """`None` where the loader's batches are final."""
        if loader not in self._preparations and not (rows := self._first_rows(loader)):
            _warn_of_options(trainer, loader, self._asked)
            return None
        if _packs(trainer.args, stage):
            raise SettingsError(_no_effect("packing", loader, "tokenize it and call trl.pack_dataset"))
        if loader not in self._preparations:
            self._preparations[loader] = Preparation(trainer, rows, self._lazily)
        return self._preparations[loader]

    def check_first(self, trainer: Any, loader: Any, stage: str, batch: Mapping[str, Any]) -> None:
        """Refuses a final batch which shows that an option was not applied."""
        if missing := [name for name in _FIELDS[self._kind] if name not in batch]:
            raise SettingsError(
                f"{self._kind} needs {', '.join(missing)} in each batch, and those of {loader!r} have {list(batch)}. "
                "Collate with TRL's own collator, or serve a bare datasets.Dataset for TRL to prepare."
            )
        if self._kind != "SFTTrainer":
            return
        args, has_positions = trainer.args, "position_ids" in batch and "attention_mask" not in batch
        if _packs(args, stage) and not has_positions:
            raise SettingsError(_no_effect("packing", loader, "pack the dataset"))
        if _DOCUMENTS in batch and "position_ids" not in batch:
            raise SettingsError(
                f"The batches of {loader!r} have {_DOCUMENTS} and no position_ids, so packed documents would attend to "
                "each other. Collate with TRL's own collator, or serve a bare datasets.Dataset for TRL to prepare."
            )
        if args.padding_free and not has_positions:
            raise SettingsError(_no_effect("padding_free", loader, "give the collator padding_free=True"))
        real = batch["position_ids"] > 0 if has_positions else batch.get("attention_mask", torch.tensor(1)) == 1
        if args.completion_only_loss and not ((batch["labels"] == _IGNORED_LABEL) & real).any():
            raise SettingsError(_no_effect("completion_only_loss", loader, "label the prompt's tokens -100"))

    def _lazily(self, dataset: Any) -> Any:
        if not self._asked:
            return dataset
        args = copy.copy(self._asked["args"])
        args.shuffle_dataset = False  # The order is the loader's.
        unpacked = {"packing": False} if "packing" in self._asked else {}
        return self._prepare(**self._asked | unpacked | {"dataset": dataset, "args": args})

    def _first_rows(self, loader: Any) -> list[Row]:
        """None of a loader whose batches are final."""
        if not isinstance(loader, RemoteLoader) or not is_bare(loader):
            return []
        check_mapping(batch := loader.peek())
        if images := {"image", "images"} & batch.keys():
            raise SettingsError(
                f"{loader!r} has the column {min(images)!r}, and TRL's processor cannot take what the server makes of "
                "it. Serve a DataLoader whose collate_fn is TRL's collator for vision."
            )
        if "input_ids" in batch and (self._kind == "DPOTrainer" or not _is_padded(batch)):
            return []
        return _rows(batch)


class Preparation:
    """TRL's preparation and collation of one batch at a time, as a lazy dataset over the rows at hand."""

    def __init__(self, trainer: Any, first: list[Row], prepare: Callable[[Any], Any]) -> None:
        from datasets import IterableDataset

        self._rows = rows = list(first)
        self._prepared = prepare(IterableDataset.from_generator(lambda: (yield from rows)))
        self._collate = trainer._get_collator_with_removed_columns(trainer.data_collator)

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        self._rows[:] = _rows(batch)
        if not (prepared := list(self._prepared)):
            raise SettingsError(
                "TRL dropped every sample of a batch, since within max_length none has a token to learn. Raise "
                "max_length, or filter such samples out of the served dataset."
            )
        return self._collate(prepared)


def warn_of_length(args: Any, loader: Any, batch: Mapping[str, Any]) -> None:
    """For a final batch."""
    if args.max_length is None or batch["input_ids"].shape[-1] <= args.max_length:
        return
    longest = batch["input_ids"].shape[-1]
    if "position_ids" in batch:
        longest = batch["position_ids"].max() + 1
    elif "attention_mask" in batch:
        longest = batch["attention_mask"].sum(-1).max()
    if longest > args.max_length:
        warnings.warn(_no_effect("max_length", loader, "cut the samples", "max_length=None"), stacklevel=1)


def refuse_precomputing(loader: Any) -> None:
    raise SettingsError(
        f"precompute_ref_log_probs adds a column to the dataset, and {loader!r} holds none. Leave it out, so that the "
        "reference model runs on each batch."
    )


def _warn_of_options(trainer: Any, loader: Any, asked: Mapping[str, Any]) -> None:
    """Of those that leave no mark on a batch."""
    args = trainer.args
    used = [name for name in ("chat_template_path", "eos_token", "shuffle_dataset") if getattr(args, name, None)]
    used += ["dataset_text_field"] * (getattr(args, "dataset_text_field", "text") != "text")
    used += ["formatting_func"] * (asked.get("formatting_func") is not None)
    for name in used:
        warnings.warn(_no_effect(name, loader, "apply it"), stacklevel=1)
    if not type(trainer.data_collator).__module__.startswith("trl."):
        warn_of_collator(trainer.data_collator, loader)


def _no_effect(option: str, loader: Any, remedy: str, setting: str = "") -> str:
    last = f"pass {setting}" if setting else f"leave {option} out"
    return f"TRL cannot apply {option} to the batches of {loader!r}. Where the data is built, {remedy}. Then {last}."


def _packs(args: Any, stage: str) -> bool:
    own = getattr(args, "eval_packing", None) if stage == "eval" else None
    return bool(getattr(args, "packing", False) if own is None else own)


def _is_padded(batch: Mapping[str, Any]) -> bool:
    """Whether its sequences are just those that TRL prepares, and the mask tells the length of each."""
    sequences = {name: value for name, value in batch.items() if torch.is_tensor(value) and value.ndim > 1}
    sequences.pop(_DOCUMENTS, None)
    shapes = {value.shape for value in sequences.values()}
    return "attention_mask" in sequences and sequences.keys() <= _PER_TOKEN and len(shapes) == 1


def _rows(batch: Mapping[str, Any]) -> list[Row]:
    columns = {}
    for name, column in batch.items():
        if not torch.is_tensor(column):
            columns[name] = column
        elif name in _PER_TOKEN and column.ndim == 2 and "attention_mask" in batch:
            columns[name] = [row[real != 0].tolist() for row, real in zip(column, batch["attention_mask"], strict=True)]
        elif name == _DOCUMENTS:
            columns[name] = [row[row > 0].tolist() for row in column]
        elif column.ndim == 1:
            columns[name] = column.tolist()
    # torch's collate turns a list in each sample into one list of batches, and a dict into a dict of them.
    for name, column in columns.items():
        if not isinstance(column, list) or any(_is_collated(value) for value in column):
            raise SettingsError(
                f"The server has collated the column {name!r}, so TRL cannot prepare its samples. Serve a "
                "datasets.Dataset, or a DataLoader whose batches are final."
            )
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _is_collated(value: Any) -> bool:
    return isinstance(value, torch.Tensor | tuple) or (isinstance(value, Mapping) and type(value.get("role")) is list)
