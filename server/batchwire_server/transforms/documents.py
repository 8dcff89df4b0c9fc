"""A sample as a document to pack: its tokens, and the labels that say which of them the loss covers."""

import logging
import re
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
_PADDING_WORDS = ("pad", "attention", "attn", "token_type")
_BOUNDARY = re.compile(
    r"(prompt|prefix|source|src|context|question|query|instruction|answer|response|completion|assistant|loss)"
    r"_?(ids_|tokens?_)?(len|start|begin|end|offset|pos|span|range|size|count)|(^|_)(n|num|len)_(prompt|prefix)"
)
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
    values = _row_of_numbers(value)
    if name in LOSS_MASKS:
        if values is None or len(values) != len(tokens) or not _is_binary(values):
            raise SettingsError(
                f"The {name} of sample {index} must hold a 0 or a 1 for each of its {len(tokens)} tokens."
            )
        return values != 0
    warn_of_boundary(name)
    if values is None or len(tokens) < 2 or (values == 1).all():
        return None
    ignored = values == IGNORED_LABEL
    if len(values) == len(tokens):
        if (ignored | (values == tokens)).all():
            return ~ignored
        if (ignored[:-1] | (values[:-1] == tokens[1:])).all():  # Targets that are shifted already.
            return np.append(True, ~ignored[:-1])
    is_per_token = len(values) > 1 and abs(len(values) - len(tokens)) <= 1
    if (ignored.any() and values.dtype.kind == "i") or (is_per_token and _seems_to_mask(name, values, tokens)):
        raise SettingsError(
            f"The field {name!r} of sample {index} seems to mask or weigh its tokens, and packing would drop it. "
            f"{_ADVICE} If it does neither, remove it."
        )
    if len(values) == len(tokens) and (values.any() or not any(word in str(name) for word in _PADDING_WORDS)):
        _warn_of_dropping(name)
    return None


def _seems_to_mask(name: str | int, values: Any, tokens: Integers) -> bool:
    if not values.any():  # As token types are, and marks of padding. A mask of the loss differs in another sample.
        return False
    if (values == IGNORED_LABEL).any():
        return True
    # A tuple's fields have no name to tell a mask by.
    if _is_binary(values) if isinstance(name, int) else any(word in name for word in _LOSS_WORDS):
        return True
    if isinstance(name, str) and "label" not in name and "target" not in name:
        return False
    pairs = lined_up(values, tokens)
    return any(len(np.unique(one[one != ids])) == 1 and np.count_nonzero(one == ids) > 1 for one, ids in pairs)


def lined_up(values: Any, tokens: Any) -> tuple[tuple[Any, Any], ...]:
    """A field beside the tokens that it would repeat as labels: unshifted, and shifted by one."""
    counts = [min(len(values), len(tokens) - shift) for shift in (0, 1)]
    return tuple((values[:count], tokens[shift : shift + count]) for shift, count in enumerate(counts))


def _is_binary(values: Any) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _row_of_numbers(value: Any) -> Any:
    """A field as an array of one dimension, if it has no more that count. A tokenizer's tensors are `(1, n)`."""
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__") or not getattr(value, "ndim", 1):
        return None
    try:
        values = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return values.ravel() if values.size in values.shape and values.dtype.kind in "biuf" else None


@cache
def warn_of_boundary(name: str | int) -> None:
    """Of a field such as `prompt_len`, by which a training loop may mask the prompt."""
    if _BOUNDARY.search(str(name)):
        logger.warning(
            "Packing drops the field %r, which seems to say where a prompt ends, so the prompt is trained on. %s",
            name,
            _ADVICE,
        )


@cache
def _warn_of_dropping(name: str | int) -> None:
    logger.warning("Packing drops the field %r, which has a value for each token. %s", name, _ADVICE)
