"""The pipeline that draws from several others by weight."""

import copy
import json
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from numbers import Integral, Real
from typing import Any

import numpy as np

from batchwire.errors import SettingsError
from batchwire.wire.settings import MAX_COUNT
from batchwire_server.pipeline.definition import Pipeline, is_streamed
from batchwire_server.pipeline.exposure import shared_attributes
from batchwire_server.pipeline.fetcher import Fetcher, get_items
from batchwire_server.pipeline.streams.indexed import Indexed
from batchwire_server.pipeline.streams.mixed import MixedStream
from batchwire_server.pipeline.streams.sharded import Sharded
from batchwire_server.pipeline.transformed import untransformed
from batchwire_server.sampling.keys import derive_key, digest
from batchwire_server.sampling.streams.facts import Schedule
from batchwire_server.transforms.agreement import check_samples, same_collate, shared, shared_label_names
from batchwire_server.transforms.defaults import inherit_defaults


class Mixture:
    """Several datasets end to end, with their weights.

    Index `i` is sample `i` of the parts joined in order. The weights act through the order of draws alone.
    """

    def __init__(self, parts: Sequence[Any], weights: Sequence[float], epoch_size: int | None = None) -> None:
        self.parts = list(parts)
        self.sizes: list[int] = [len(part) for part in self.parts]
        self.weights: list[float] = [float(weight) for weight in weights]
        self.epoch_size: int = sum(self.sizes) if epoch_size is None else int(epoch_size)
        self.names = [str(number) for number in range(len(self.parts))]
        self.changes: Schedule = ()  # The later weights.
        self.fingerprints: list[str | None] = [None] * len(self.parts)  # Those that the parts were given.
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
    schedule: Mapping[int, Mapping[str, float]] | None = None,
) -> Pipeline:
    """A pipeline that draws from `parts` in proportion to `weights`.

    Args:
        parts: Pipelines, `DataLoader`s or datasets, by name. They must share fields, label ids and one collate.
            The first loader's settings are kept. A bare dataset takes its collate and `on_error` from the others.
        weights: Each part's share of the draws, in any unit. A part of weight 0 is never drawn.
        epoch_size: Draws in an epoch. Defaults to the sum of the parts' sizes. A mix with a streamed part has no end.
        collate_fn: Replaces the parts' own.
        schedule: `{draw: weights}`: the weights from that draw of the run on, counted over all ranks and epochs.
    """
    if not isinstance(parts, Mapping) or not isinstance(weights, Mapping) or not parts:
        raise SettingsError('mix takes parts and weights by name, as in mix({"a": a, "b": b}, {"a": 3, "b": 1}).')
    entries = _schedule(parts, weights, {} if schedule is None else schedule)
    if epoch_size is not None and (not isinstance(epoch_size, Integral) or epoch_size < 1):
        raise SettingsError(f"epoch_size must be a whole number of at least 1, not {epoch_size!r}.")
    pipelines = {name: part if isinstance(part, Pipeline) else Pipeline(part) for name, part in parts.items()}
    for number, (name, pipeline) in enumerate(pipelines.items()):
        _check_part(name, pipeline.dataset, any(shares[number] for _, shares in entries), epoch_size)
    check_samples(pipelines)

    configured = {name: pipeline for name, pipeline in pipelines.items() if pipeline.dataset is not parts[name]}
    if collate_fn is None:
        collates = {name: pipeline.collate_fn for name, pipeline in (configured or pipelines).items()}
        collate_fn = shared(collates, "collate", "Give them the same one, or pass collate_fn to mix.", same_collate)
    policies = {name: pipeline.on_error for name, pipeline in configured.items()}
    hooks = [pipeline.reseed for pipeline in pipelines.values() if pipeline.reseed is not None]
    common = {
        "collate_fn": collate_fn,
        "label_names": shared_label_names(pipelines),
        "on_error": shared(policies, "on_error", "Set it alike on all of them.") or "raise",
        "reseed": partial(_reseed_all, hooks) if hooks else None,
        "decode": next((pipeline.decode for pipeline in pipelines.values() if pipeline.decode is not None), None),
    }
    if any(is_streamed(pipeline.dataset) for pipeline in pipelines.values()):
        result = _streamed_mix(pipelines, entries, common)
    else:
        result = _indexed_mix(pipelines, entries, epoch_size, common)
    result.attributes = shared_attributes(pipelines.values())
    return inherit_defaults(result, {repr(name): part for name, part in pipelines.items()})


def _indexed_mix(
    pipelines: Mapping[str, Pipeline], schedule: Schedule, epoch_size: int | None, common: dict[str, Any]
) -> Pipeline:
    dataset = Mixture([part.dataset for part in pipelines.values()], schedule[0][1], epoch_size)
    dataset.names, dataset.changes = list(map(str, pipelines)), schedule[1:]
    dataset.fingerprints = [part.fingerprint for part in pipelines.values()]
    result = Pipeline(
        dataset,
        lengths=_joined(pipelines, "lengths"),
        labels=_joined(pipelines, "labels"),
        fingerprint=given_fingerprint(dataset.fingerprints, dataset.sizes, dataset.weights, dataset.epoch_size),
        **common,
    )
    if any(part.fingerprinted_labels is None for part in pipelines.values()):
        result.folder_labels = result.labels
    return result


def _streamed_mix(pipelines: Mapping[str, Pipeline], schedule: Schedule, common: dict[str, Any]) -> Pipeline:
    functions = {name: part.lengths for name, part in pipelines.items() if callable(part.lengths)}
    lengths = shared(functions, "function for lengths", "With a streamed part, give all the same one.", same_collate)
    parts = {str(name): copy.copy(pipeline) for name, pipeline in pipelines.items()}
    for part in parts.values():
        part.collate_fn, part.on_error, part.lengths = common["collate_fn"], common["on_error"], lengths
        if not is_streamed(part.dataset):
            part.dataset, part.labels, part.folder_labels, part.samplers = Indexed(part.dataset), None, None, {}
    given = [part.fingerprint for part in parts.values()]
    fingerprint = None if None in given else digest(b"mix", json.dumps([list(parts), given, schedule]).encode())
    return Pipeline(MixedStream(parts, schedule), lengths=lengths, fingerprint=fingerprint, **common)


def _schedule(parts: Mapping[str, Any], weights: Mapping[str, float], later: Any) -> Schedule:
    if not isinstance(later, Mapping):
        raise SettingsError('schedule gives weights by draw, as in {100_000: {"a": 1, "b": 3}}.')
    entries = {0: _weights(parts, weights, "")}
    for draw, values in later.items():
        if not isinstance(draw, Integral) or not 0 <= int(draw) <= MAX_COUNT or not isinstance(values, Mapping):
            raise SettingsError(
                f'schedule gives weights by draw, as in {{100_000: {{"a": 1, "b": 3}}}}, not {draw!r}: {values!r:.80}.'
            )
        entries[int(draw)] = _weights(parts, values, f" from draw {int(draw):,}")
    return tuple(sorted(entries.items()))


def _weights(parts: Mapping[str, Any], weights: Mapping[str, float], when: str) -> tuple[float, ...]:
    if parts.keys() != weights.keys():
        raise SettingsError(
            f"The parts are {list(parts)}, but the weights{when} name {list(weights)}. Give one weight each."
        )
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise SettingsError(f"The weight of {name!r}{when} must be a finite number of 0 or more, not {weight!r}.")
    if not any(weights.values()):
        raise SettingsError(f"Every weight{when} is 0. Give at least one part a weight above that.")
    return tuple(float(weights[name]) for name in parts)


def _check_part(name: str, dataset: Any, is_drawn: bool, epoch_size: int | None) -> None:
    if isinstance(untransformed(dataset), Mixture | MixedStream):
        raise SettingsError(f"Part {name!r} is itself a mix, whose weights would be lost. List its parts here.")
    if is_streamed(dataset) and epoch_size is not None:
        raise SettingsError(
            f"Part {name!r} is streamed, so the mix has no end and takes no epoch_size. "
            "Give the trainer's RemoteLoader steps_per_epoch instead."
        )
    if isinstance(dataset, Sharded):
        is_empty = not any(shard.size for shard in dataset.shards)
    else:
        is_empty = not is_streamed(dataset) and not len(dataset)
    if is_drawn and is_empty:
        raise SettingsError(f"Part {name!r} has no samples. Remove it, or give it the weight 0.")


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


def given_fingerprint(given: list[str | None], sizes: list[int], weights: list[float], epoch_size: int) -> str | None:
    """That of a mix whose parts were all given one."""
    return None if None in given else digest(b"mix", json.dumps([given, sizes, weights, epoch_size]).encode())
