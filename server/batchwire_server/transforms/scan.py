"""One pass over a dataset while a pipeline is being built, for facts that packing and mixing need up front."""

import logging
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress import track

from batchwire_server.pipeline.fetcher import Fetcher

logger = logging.getLogger(__name__)

# Samples read at once: enough for a batched tokenizer to pay off, and few enough to hold whatever their size.
_CHUNK = 256


def scan(fetcher: Fetcher, measure: Callable[[Any, int], Any], description: str) -> list[Any]:
    """`measure(sample, index)` for every sample, with a progress bar. A sample that `on_error` skips counts as 0."""
    size, console = len(fetcher.dataset), Console(stderr=True)
    values, bad = [0] * size, []
    starts = range(0, size, _CHUNK)
    for start in track(starts, description, console=console, transient=True, disable=not console.is_terminal):
        samples, indices, skipped = fetcher.fetch(list(range(start, min(start + _CHUNK, size))))
        bad += [index for index, _ in skipped]
        for index, sample in zip(indices, samples, strict=True):
            values[index] = measure(sample, index)
    if bad:
        logger.warning("%s: skipped %d samples that failed to load, such as %s.", description, len(bad), bad[:5])
    return values
