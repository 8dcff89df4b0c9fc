"""The batches of one loop, built from prefetched frames and moved to their device."""

import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from batchwire.delivery.devices import Delivery, Staged
from batchwire.stats import Meter
from batchwire.streams.prefetch import Prefetcher
from batchwire.wire.codec.decode import build_batch
from batchwire.wire.messages import Batch


@dataclass(slots=True)
class BatchInfo:
    """The place and the samples of the batch that was just yielded."""

    epoch: int
    step: int
    indices: list[int]  # Of the samples in it, in order.
    skipped: list[int]  # Of the bad samples that were left out of it.
    repeated: int  # How many of its samples are extra draws, there to keep the ranks in step.


def batches(source: Prefetcher, delivery: Delivery, meter: Meter, stop: int) -> Generator[tuple[Batch, Any]]:
    """Each batch with its message. The layout must already have been taken from `source`.

    Step `stop` is not taken ahead of time, so that a loop which ends there leaves it to the next.
    """
    ahead: tuple[Batch, Staged] | None = None
    while True:
        delivery.keep_pace()  # A wait for the GPU, which is not one for data.
        asked = meter.asked = time.perf_counter()
        if ahead:
            source.check_open()
        current = ahead or _stage_next(source, delivery)
        if current is None:
            meter.end_wait()
            return
        message, staged = current
        ahead = (
            _stage_next(source, delivery) if delivery.ahead and message.step + 1 != stop and source.ready() else None
        )
        batch = build_batch(message, delivery.claim(staged))
        meter.count(message, time.perf_counter() - asked)
        yield message, batch


def _stage_next(source: Prefetcher, delivery: Delivery) -> tuple[Batch, Staged] | None:
    message = source.get()
    return (message, delivery.stage(message)) if isinstance(message, Batch) else None
