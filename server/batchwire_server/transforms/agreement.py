"""What the parts of a mix must have in common to share a batch."""

import logging
import pickle
from collections.abc import Callable, Mapping
from operator import eq
from typing import Any, TypeVar

from batchwire.errors import SettingsError
from batchwire_server.pipeline.definition import Pipeline, is_streamed
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.transforms.first_look import first_look
from batchwire_server.transforms.holdout import Consecutive, Side
from batchwire_server.transforms.packed_rows import PackedRows
from batchwire_server.transforms.packed_streams import PackedIterable, PackedShards

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# Samples tried in each part for one that loads, to compare its fields with the other parts'.
_SAMPLES_TRIED = 8


def shared(
    values: Mapping[str, Value], what: str, advice: str, same: Callable[[Value, Value], bool] = eq
) -> Value | None:
    """The value that all these parts have, or `None` if there are no parts."""
    if not values:
        return None
    (first_name, first), *others = values.items()
    for name, value in others:
        if not same(first, value):
            raise SettingsError(
                f"The parts of a mix must have the same {what}, but {first_name!r} has {first!r} "
                f"and {name!r} has {value!r}. {advice}"
            )
    return first


def check_samples(pipelines: Mapping[str, Pipeline]) -> None:
    samples = {}
    for name, pipeline in pipelines.items():
        if (at_hand := first_look(name, pipeline) if is_streamed(pipeline.dataset) else pipeline) is None:
            continue
        for index in range(min(_SAMPLES_TRIED, len(at_hand.dataset))):
            if (sample := next(iter(Fetcher(name, at_hand).fetch([index]).samples), None)) is not None:
                samples[name] = sample
                break
    shared({name: _fields(sample) for name, sample in samples.items()}, "fields", "Make their samples alike.")
    row_lengths = {name: length for name, part in pipelines.items() if (length := _row_length(part.dataset))}
    shared(row_lengths, "row length", "Pack them to one length.")

    # Parts with different tokenizers look alike in every other way, and would train a model on noise.
    decoders = {name: pipeline.decode for name, pipeline in pipelines.items() if pipeline.decode is not None}
    tokenized = [samples[name] for name in decoders if isinstance(samples.get(name), Mapping)]
    ids = [int(token) for sample in tokenized for token in sample.get("input_ids", ())[:4]]
    readings = {name: _reading(decode, ids) for name, decode in decoders.items()}
    shared(readings, f"tokens for the ids {ids}", "Give them one tokenizer.")


def _row_length(dataset: Any) -> int | None:
    if isinstance(dataset, PackedShards | PackedIterable):
        return dataset.packer.row_length
    dataset = dataset.dataset if isinstance(dataset, Side) else dataset
    return dataset.row_length if isinstance(dataset, PackedRows | Consecutive) else None


def _reading(decode: Callable[[list[int]], list[str]], ids: list[int]) -> list[str] | str:
    try:
        return decode(ids)
    except (LookupError, ValueError, OverflowError):
        return "no such tokens"


def _fields(sample: Any) -> Any:
    """What must agree for samples to share a batch: names or positions, and whether each is a sequence."""
    if isinstance(sample, Mapping):
        return {key: _fields(value) for key, value in sample.items()}
    if isinstance(sample, tuple):
        return tuple(map(_fields, sample))
    is_sequence = isinstance(sample, list) or getattr(sample, "ndim", 0) > 0
    return "text" if isinstance(sample, str) else "sequence" if is_sequence else "value"


def same_collate(first: Any, second: Any) -> bool:
    """Two objects that were built alike are one collate, even if their class does not define equality."""
    if first == second:
        return True
    try:
        return pickle.dumps(first) == pickle.dumps(second)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False


def shared_label_names(pipelines: Mapping[str, Pipeline]) -> list[str] | None:
    named = {name: pipeline.label_names for name, pipeline in pipelines.items() if pipeline.label_names is not None}
    given = {name: names for name, names in named.items() if names is not pipelines[name].folder_names}
    agreed = _agreed_names(given)
    try:
        return _agreed_names(named)
    except SettingsError as error:
        # No refusal, since folders of unrelated classes are rightly mixed where the labels go unused.
        logger.warning("One label stands for different classes in this mix. %s", error)
        return agreed


def _agreed_names(named: Mapping[str, list[str]]) -> list[str] | None:
    advice = "Give them one list of names, with labels_from or label_names."
    shared({name: len(names) for name, names in named.items()}, "number of labels", advice)
    for label, names in enumerate(zip(*named.values(), strict=True)):
        shared(dict(zip(named, names, strict=True)), f"name for label {label}", advice)
    return next(iter(named.values()), None)
