"""One loader's account of its loops. The training thread writes it with no lock, and a reporter's thread reads it."""

import math
import os
import sys
import time
import traceback
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from batchwire.stats import Meter
from batchwire.wire.messages import EpochLayout
from batchwire.wire.tracebacks import abridged

_ERROR_CHARACTERS = 8000
_KEPT_SKIPS = 2000  # Batches with skips, until each server has been told. Beyond that they are only counted.
_SENT_SKIPS = 1000  # Samples in one report.
_SENT_CHARACTERS = 100_000  # Of the parameters and samplers that go with them, within a proxy's usual limit.
_UNWINDING_SECONDS = 5  # An exception that reaches a prompt so soon after a loop was left is what ended it.
_IMPORTED = time.monotonic()


class Account:
    """It does not keep its loader alive, and ends when that is closed or dropped."""

    def __init__(self, loader: object, meter: Meter, layout: EpochLayout) -> None:
        self.pid, self._loader, self._meter = os.getpid(), weakref.ref(loader), meter
        self.facts: dict[str, Any] = {}  # Who it is. Replaced whole, as the next two are.
        self.ending: tuple[str, str] | None = None  # The state and the error.
        self._place = layout, layout.cursor.step  # It stays until the next batch is taken, so that a link to it holds.
        self._taken = time.monotonic()  # When the latest was.
        self._is_midway = True  # The latest loop has batches left.
        self._left = -math.inf  # When it was left.
        self._loop_error = ""
        self._handled = self._uncaught = 0  # The ids of exceptions from before it. Keeping them would keep frames.
        self._skips: deque[tuple[int, EpochLayout, int, Sequence[int]]] = deque(maxlen=_KEPT_SKIPS)
        self._skipped = self._skip_number = 0
        self._waited = 0.0

    def begin_loop(self) -> None:
        self._is_midway, self._left, self._loop_error = True, -math.inf, ""
        self._handled, self._uncaught, self.ending = id(sys.exception()), id(uncaught()), None

    def take(self, layout: EpochLayout, step: int, *, is_last: bool) -> None:
        """Frameworks never come back for the end of a loop, so its last batch stands for that."""
        self._place, self._taken, self._is_midway = (layout, step + 1), time.monotonic(), not is_last

    def leave_loop(self, is_whole: bool, error: str) -> None:
        self._is_midway &= not is_whole
        self._left, self._loop_error = time.monotonic(), error or self._loop_error

    def count_skips(self, layout: EpochLayout, step: int, indices: Sequence[int]) -> None:
        self._skip_number += 1
        self._skips.append((self._skip_number, layout, step, indices))
        self._skipped += len(indices)

    def close(self) -> None:
        error = sys.exception()
        self.end(None if id(error) == self._handled else error)

    def end(self, error: BaseException | None) -> None:
        """A failure stays one, until another loop begins."""
        if self.ending is None or self.ending[0] != "failed":
            reason = self._loop_error or describe_failure(error)
            self.ending = "failed" if reason else "stopped" if self._is_midway else "finished", reason

    def _notice_end(self) -> None:
        """Of a loader that was dropped, or whose loop an exception took to a prompt, where the process lives on."""
        left, error = self._left, uncaught()
        is_recent = time.monotonic() - left < _UNWINDING_SECONDS and id(error) != self._uncaught
        if self._is_midway and is_recent and (reason := describe_failure(error)) and left == self._left:
            self.ending = "failed", self._loop_error or reason
        elif self._loader() is None:
            self.end(None)

    def report(self, told: int) -> dict[str, Any]:
        """`told` is the number of the last skip that the server has."""
        if self.ending is None:
            self._notice_end()
        (state, error), meter, (layout, step) = self.ending or ("training", ""), self._meter, self._place
        waited, asked = meter.waited, meter.asked  # In this order, a wait that ends in between is not counted twice.
        self._waited = max(self._waited, waited + (0 if asked is None else time.perf_counter() - asked))
        taken, now = self._taken, time.monotonic()
        return {
            **self.facts,
            "state": state,
            "error": error,
            "looping": meter.is_running and self._is_midway,
            "params": layout.params,
            "code": layout.code,
            "epoch": layout.cursor.epoch,
            "step": step,
            "steps": None if layout.streamed else layout.steps,
            "clock": now,
            "age": now - _IMPORTED,
            "since_batch": now - taken,
            "seconds": meter.seconds,
            "waited": self._waited,
            "batches": meter.batches,
            "samples": meter.samples,
            "bytes": meter.bytes,
            "skipped": self._skipped,
            "skips": self._skips_after(told),
        }

    def has_skips_after(self, told: int) -> bool:
        return self._skip_number > told

    def _skips_after(self, told: int) -> list[dict[str, Any]]:
        found, samples, characters = [], 0, 0
        for number, layout, step, indices in self._skips.copy() if self.has_skips_after(told) else ():
            if number > told and samples < _SENT_SKIPS and characters < _SENT_CHARACTERS:
                cursor = layout.cursor
                place = {"number": number, "epoch": cursor.epoch, "step": step, "indices": list(indices[:_SENT_SKIPS])}
                order = {"params": layout.params, "code": layout.code, "seed": cursor.seed, "sampler": cursor.sampler}
                found.append(place | order)
                samples += len(indices)
                characters += len(layout.params) + len(cursor.sampler or "")
        return found


def uncaught() -> BaseException | None:
    """The last exception that reached the top of a script, a prompt or a notebook's cell."""
    return getattr(sys, "last_value", None)


def describe_failure(error: BaseException | None) -> str:
    """A headline and the traceback. Empty for what is no failure."""
    if isinstance(error, SystemExit) and error.code not in (None, 0):
        error = error.__context__ or error  # As torch's spawn ends a rank that has raised.
    elif error is None or isinstance(error, SystemExit | GeneratorExit | StopIteration):
        return ""
    try:
        headline = f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")[:500]
        text = f"{headline}\n\nIn the trainer:\n{''.join(traceback.format_exception(error)).rstrip()}"
    except Exception:  # Its __str__ is the user's.
        return type(error).__name__
    return abridged(text.encode(errors="backslashreplace").decode(), _ERROR_CHARACTERS)
