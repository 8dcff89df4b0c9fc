"""Statistics on where a training loop's time goes."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

from batchwire.wire.messages import Batch

_FED_SHARE = 0.05  # A loop that waits less than this share of its time is not held back by its data.

_ADVICE = {
    "trainer": "Data is ready when the loop asks for it. A faster loader would not help.",
    "workers": "The server cannot make batches fast enough. Give it more CPUs and --workers, make loading cheaper, "
    "or add replicas.",
    "network": "Batches wait on the server to be sent. Send fewer bytes (uint8 images, normalised on the device), "
    "or use a faster link or replicas.",
    "unknown": "The loop waits for data, and the server did not say why.",
}

Bottleneck = Literal["trainer", "workers", "network", "unknown"]


@dataclass(frozen=True)
class Stats:
    """Throughput and waiting time, over all of a loader's loops so far."""

    batches: int
    samples: int
    bytes: int  # On the wire.
    seconds: float  # Inside loops.
    waited_seconds: float  # Of those, inside the loader.
    reconnects: int
    bottleneck: Bottleneck

    @property
    def wait_share(self) -> float:
        return self._per_second(self.waited_seconds)

    @property
    def batches_per_second(self) -> float:
        return self._per_second(self.batches)

    @property
    def samples_per_second(self) -> float:
        return self._per_second(self.samples)

    @property
    def bytes_per_second(self) -> float:
        return self._per_second(self.bytes)

    @property
    def advice(self) -> str:
        return _ADVICE[self.bottleneck]

    def _per_second(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        return (
            f"{self.batches:,} batches in {self.seconds:.1f} s: {self.batches_per_second:,.0f} batches/s, "
            f"{self.samples_per_second:,.0f} samples/s, {self.bytes_per_second / 1e6:,.1f} MB/s\n"
            f"Waited for data for {self.waited_seconds:.2f} s ({self.wait_share:.1%} of the time)\n"
            f"Bottleneck: {self.bottleneck}. {self.advice}"
        )


@dataclass
class Meter:
    """The running counters behind `Stats`."""

    batches: int = 0
    samples: int = 0
    bytes: int = 0
    waited: float = 0.0
    reconnects: int = 0
    _seconds: float = 0.0
    _running: list[float] = field(default_factory=list)

    def start(self) -> float:
        self._running.append(now := time.perf_counter())
        return now

    def stop(self, started: float) -> None:
        self._running.remove(started)
        self._seconds += time.perf_counter() - started

    def count(self, batch: Batch, waited: float) -> None:
        self.batches += 1
        self.samples += len(batch.indices)
        self.bytes += batch.size
        self.waited += waited

    def read(self, sessions: list[dict[str, Any]]) -> Stats:
        """`sessions` are the servers' own accounts of this loader."""
        seconds = self._seconds + sum(time.perf_counter() - started for started in self._running)
        for_workers = sum(session["totals"]["workers_seconds"] for session in sessions)
        for_trainer = sum(session["totals"]["trainer_seconds"] for session in sessions)
        bottleneck: Bottleneck
        if self.waited <= _FED_SHARE * seconds:
            bottleneck = "trainer"
        elif not for_workers + for_trainer:
            bottleneck = "unknown"
        else:
            # Both ends waiting for each other means that the time goes between them.
            bottleneck = "workers" if for_workers >= for_trainer else "network"
        return Stats(self.batches, self.samples, self.bytes, seconds, self.waited, self.reconnects, bottleneck)
