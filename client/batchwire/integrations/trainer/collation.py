"""The checks of batches that the trainer's own collator does not make."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers import DataCollatorWithPadding, default_data_collator

from batchwire.errors import SettingsError


def check_mapping(batch: Any) -> None:
    if not isinstance(batch, Mapping):
        raise SettingsError(
            f"The Trainer calls model(**batch), and the loader's collate_fn returns a {type(batch).__name__}. "
            "Have it return a dict."
        )


def warn_of_collator(collator: Any, loader: Any) -> None:
    """Where the user has given one. What a collator that only pads would do shows in the batches."""
    if collator is default_data_collator or type(collator) is DataCollatorWithPadding:
        return
    if collator is not getattr(loader, "collate_fn", None):
        warnings.warn(
            f"data_collator is not used: {loader!r} makes its own batches. To train on this collator's, have the code "
            "that builds the data return DataLoader(dataset, collate_fn=collator, ...). Then leave data_collator out.",
            stacklevel=1,
        )


def check_padding(collator: Any, batch: Mapping[str, Any]) -> bool:
    """Warns if the tokenizer would have padded otherwise. Returns whether there is no need to look at more batches."""
    tokenizer, ids, mask = getattr(collator, "tokenizer", None), batch.get("input_ids"), batch.get("attention_mask")
    if tokenizer is None or not torch.is_tensor(ids) or not torch.is_tensor(mask) or ids.shape != mask.shape:
        return True
    if not len(padding := ids[mask == 0]):
        return False
    found = int(padding[0]), "right" if mask[..., 0].all() else "left"
    if found != (wanted := (tokenizer.pad_token_id, tokenizer.padding_side)):
        warnings.warn(
            "The server pads with the id {} on the {}, and the trainer's tokenizer with {} on the {}. Some models find "
            "the padding by that. Serve DataLoader(dataset, collate_fn=DataCollatorWithPadding(tokenizer), ...), or "
            "give a served file --tokenizer.".format(*found, *wanted),
            stacklevel=1,
        )
    return True
