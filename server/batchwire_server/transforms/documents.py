"""A sample as a document to pack: its tokens, and the labels that say which of them the loss covers."""

import logging
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import IGNORED_LABEL

logger = logging.getLogger(__name__)

Integers = NDArray[np.int64]

LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask")
_HARMLESS = ("attention_mask", "special_tokens_mask", "position_ids")  # A packed row does without, or has its own.
_LOSS_WORDS = ("mask", "weight", "loss")
_ADVICE = f"Give packing a dict of input_ids and labels, with {IGNORED_LABEL} on each token that the loss leaves out."


def read_document(sample: Any, index: int, unused: Collection[str] = ()) -> tuple[Integers, Integers]:
    """A sample's tokens, and its labels: its own if it has one per token, else the tokens again, less what it masks."""
    fields: dict[Any, Any] = {}
    if isinstance(sample, Mapping):
        if "input_ids" not in sample:
            raise SettingsError(f"Packing needs input_ids, but sample {index} has the fields {list(sample)}.")
        if sample.get("attention_mask") is not None and not np.asarray(sample["attention_mask"]).all():
            raise SettingsError(f"Sample {index} is already padded. Tokenize without padding before packing.")
        fields = {name: value for name, value in sample.items() if name not in _HARMLESS and name not in unused}
        sample = fields.pop("input_ids")
    elif isinstance(sample, tuple) and sample and np.ndim(sample[0]) > 0:
        sample, fields = (
            sample[0],
            dict(zip(getattr(sample, "_fields", range(len(sample)))[1:], sample[1:], strict=True)),
        )
    tokens = np.asarray(sample)
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
        raise SettingsError(
            f"Packing needs a sequence of token ids, but sample {index} is a {type(sample).__name__} of shape "
            f"{tokens.shape} and type {tokens.dtype}. Tokenize in the dataset, not in collate_fn."
        )
    labels = _own_labels(fields.pop("labels", None), tokens, index)
    for name, value in fields.items():
        if value is not None and (kept := _kept(name, value, tokens, index)) is not None:
            labels = np.where(kept, labels.astype(np.int64), IGNORED_LABEL)
    return tokens, labels


def _own_labels(given: Any, tokens: Integers, index: int) -> Integers:
    if given is None or (labels := np.asarray(given)).ndim == 0:
        return tokens
    if labels.shape != tokens.shape or (labels.dtype.kind not in "iu" and labels.size):
        raise SettingsError(
            f"Sample {index} has {len(tokens)} tokens, but labels of shape {labels.shape} and type {labels.dtype}. "
            "For packing give one integer label per token, or none."
        )
    return labels


def _kept(name: str | int, value: Any, tokens: Integers, index: int) -> Any:
    """The tokens that this field keeps in the loss, or `None` where it says nothing of that."""
    values = _per_token(value, len(tokens))
    is_binary = values is not None and bool(((values == 0) | (values == 1)).all())
    if name in LOSS_MASKS:
        if values is None or not is_binary:
            raise SettingsError(
                f"The {name} of sample {index} must hold a 0 or a 1 for each of its {len(tokens)} tokens."
            )
        return values != 0
    if values is None or len(tokens) < 2 or (values == 1).all():
        return None
    ignored = values == IGNORED_LABEL
    if (ignored | (values == tokens)).all():
        return ~ignored
    if (ignored[:-1] | (values[:-1] == tokens[1:])).all():  # Targets that are shifted already.
        return np.append(True, ~ignored[:-1])
    # A tuple's fields have no name to tell a mask by.
    if ignored.any() or (is_binary if isinstance(name, int) else any(word in name for word in _LOSS_WORDS)):
        raise SettingsError(
            f"The field {name!r} of sample {index} seems to mask or weigh its tokens, and packing would drop it. "
            f"{_ADVICE} If it does neither, remove it."
        )
    if name != "token_type_ids" or values.any():
        _warn_of_dropping(name)
    return None


def _per_token(value: Any, count: int) -> Any:
    """A field as an array, if it holds one number a token."""
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__") or not getattr(value, "ndim", 1):
        return None
    try:
        values = np.asarray(value) if len(value) == count else None
    except (ValueError, TypeError):
        return None
    return values if values is not None and values.ndim == 1 and values.dtype.kind in "biuf" else None


@cache
def _warn_of_dropping(name: str | int) -> None:
    logger.warning("Packing drops the field %r, which has a value for each token. %s", name, _ADVICE)
