"""A dataset's label balance and lengths, at a cost that does not grow with its size."""

import asyncio
import json
import math
import time
from itertools import count
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from batchwire.errors import DataError, SettingsError
from batchwire_server.api.models import printable
from batchwire_server.ipc.jobs import NO_LABELS, CountLabels, Description, NameLength
from batchwire_server.sampling.keys import Indices
from batchwire_server.sessions.planning.planner import Planner

_MOST_GIVEN = 1_000_000  # Samples whose label or length is read, where these are given.
_MOST_TRIED = 16  # Samples that are tried, for one that shows what a length is.
_MOST_LOADED = 2_000  # Samples that are loaded to be measured.
# They are loaded in rounds of (start, stride), each spread over the data and no larger than all those before it.
_ROUNDS = [(0, 81), (27, 81), (54, 81), (9, 27), (18, 27), (3, 9), (6, 9), (1, 3), (2, 3)]
_MEASURING_SECONDS = 2  # No round starts later, so slow samples do not tie up workers. The next request goes on.
_LABEL_FIELDS = ("labels", "label", "ner_tags", "tags", "target", "targets")
_MOST_BINS = 40


class ClassCount(BaseModel):
    """The number of samples in one class."""

    name: Annotated[str, BeforeValidator(printable)]
    count: int


class LabelStats(BaseModel):
    """The balance of a dataset's classes."""

    counted: int = Field(description="Samples counted. Fewer than the dataset has means a sample, evenly spread.")
    field: str | None = Field(description="The samples' field that was read. None for the pipeline's `labels`.")
    kind: Literal["class", "multi", "token", "list"] = Field(
        description="A sample has one class, a 0 or 1 for each class, a class for each token, or a list of classes."
    )
    classes: int
    total: int = Field(description="The sum of all classes' counts.")
    empty: int = Field(description="Classes with a count of 0.")
    ignored: int = Field(0, description="Labels of -100 in sequences, which are in no class.")
    counts: list[ClassCount] = Field(description="The largest class first; at most 1,000.")
    rarest: list[ClassCount] = Field(description="The last 1,000 of the classes that follow those.")


class ValueStats(BaseModel):
    """The distribution of labels that are numbers."""

    counted: int = Field(description="Samples counted. Fewer than the dataset has means a sample, evenly spread.")
    field: str | None = Field(description="The samples' field that was read. None for the pipeline's `labels`.")
    total: int = Field(description="The numbers in those samples.")
    not_finite: int
    min: float
    median: float
    max: float
    counts: list[int] = Field(description="Of equal bins from `min` to `max`.")


class Bin(BaseModel):
    """One bar of a histogram."""

    low: int
    high: int = Field(description="Included.")
    count: int


class LengthStats(BaseModel):
    """The distribution of a dataset's lengths."""

    counted: int = Field(description="Samples counted. Fewer than the dataset has means a sample, evenly spread.")
    min: int
    median: int
    p95: int
    max: int
    mean: float
    bins: list[Bin]
    field: str | None = Field(default=None, description="What was measured, unless the pipeline has `lengths`.")
    guess: bool = Field(default=False, description="Whether that is only the first sequence in a sample.")


class DatasetStats(BaseModel):
    """A dataset's label balance and lengths."""

    labels: LabelStats | None = None
    values: ValueStats | None = Field(default=None, description="In place of `labels`, where those are numbers.")
    lengths: LengthStats | None = None
    missing: dict[str, str] = Field(default={}, description="Why `labels` or `lengths` is null.")


async def dataset_stats(planner: Planner, dataset: Description) -> DatasetStats:
    stats = DatasetStats()
    for part, work in (("labels", _labels), ("lengths", _lengths)):
        try:
            if dataset.stream is not None:
                raise SettingsError("The dataset is streamed, so its samples are known only as they are read.")
            if not dataset.defaults.size:
                raise SettingsError("The dataset is empty.")
            found = await work(planner, dataset)
            setattr(stats, "values" if isinstance(found, ValueStats) else part, found)
        except (SettingsError, DataError) as error:
            stats.missing[part] = printable(str(error))
    if stats.values is not None:
        stats.missing["labels"] = "The labels are numbers, which `values` describes."
    return stats


def _spread(size: int, most: int) -> range:
    """The stride is a prime, and not a small one, so that data which cycles through its classes shows them all."""
    if size <= most:
        return range(size)
    strides = count(max(11, -(-size // most)))
    return range(0, size, next(n for n in strides if all(n % factor for factor in range(2, math.isqrt(n) + 1))))


async def _labels(planner: Planner, dataset: Description) -> LabelStats | ValueStats:
    """Those that the pipeline has for each index, or else those in a field with a label's name."""
    field = None
    if "balanced" not in dataset.defaults.samplers:
        field = next((name for name in _LABEL_FIELDS if name in dataset.fields), None)
        if field is None:
            raise SettingsError(NO_LABELS)
    found = json.loads(
        await planner.count_labels(CountLabels(dataset.name, _spread(dataset.defaults.size, _MOST_GIVEN), field))
    )
    return LabelStats(**found["labels"]) if "labels" in found else ValueStats(**found["values"])


async def _lengths(planner: Planner, dataset: Description) -> LengthStats:
    if dataset.has_lengths:
        lengths = await planner.lengths.some(dataset, _spread(dataset.defaults.size, _MOST_GIVEN))
        return await asyncio.to_thread(_histogram, lengths)
    measured = await planner.name_length(NameLength(dataset.name, _spread(dataset.defaults.size, _MOST_TRIED)))
    stats = await asyncio.to_thread(_histogram, await _measure(planner, dataset))
    if measured.dimensions > 1 and stats.min == stats.max:
        raise SettingsError(
            f"The first dimension of field {measured.field} is always {stats.min:,}, so it is hardly a length. "
            "Give Pipeline(..., lengths=...) a function that measures one."
        )
    return stats.model_copy(update={"field": measured.field and printable(measured.field), "guess": measured.guess})


async def _measure(planner: Planner, dataset: Description) -> Indices:
    indices, deadline = _spread(dataset.defaults.size, _MOST_LOADED), time.monotonic() + _MEASURING_SECONDS
    parts = []
    for start, stride in _ROUNDS:
        parts.append(await planner.lengths.some(dataset, indices[start::stride]))
        if time.monotonic() > deadline:
            break
    lengths = np.concatenate(parts)
    if dataset.on_error == "skip":  # A sample that was skipped has been given no length.
        lengths = lengths[lengths > 0]
    if not len(lengths):
        raise DataError("None of the samples that were tried could be loaded.")
    return lengths


def _histogram(lengths: Indices) -> LengthStats:
    low, median, p95, high = (int(value) for value in np.quantile(lengths, [0, 0.5, 0.95, 1], method="inverted_cdf"))
    width = (high - low) // _MOST_BINS + 1
    bins = [
        Bin(low=low + place * width, high=min(high, low + (place + 1) * width - 1), count=found)
        for place, found in enumerate(np.bincount((lengths - low) // width).tolist())
    ]
    return LengthStats(counted=len(lengths), min=low, median=median, p95=p95, max=high, mean=lengths.mean(), bins=bins)
