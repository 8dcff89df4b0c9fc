"""One pass over a dataset while a pipeline is being built, for facts that packing and mixing need up front."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.progress import track

from batchwire.errors import DataError, SettingsError
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sources.simple import fetch

logger = logging.getLogger(__name__)

# Samples read at once: enough for a batched tokenizer to pay off, and few enough to hold whatever their size.
_CHUNK = 256


def scan(pipeline: Pipeline, measure: Callable[[Any, int], Any], description: str) -> list[Any]:
    """`measure(sample, index)` for every sample, with a progress bar. A sample that `on_error` skips counts as 0."""
    size = len(pipeline.dataset)
    console = Console(stderr=True)
    values = []
    skipped = []
    starts = range(0, size, _CHUNK)
    for start in track(starts, description, console=console, transient=True, disable=not console.is_terminal):
        indices = list(range(start, min(start + _CHUNK, size)))
        for index, sample in zip(indices, read_samples(pipeline, indices), strict=True):
            if sample is None and pipeline.on_error == "skip":
                skipped.append(index)
                values.append(0)
            else:
                values.append(measure(sample, index))
    if skipped:
        logger.warning(
            "%s: skipped %d samples that failed to load, such as %s.", description, len(skipped), skipped[:5]
        )
    return values


def read_samples(pipeline: Pipeline, indices: list[int]) -> list[Any]:
    """The samples at `indices`, with `None` for those that `on_error` skips."""
    # A failure is met again below, one sample at a time, where it can be given its index.
    with suppress(Exception):
        return fetch(pipeline.dataset, indices)
    samples = []
    for index in indices:
        try:
            samples.append(pipeline.dataset[index])
        except Exception as error:
            if pipeline.on_error == "skip":
                samples.append(None)
                continue
            kind = SettingsError if isinstance(error, SettingsError) else DataError
            raise kind(f"Sample {index} failed to load: {type(error).__name__}: {error}") from error
    return samples
