"""The watch on loads of the targets, which tells one that hangs from one that is slow.

A server's very first load has no limit: somebody is watching it, and trainers are told that it is loading. A later one
has hung when it has done no work for some time, or has worked for far longer than it should. Both limits follow what
the last load took, and grow with each try that passes them, so a load that is merely slow gets through in the end.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from batchwire_server.config.server import ServerSettings
from batchwire_server.faults import LoadHung
from batchwire_server.ipc.worker_file import Activity

_QUIET_SECONDS = 10  # The least that a load may go without working.
_QUIET_LOADS, _WHOLE_LOADS = 3, 10  # The limits, in lengths of the last load.
_BUILD_SECONDS = 3600  # For code or parameters that were never loaded, however hard they work.
_STRETCH, _MOST_STRETCH = 1.5, 32

Result = TypeVar("Result")
Inspect = Callable[[], Awaitable[Activity]]


class LoadWatch:
    """The limits on one pool's loads. `like` is the watch of the server's first pool, unless this is that one."""

    def __init__(self, settings: ServerSettings, like: "LoadWatch | None" = None) -> None:
        self._fixed, self._batch_timeout, self._like = settings.load_timeout, settings.batch_timeout, like
        self.seconds: float | None = None  # That the last load took.
        self.delay = ""  # What holds up a worker that is starting, where that is known.
        self._stretch = 1.0

    def limits(self) -> tuple[float, float] | None:
        """The most seconds without work, and in all."""
        if self.seconds is None and self._like is None:
            return None
        if self._fixed is not None:
            return self._fixed, self._fixed
        if self.seconds is not None:
            last, quiet, whole = self.seconds, 0.0, self._batch_timeout
        else:
            last, quiet, whole = (self._like and self._like.seconds) or 0.0, self._batch_timeout, _BUILD_SECONDS
        quiet = max(quiet, _QUIET_SECONDS, _QUIET_LOADS * last)
        return quiet * self._stretch, max(whole, quiet, _WHOLE_LOADS * last) * self._stretch

    async def bound(self, start: Awaitable[Result], inspect: Inspect, *, is_load: bool = True) -> Result:
        """The result of `start`, or `LoadHung`. A step that is no load, such as a fork, teaches nothing of loads."""
        began, task = time.monotonic(), asyncio.ensure_future(start)
        try:
            if (limits := self.limits()) is not None:
                await self._watch(task, inspect, began, *limits)
            self.delay = ""
            result = await task
        finally:
            task.cancel()
        if is_load:
            self.seconds, self._stretch = time.monotonic() - began, 1.0
        return result

    async def _watch(
        self, task: asyncio.Future[Result], inspect: Inspect, began: float, quiet: float, whole: float
    ) -> None:
        """Returns once the task is done."""
        stretch, before, worked_at, stack = self._stretch, Activity(), began, " It gave no stack."
        while True:
            since = time.monotonic()
            if (await asyncio.wait([task], timeout=min(quiet / 2, began + whole - since)))[0]:
                return
            now, found = time.monotonic(), await inspect()
            if task.done():
                return
            if found.shows_work(before, now - since):
                worked_at = now
            before, stack = found, f" Its stack:\n{found.stack}" if found.stack else stack
            self.delay = f"The targets have been loading for {now - began:.0f} seconds.{stack}"
            if now - began >= whole:
                how = f"took over {round(whole, 1):g} seconds"
            elif now - worked_at >= quiet * 0.99:  # Timers may fire a little early.
                how = f"did no work for {now - worked_at:.0f} seconds"
            else:
                continue
            self._stretch = max(self._stretch, min(stretch * _STRETCH, _MOST_STRETCH))
            self.delay = f"Loading the targets {how}, and counts as hung. If it needs longer, set load_timeout.{stack}"
            raise LoadHung(self.delay)
