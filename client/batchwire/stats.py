"""Statistics on where a training loop's time goes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from batchwire.wire.messages import Batch

FED_SHARE = 0.05  # A loop that waits less than this share of its time is not held back by its data.

_ADVICE = {
    "trainer": "Data is ready when the loop asks for it. A faster loader would not help.",
    "workers": "The server cannot make batches fast enough. Give it more CPUs and --workers, make loading cheaper, "
    "or add replicas.",
    "network": "Batches wait on the server to be sent. Send fewer bytes, or use a faster link or replicas.",
    "unknown": "The loop waits for data, and the server did not say why.",
}
# By the names that a server gives to those which its dataset does not use.
_LEVERS = {
    "cache": "If loading a sample is the slow part, keep its result: leave the repeatable steps in the dataset, and "
    "serve Pipeline(dataset, transform=the_random_steps, cache=True).",
    "cache-samples": "Serve the folder with --cache-samples, so that only the first epoch decodes its images.",
    "random-resized-crop": "If crop and flip are all the augmentation, serve the folder itself with "
    "--random-resized-crop and --flip, which decodes less and sends uint8, and normalise on the device.",
}
_FEWER_BYTES = "sends floats that were made from 8-bit pixels as a byte each, losslessly."
_UNFIT = (
    "The palette encoding does not fit these batches, since a channel holds well over 256 distinct values, as after "
    "mixup, noise, or resizing or jitter on floats. Do such steps before ToTensor, or on the device."
)

Bottleneck = Literal["trainer", "workers", "network", "unknown"]


def find_bottleneck(waited: float, seconds: float, for_workers: float, for_trainer: float) -> Bottleneck:
    """From the loop's seconds of waiting and in all, and from how long the server waited for either side."""
    if waited <= FED_SHARE * seconds:
        return "trainer"
    if not for_workers + for_trainer:
        return "unknown"
    # Both ends waiting for each other means that the time goes between them.
    return "workers" if for_workers >= for_trainer else "network"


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
    palette_batches: int = 0  # Those that came in that encoding.
    levers: tuple[str, ...] = ()  # A sentence on each option that would help, and is not in use.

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
        return " ".join([_ADVICE[self.bottleneck], *self.levers])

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
    float_batches: int = 0  # With an array that is large enough for a palette.
    palette_batches: int = 0
    _seconds: float = 0.0
    _running: list[float] = field(default_factory=list)
    asked: float | None = field(default=None, init=False)  # When a wait began that is still going on.

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    @property
    def seconds(self) -> float:
        return self._seconds + sum(time.perf_counter() - started for started in self._running.copy())

    def end_wait(self) -> None:
        if (asked := self.asked) is not None:
            self.asked = None
            self.waited += time.perf_counter() - asked

    def start(self) -> float:
        self._running.append(now := time.perf_counter())
        return now

    def stop(self, started: float) -> None:
        self.end_wait()
        self._running.remove(started)
        self._seconds += time.perf_counter() - started

    def count(self, batch: Batch, waited: float) -> None:
        self.asked = None
        self.batches += 1
        self.samples += len(batch.indices)
        self.bytes += batch.size
        self.waited += waited
        if batch.transit is not None:
            self.float_batches += 1
            self.palette_batches += batch.transit.spared > 0

    def read(self, sessions: list[dict[str, Any]], palette: bool | None = None) -> Stats:
        """`sessions` are the servers' own accounts of this loader, and `palette` is its argument."""
        seconds = self.seconds
        for_workers = sum(session["totals"]["workers_seconds"] for session in sessions)
        for_trainer = sum(session["totals"]["trainer_seconds"] for session in sessions)
        bottleneck = find_bottleneck(self.waited, seconds, for_workers, for_trainer)
        counts = self.batches, self.samples, self.bytes, seconds, self.waited, self.reconnects
        return Stats(*counts, bottleneck, self.palette_batches, tuple(self._levers(bottleneck, sessions, palette)))

    def _levers(self, bottleneck: Bottleneck, sessions: list[dict[str, Any]], palette: bool | None) -> Iterator[str]:
        unused = {name for session in sessions for name in session.get("levers", ())}
        if bottleneck == "workers":
            yield from (text for name, text in _LEVERS.items() if name in unused)
        elif bottleneck == "network" and self.float_batches:
            if palette is False:
                yield f"Leave out palette=False: that encoding {_FEWER_BYTES}"
            elif any("palette" not in session for session in sessions):
                yield f"Upgrade the server, for the palette encoding, which {_FEWER_BYTES}"
            elif sum(session.get("unfit", 0) for session in sessions) > self.palette_batches:
                yield _UNFIT
            elif not any(session["palette"] for session in sessions) and not self.palette_batches:
                yield f"Try palette=True, which {_FEWER_BYTES} By default it waits for a link that is clearly slow."
