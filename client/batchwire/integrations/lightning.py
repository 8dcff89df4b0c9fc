"""The adapter that keeps Lightning's training loop and a loader in step. Lightning is never imported.

Left alone, Lightning misses or repeats samples in silence in two ways. It reads `len()` once, before it restores the
loader, and cuts longer epochs short. And it never restores a loader that was set up early, which is what
`trainer.estimated_stepping_batches` does. Its only call to a loader before each epoch is `sampler.set_epoch`, so the
loop is taken from that call's stack.

From a loader with no `len()`, Lightning fetches one batch ahead to learn which is the last. That begins the epoch
before it is named or restored, and makes every saved state miss a batch. So it is told of the last batch instead.
"""

import sys
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from operator import attrgetter
from typing import Any

from batchwire.errors import SettingsError, StateError
from batchwire.wire.messages import EpochLayout

_INTERNALS = attrgetter(
    "max_batches",
    "_load_combined_loader_states",
    "_combined_loader.limits",
    "_data_fetcher.length",
    "epoch_loop.batch_progress.current.completed",
    "epoch_loop.restarted_on_train_batch_end",
    "trainer.val_check_batch",
)
_FETCHER_DEPTH = 8  # Calls from the fetcher down to the loader's `__iter__`: four or five, and a subclass's own.


class FitLoop:
    """A wrapper around Lightning's running fit loop."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop

    @classmethod
    def calling(cls) -> "FitLoop | None":
        """The loop that has called `sampler.set_epoch`, which calls this. Both of Lightning's packages are known."""
        frame = sys._getframe(2).f_back
        if frame is None or not frame.f_globals.get("__name__", "").endswith("loops.fit_loop"):
            return None
        try:
            _INTERNALS(loop := frame.f_locals["self"])
        except (KeyError, AttributeError):
            warnings.warn(
                "batchwire does not know this release of Lightning. Resuming may miss or repeat samples after a "
                "change of world size or batch size, or if trainer.estimated_stepping_batches is used.",
                stacklevel=3,
            )
            return None
        return cls(loop)

    def restore_loaders(self) -> None:
        """Does nothing where Lightning has restored them already, or has nothing to restore."""
        self._loop._load_combined_loader_states()

    def take_length(self, layout: EpochLayout) -> bool:
        """Makes the coming epoch as long as `layout` says, within the user's limit. Returns whether it could."""
        loop, trainer = self._loop, self._loop.trainer
        if layout.streamed:
            self._clear_ended_epoch(loop.max_batches)
            return False
        if len(loop._combined_loader.flattened) > 1:
            if layout.cursor.cut_step and not layout.cursor.finished:
                raise StateError(
                    "With several training loaders, Lightning cannot finish an epoch under another world size or "
                    "batch size. Resume with the same ones, or from a checkpoint made at an epoch's end."
                )
            return False
        limit = trainer.limit_train_batches
        steps = min(layout.steps, limit) if isinstance(limit, int) else int(layout.steps * limit)
        if steps != loop.max_batches:
            loop.max_batches = loop._data_fetcher.length = loop._combined_loader.limits[0] = steps
            if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
                trainer.val_check_batch = max(1, int(steps * trainer.val_check_interval))
        self._clear_ended_epoch(steps)
        return True

    def _clear_ended_epoch(self, steps: float) -> None:
        batches = self._loop.epoch_loop.batch_progress
        if batches.is_last_batch and self._loop.epoch_loop.restarted_on_train_batch_end:
            # Saved at an epoch's last batch. Lightning clears this count only if it reaches the new length.
            batches.current.completed = max(batches.current.completed, steps)


def without_fetching_ahead(batches: Generator[Any], has_ended: Callable[[], bool]) -> Generator[Any]:
    """The batches of a loader with no `len()`. They are returned as they are unless Lightning's fit loop is asking."""
    frame: Any = sys._getframe(1)
    for _ in range(_FETCHER_DEPTH):
        if (frame := frame.f_back) is None:
            break
        if frame.f_globals.get("__name__", "").endswith("loops.fetchers"):
            fetcher = frame.f_locals.get("self")
            if not hasattr(fetcher, "prefetch_batches") or fetcher.combined_loader._mode == "sequential":
                break  # It fetches nothing ahead, or it evaluates, which saves no state.
            if len(fetcher.combined_loader.flattened) > 1:
                raise SettingsError(
                    "With several training loaders, Lightning cannot save the place of one that has no len(). "
                    "Pass steps_per_epoch=, or serve the datasets as one mix."
                )
            fetcher.prefetch_batches = 0
            return _telling(fetcher, batches, has_ended)
    return batches


def _telling(fetcher: Any, batches: Generator[Any], has_ended: Callable[[], bool]) -> Generator[Any]:
    with closing(batches):
        for batch in batches:
            fetcher.done = has_ended()
            yield batch
