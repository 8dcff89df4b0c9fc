"""The adapter that keeps Lightning's training loop and a loader in step. Lightning is never imported.

Left alone, Lightning misses or repeats samples in silence in two ways. It reads `len()` once, before it restores the
loader, and cuts longer epochs short. And it never restores a loader that was set up early, which is what
`trainer.estimated_stepping_batches` does. Its only call to a loader before each epoch is `sampler.set_epoch`, so the
loop is taken from that call's stack.
"""

import sys
import warnings
from operator import attrgetter
from typing import Any

from batchwire.errors import StateError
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
        batches = loop.epoch_loop.batch_progress
        if batches.is_last_batch and loop.epoch_loop.restarted_on_train_batch_end:
            # Saved at an epoch's last batch. Lightning clears this count only if it reaches the new length.
            batches.current.completed = max(batches.current.completed, steps)
        return True
