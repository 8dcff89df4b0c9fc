"""A dataset's label balance and lengths, at a cost that does not grow with its size."""

import asyncio
import math
import time
from itertools import count

import numpy as np
from pydantic import BaseModel, Field

from batchwire.errors import DataError, SettingsError
from batchwire_server.api.models import printable
from batchwire_server.ipc.jobs import Description
from batchwire_server.sampling.keys import Indices
from batchwire_server.sessions.planning.planner import Planner

_MOST_GIVEN = 1_000_000  # Samples whose label or length is read, where these are given.
_MOST_LOADED = 2_000  # Samples that are loaded to be measured.
# They are loaded in rounds of (start, stride), each spread over the data and no larger than all those before it.
_ROUNDS = [(0, 81), (27, 81), (54, 81), (9, 27), (18, 27), (3, 9), (6, 9), (1, 3), (2, 3)]
_MEASURING_SECONDS = 2  # No round starts later, so slow samples do not tie up workers. The next request goes on.
_MOST_CLASSES = 1000
_MOST_BINS = 40


class ClassCount(BaseModel):
    """The number of samples in one class."""

    name: str
    count: int


class LabelStats(BaseModel):
    """The balance of a dataset's classes."""

    counted: int = Field(description="Samples counted. Fewer than the dataset has means a sample, evenly spread.")
    classes: int
    counts: list[ClassCount] = Field(description=f"The largest class first; at most {_MOST_CLASSES:,}.")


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


class DatasetStats(BaseModel):
    """A dataset's label balance and lengths."""

    labels: LabelStats | None = None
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
            setattr(stats, part, await work(planner, dataset))
        except (SettingsError, DataError) as error:
            stats.missing[part] = printable(str(error))
    return stats


def _spread(size: int, most: int) -> range:
    """The stride is a prime, and not a small one, so that data which cycles through its classes shows them all."""
    if size <= most:
        return range(size)
    strides = count(max(11, -(-size // most)))
    return range(0, size, next(n for n in strides if all(n % factor for factor in range(2, math.isqrt(n) + 1))))


async def _labels(planner: Planner, dataset: Description) -> LabelStats:
    if "balanced" not in dataset.defaults.samplers:
        raise SettingsError("No class labels are served. Give them with Pipeline(..., labels=...) or --label.")
    classes, codes = await planner.labels(dataset, _spread(dataset.defaults.size, _MOST_GIVEN))
    names = dict(enumerate(dataset.label_names or []))
    counts = dict(zip(classes, np.bincount(codes, minlength=len(classes)).tolist(), strict=True))
    if names.keys() >= counts.keys():
        counts = dict.fromkeys(names, 0) | counts  # A class with no sample is the worst imbalance.
    largest = (await asyncio.to_thread(sorted, counts.items(), key=lambda item: -item[1]))[:_MOST_CLASSES]
    listed = [ClassCount(name=printable(names.get(label, str(label))), count=found) for label, found in largest]
    return LabelStats(counted=len(codes), classes=len(counts), counts=listed)


async def _lengths(planner: Planner, dataset: Description) -> LengthStats:
    if dataset.has_lengths:
        lengths = await planner.lengths.some(dataset, _spread(dataset.defaults.size, _MOST_GIVEN))
    else:
        lengths = await _measure(planner, dataset)
    return await asyncio.to_thread(_histogram, lengths)


async def _measure(planner: Planner, dataset: Description) -> Indices:
    dimensions = {len(field["shape"]) for field in dataset.fields.values()}
    if 4 in dimensions and 2 not in dimensions:
        raise SettingsError("The samples are images, which have no length.")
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
