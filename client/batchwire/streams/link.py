"""The judge of whether the link holds a loader back, and so whether the `palette` encoding is worth its cost.

Only the trainer can tell. To the server a slow trainer and a slow link look alike, since both fill the socket.
"""

import threading
import time
from dataclasses import dataclass
from typing import Any

from batchwire.wire.frames import PALETTE, PALETTE_STANDBY, Transit

_WINDOW_SECONDS, _WINDOW_FRAMES = 1.0, 3  # The least that is judged. A stream's first frames come in a burst.
_CALM_SECONDS = 5.0  # The same, to turn it off. Each time that is done, the next takes twice as long.
_CALM_WINDOWS = 2  # In a row, since one may hold a pause for validation or a checkpoint.
_WAITING_SHARE = 0.05
_BUSY_SHARE, _CALM_SHARE = 0.85, 0.8  # Of the time that raw frames take, or would take, on the link.
# Bytes a second. From here on, one core encodes more slowly than the link carries raw. It is above 10 Gbit/s.
_FAST_LINK = 1.5e9
_HOST_EXPANSION = 0.7e9  # Bytes a second that the loop's own thread expands, with a margin.


@dataclass
class _Window:
    """What has been measured since `began`, in seconds and bytes."""

    began: float
    frames: int = 0
    sent: int = 0
    raw: int = 0  # What the same frames are without palettes.
    busy: float = 0.0  # With a frame on its way.
    waited: float = 0.0  # By the loop, for a frame.


class Link:
    """One loader's measurements and its choice, which outlast its streams. Safe from any thread.

    `forced` is the loader's `palette` argument. `on_host` says that expanding takes the training thread's time.
    """

    def __init__(self, forced: bool | None = None, on_host: bool = True) -> None:
        self.forced, self._on_host, self.palette = forced, on_host, bool(forced)
        self._lock = threading.Lock()
        self._window: _Window | None = None
        self._latest = 0.0  # The end of the last frame.
        self._rate = 0.0  # Bytes a second.
        self._calm_seconds, self._calm_windows = _CALM_SECONDS, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.forced, self._on_host)  # A copy may be on another machine.

    def encodings(self, palette: bool) -> tuple[str, ...]:
        """For a request that is made while the choice is this."""
        return () if self.forced is False else (PALETTE if palette else PALETTE_STANDBY,)

    def waited(self, since: float, until: float | None = None) -> None:
        if (window := self._window) is not None:
            window.waited += max(0.0, (until or time.perf_counter()) - max(since, window.began))

    def received(self, size: int, transit: Transit) -> None:
        # It never waits: a forked child may find the lock taken for good, and one frame less changes little.
        if self.forced is not None or not self._lock.acquire(blocking=False):
            return
        try:
            if (window := self._window) is not None:
                window.frames += 1
                window.sent += size
                window.raw += size + transit.spared
                window.busy += max(0.0, transit.ended - max(transit.began, self._latest))  # Replicas' frames overlap.
            self._latest = max(self._latest, transit.ended)
            if window is None or self._judge(window, self._latest - window.began):
                self._window = _Window(self._latest)
        finally:
            self._lock.release()

    def _judge(self, window: _Window, seconds: float) -> bool:
        """False while it is too early to say."""
        if window.frames < _WINDOW_FRAMES or seconds < (self._calm_seconds if self.palette else _WINDOW_SECONDS):
            return False
        if is_waiting := window.waited > _WAITING_SHARE * seconds:
            # Otherwise frames wait in the socket's buffer, and seem to take no time.
            self._rate = window.sent / max(window.busy, 1e-9)
        if not self.palette:
            cost = window.raw / _HOST_EXPANSION if self._on_host else 0.0
            is_slow = window.busy > _BUSY_SHARE * seconds and self._rate < _FAST_LINK
            self.palette = is_waiting and is_slow and window.waited > cost
            return True
        # By the raw frames, since the smaller ones are bound to leave the link with room.
        is_calm = window.raw / self._rate < _CALM_SHARE * seconds or self._rate > 2 * _FAST_LINK
        self._calm_windows = self._calm_windows + 1 if is_calm else 0
        if self._calm_windows == _CALM_WINDOWS:
            self.palette, self._calm_windows, self._calm_seconds = False, 0, 2 * self._calm_seconds
        return True
