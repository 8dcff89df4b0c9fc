"""The watch for a learning-rate schedule that Accelerate ends too early.

A prepared scheduler takes one step for each process. That suits one sized from a `DataLoader` before `prepare`, whose
`len()` then counts all ranks' batches. Ours counts one rank's from the start.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from batchwire.integrations.script import mentions, script_epochs

_ADVICE = (
    "Accelerate steps a prepared scheduler {processes} times for each update, and a RemoteLoader's len() counts one "
    "rank's steps, even before prepare(). Call loader = accelerator.prepare(loader) first, and then size the "
    "scheduler from len(loader) * accelerator.num_processes."
)
_EARLY = "This scheduler is sized from len(loader), so it runs {processes} times too fast. "
_ENDED = "The learning rate's schedule has ended, and training goes on. "
_SPANS = ("T_max", "T_0", "total_steps", "total_iters", "step_size")  # Attributes of torch's schedulers.
_positive: WeakSet[Any] = WeakSet()  # Schedulers whose rate has been above 0, as a warm-up's is not at first.
_judged: WeakSet[Any] = WeakSet()


class ScheduleWatch:
    """The part of a running loop that is told of each scheduler's steps."""

    def __init__(
        self, processes: int, length: int | None, was_sized_early: bool, warn: Callable[[str, str], None]
    ) -> None:
        self._processes, self._length, self._was_sized_early, self._warn = processes, length, was_sized_early, warn
        if processes > 1:
            _wrap_step()

    def check(self, prepared: Any) -> None:
        """Just after an update."""
        if not self._length:
            return
        if prepared not in _judged:
            _judged.add(prepared)
            if self._is_too_short(prepared.scheduler, self._length, prepared.gradient_state.num_steps):
                self._warn((_EARLY + _ADVICE).format(processes=self._processes), "schedule")
        if has_rate := any(group["lr"] for optimizer in prepared.optimizers for group in optimizer.param_groups):
            _positive.add(prepared)
        half_period = getattr(prepared.scheduler, "T_max", 0)  # After it, a cosine rises again.
        has_turned = half_period and not half_period % self._length and prepared.scheduler.last_epoch >= half_period
        if has_turned or (not has_rate and prepared in _positive):
            self._warn((_ENDED + _ADVICE).format(processes=self._processes), "schedule")

    def _is_too_short(self, scheduler: Any, length: int, accumulation: int) -> bool:
        """Whether its longest span is a number of one rank's epochs that leaves the other ranks out."""
        span, planned = max(_spans(scheduler), default=0), script_epochs()
        updates = {length / accumulation, math.ceil(length / accumulation), length // accumulation} - {0}
        epochs = {round(span / one) for one in updates if abs(span - round(span / one) * one) < 1} - {0}
        if not epochs or any(one * self._processes in epochs for one in planned):
            return False
        return bool(epochs & planned) or (self._was_sized_early and not mentions("num_processes", "world_size"))


def _spans(scheduler: Any) -> Iterator[int]:
    """The counts of steps that a scheduler holds, also in its parts and its functions."""
    values = [getattr(scheduler, name, None) for name in _SPANS]
    values += [*getattr(scheduler, "milestones", ()), *getattr(scheduler, "_milestones", ())]
    for function in getattr(scheduler, "lr_lambdas", ()):
        values += getattr(function, "keywords", {}).values()
        if code := getattr(function, "__code__", None):
            values += map(function.__globals__.get, code.co_names)
            with suppress(ValueError):  # An empty cell.
                values += [cell.cell_contents for cell in function.__closure__ or ()]
    yield from (value for value in values if type(value) is int)
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _spans(part)


@functools.cache
def _wrap_step() -> None:
    kind = sys.modules["accelerate.scheduler"].AcceleratedScheduler
    plain = kind.step

    @functools.wraps(plain)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = self.gradient_state
        watch = getattr(gradients.active_dataloader, "schedule_watch", None)
        if watch is not None and self.step_with_optimizer and not self.split_batches and gradients.sync_gradients:
            watch.check(self)
        return plain(self, *args, **kwargs)

    kind.step = step
