"""The pipeline that draws from several others by weight."""

import json
import logging
import math
import pickle
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from numbers import Integral, Real
from operator import eq
from typing import Any, TypeVar

import numpy as np

from batchwire.errors import SettingsError
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.exposure import shared_attributes
from batchwire_server.pipeline.fetcher import Fetcher, get_items
from batchwire_server.sampling.keys import derive_key, digest
from batchwire_server.transforms.defaults import inherit_defaults
from batchwire_server.transforms.packed_rows import PackedRows

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# Samples tried in each part for one that loads, to compare its fields with the other parts'.
_SAMPLES_TRIED = 8


class Mixture:
    """Several datasets end to end, with their weights.

    Index `i` is sample `i` of the parts joined in order. The weights act through the order of draws alone.
    """

    def __init__(self, parts: Sequence[Any], weights: Sequence[float], epoch_size: int | None = None) -> None:
        self.parts = list(parts)
        self.sizes: list[int] = [len(part) for part in self.parts]
        self.weights: list[float] = [float(weight) for weight in weights]
        self.epoch_size: int = sum(self.sizes) if epoch_size is None else int(epoch_size)
        self._starts = [0, *accumulate(self.sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        part, inner = self._locate(index)
        return self.parts[part][inner]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        located = [self._locate(index) for index in indices]
        wanted: dict[int, list[int]] = {}
        for part, inner in located:
            wanted.setdefault(part, []).append(inner)
        samples = {part: iter(get_items(self.parts[part], inners)) for part, inners in wanted.items()}
        return [next(samples[part]) for part, _ in located]

    def _locate(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return part, index - self._starts[part]


def mix(
    parts: Mapping[str, Any],
    weights: Mapping[str, float],
    *,
    epoch_size: int | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
) -> Pipeline:
    """A pipeline that draws from `parts` in proportion to `weights`.

    Args:
        parts: Pipelines, `DataLoader`s or datasets, by name. They must share fields, label ids and one collate.
            The first loader's settings are kept. A bare dataset takes its collate and `on_error` from the others.
        weights: Each part's share of the draws, in any unit. A part of weight 0 is never drawn.
        epoch_size: Draws in an epoch. Defaults to the sum of the parts' sizes.
        collate_fn: Replaces the parts' own.
    """
    _check_settings(parts, weights, epoch_size)
    pipelines = {name: part if isinstance(part, Pipeline) else Pipeline(part) for name, part in parts.items()}
    for name, pipeline in pipelines.items():
        if isinstance(pipeline.dataset, Mixture):
            raise SettingsError(f"Part {name!r} is itself a mix, whose weights would be lost. List its parts here.")
        if weights[name] and not len(pipeline.dataset):
            raise SettingsError(f"Part {name!r} has no samples. Remove it, or give it the weight 0.")
    _check_samples(pipelines)

    configured = {name: pipeline for name, pipeline in pipelines.items() if pipeline.dataset is not parts[name]}
    if collate_fn is None:
        collates = {name: pipeline.collate_fn for name, pipeline in (configured or pipelines).items()}
        collate_fn = _shared(collates, "collate", "Give them the same one, or pass collate_fn to mix.", _same_collate)
    policies = {name: pipeline.on_error for name, pipeline in configured.items()}
    dataset = Mixture([part.dataset for part in pipelines.values()], [weights[name] for name in parts], epoch_size)
    hooks = [pipeline.reseed for pipeline in pipelines.values() if pipeline.reseed is not None]
    result = Pipeline(
        dataset,
        collate_fn=collate_fn,
        lengths=_joined(pipelines, "lengths"),
        labels=_joined(pipelines, "labels"),
        label_names=_label_names(pipelines),
        on_error=_shared(policies, "on_error", "Set it alike on all of them.") or "raise",
        reseed=partial(_reseed_all, hooks) if hooks else None,
        fingerprint=_fingerprint(pipelines, dataset),
        decode=next((pipeline.decode for pipeline in pipelines.values() if pipeline.decode is not None), None),
    )
    if any(part.fingerprinted_labels is None for part in pipelines.values()):
        result.folder_labels = result.labels
    result.attributes = shared_attributes(pipelines.values())
    return inherit_defaults(result, {repr(name): part for name, part in pipelines.items()})


def _check_settings(parts: Mapping[str, Any], weights: Mapping[str, float], epoch_size: int | None) -> None:
    if not isinstance(parts, Mapping) or not isinstance(weights, Mapping) or not parts:
        raise SettingsError('mix takes parts and weights by name, as in mix({"a": a, "b": b}, {"a": 3, "b": 1}).')
    if parts.keys() != weights.keys():
        raise SettingsError(f"The parts are {list(parts)}, but the weights name {list(weights)}. Give one weight each.")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise SettingsError(f"The weight of {name!r} must be a finite number of 0 or more, not {weight!r}.")
    if not any(weights.values()):
        raise SettingsError("Every weight is 0. Give at least one part a weight above that.")
    if epoch_size is not None and (not isinstance(epoch_size, Integral) or epoch_size < 1):
        raise SettingsError(f"epoch_size must be a whole number of at least 1, not {epoch_size!r}.")


def _shared(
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


def _check_samples(pipelines: Mapping[str, Pipeline]) -> None:
    samples = {}
    for name, pipeline in pipelines.items():
        for index in range(min(_SAMPLES_TRIED, len(pipeline.dataset))):
            if (sample := next(iter(Fetcher(name, pipeline).fetch([index]).samples), None)) is not None:
                samples[name] = sample
                break
    _shared({name: _fields(sample) for name, sample in samples.items()}, "fields", "Make their samples alike.")
    row_lengths = {name: p.dataset.row_length for name, p in pipelines.items() if isinstance(p.dataset, PackedRows)}
    _shared(row_lengths, "row length", "Pack them to one length.")

    # Parts with different tokenizers look alike in every other way, and would train a model on noise.
    decoders = {name: pipeline.decode for name, pipeline in pipelines.items() if pipeline.decode is not None}
    tokenized = [samples[name] for name in decoders if isinstance(samples.get(name), Mapping)]
    ids = [int(token) for sample in tokenized for token in sample.get("input_ids", ())[:4]]
    readings = {name: _reading(decode, ids) for name, decode in decoders.items()}
    _shared(readings, f"tokens for the ids {ids}", "Give them one tokenizer.")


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


def _same_collate(first: Any, second: Any) -> bool:
    """Two objects that were built alike are one collate, even if their class does not define equality."""
    if first == second:
        return True
    try:
        return pickle.dumps(first) == pickle.dumps(second)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False


def _label_names(pipelines: Mapping[str, Pipeline]) -> list[str] | None:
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
    _shared({name: len(names) for name, names in named.items()}, "number of labels", advice)
    for label, names in enumerate(zip(*named.values(), strict=True)):
        _shared(dict(zip(named, names, strict=True)), f"name for label {label}", advice)
    return next(iter(named.values()), None)


def _joined(pipelines: Mapping[str, Pipeline], fact: str) -> Any:
    """The parts' `lengths` or `labels` as one, if every part has them."""
    given = [getattr(pipeline, fact) for pipeline in pipelines.values()]
    if any(values is None for values in given):
        return None
    if all(callable(values) and values is given[0] for values in given):
        return given[0]
    return np.concatenate([_values(name, part, fact) for name, part in pipelines.items() if len(part.dataset)])


def _values(name: str, part: Pipeline, fact: str) -> Any:
    # A joined function could not tell which part a sample came from, so its values are worked out now.
    if callable(given := getattr(part, fact)):
        return Fetcher(name, part).scan(lambda sample, _: given(sample), f"Finding the {fact} of {name}")
    return np.asarray(given)


def _reseed_all(hooks: list[Callable[[int], object]], seed: int) -> None:
    # One seed for all would give every part the same noise. 32 bits suit any generator, NumPy's legacy one included.
    for number, hook in enumerate(hooks):
        hook(derive_key("mix-reseed", seed, number) >> 32)


def _fingerprint(pipelines: Mapping[str, Pipeline], dataset: Mixture) -> str | None:
    fingerprints = [pipeline.fingerprint for pipeline in pipelines.values()]
    if None in fingerprints:
        return None
    return digest(b"mix", json.dumps([fingerprints, dataset.sizes, dataset.weights, dataset.epoch_size]).encode())
