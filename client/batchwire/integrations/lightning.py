"""The adapter that keeps Lightning's training loop and a loader in step. Lightning is never imported.

Left alone, Lightning misses or repeats samples in silence in two ways. It reads `len()` once, before it restores the
loader, and cuts longer epochs short. And it never restores a loader that was set up early, which is what
`trainer.estimated_stepping_batches` does. Its only call to a loader before each epoch is `sampler.set_epoch`, so the
loop is taken from that call's stack.

From a loader with no `len()`, Lightning fetches one batch ahead to learn which is the last. That begins the epoch
before it is named or restored, and makes every saved state miss a batch. So it is told of the last batch instead.
"""

import math
import sys
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from operator import attrgetter
from typing import Any

from batchwire.errors import SettingsError, StateError
from batchwire.integrations.callers import called_from
from batchwire.integrations.lightning_runs import calling_trainer
from batchwire.wire.messages import EpochLayout

_INTERNALS = attrgetter(
    "max_batches",
    "_load_combined_loader_states",
    "_combined_loader_states_to_load",
    "_combined_loader.limits",
    "_data_fetcher.length",
    "epoch_loop.batch_progress.current.completed",
    "epoch_loop.restarted_on_train_batch_end",
    "trainer.val_check_batch",
)
_END_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_train_epoch_end")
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

    @classmethod
    def starting(cls, loader: object) -> "FitLoop | None":
        """The loop that trains on this loader, if it has named an epoch and is calling `on_train_epoch_start`."""
        frame = called_from("loops.fit_loop")
        if frame is None or frame.f_code.co_name != "on_advance_start":
            return None
        try:
            _INTERNALS(loop := frame.f_locals["self"])
        except (KeyError, AttributeError):
            return None
        is_named = "dl" in frame.f_locals  # Before that, the loop may be calling `train_dataloader`.
        return cls(loop) if is_named and _places(loop._combined_loader, loader) else None

    @classmethod
    def between_epochs(cls) -> "FitLoop | None":
        """The calling loop, if it is restoring its loaders for a new epoch, which may be meant to have other data."""
        if (frame := called_from("loops.fit_loop", __name__, start=sys._getframe(1))) is None:
            return None
        if frame.f_code.co_name not in ("_load_combined_loader_states", "restore_loaders"):
            return None
        fit = caller if isinstance(caller := frame.f_locals["self"], cls) else cls(caller)
        return fit if not fit._is_within_epoch() and (fit.reloads or not fit._loop.restarting) else None

    @property
    def reloads(self) -> bool:
        """Whether `train_dataloader` is called again during the run."""
        return bool(self._loop.trainer.reload_dataloaders_every_n_epochs)

    def restore_loaders(self) -> None:
        """Also from the end of an epoch, where Lightning restores none, and would lose their seeds and parameters."""
        loop = self._loop
        loop._load_combined_loader_states()
        states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
        stateful = [one for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
        if len(stateful) == len(states):
            for loader, state in zip(stateful, states, strict=True):
                if _remote_of(loader) is not None and "fingerprint" in state:
                    loader.load_state_dict(state)

    def true_epoch(self, named: int) -> int:
        """With `max_steps`, Lightning ends a saved epoch once more on resuming, and would count it twice."""
        if getattr(self._loop, "_restart_stage", None) != "restarted_on_epoch_end":
            return named
        epochs = self._loop.epoch_progress
        if not self._is_within_epoch():
            epochs.total.processed -= 1
            epochs.current.processed -= 1
        return int(epochs.current.processed)

    def restore_hooks(self, has_params: bool) -> None:
        """For a new epoch. Resumed at the end of the one before, Lightning leaves out hooks that call `set_params`."""
        loop = self._loop
        if getattr(loop, "_restart_stage", None) != "restarted_mid_epoch" or self._is_within_epoch():
            return
        if has_params or self._sets_params("on_train_epoch_start"):
            loop.reset_restart_stage()
        if loop.epoch_loop.restarted_on_train_batch_end:
            for hook in filter(self._sets_params, _END_HOOKS):
                warnings.warn(
                    f"This checkpoint was saved at an epoch's last batch, so Lightning leaves out that epoch's {hook}, "
                    "and its set_params. Call set_params in on_train_epoch_start instead.",
                    stacklevel=5,
                )

    def _is_within_epoch(self) -> bool:
        epochs = self._loop.epoch_progress.total
        return bool(epochs.started > epochs.processed)

    def _sets_params(self, hook: str) -> bool:
        """Whether the hook of the module or of a callback, or a method that it calls, names `set_params`."""
        for owner in (self._loop.trainer.lightning_module, *self._loop.trainer.callbacks):
            names = _names_in(owner, hook)
            if any("set_params" in found for found in (names, *(_names_in(owner, name) for name in names))):
                return True
        return False

    def take_length(self, loader: object, layout: EpochLayout) -> bool:
        """Makes the coming epoch as long as `layout` says, within the user's limit. Returns whether it could."""
        loop, trainer = self._loop, self._loop.trainer
        if layout.streamed:
            self._clear_ended_epoch(loop.max_batches)
            return False
        combined = loop._combined_loader
        if is_one_of_several := len(combined.flattened) > 1:
            if layout.cursor.cut_step and not layout.cursor.finished:
                raise StateError(
                    "With several training loaders, Lightning cannot finish an epoch under another world size or "
                    "batch size. Resume with the same ones, or from a checkpoint made at an epoch's end."
                )
            if not _places(combined, loader) or math.inf in combined.limits:
                return False
        for place in _places(combined, loader) if is_one_of_several else [0]:
            combined.limits[place] = _limited(layout.steps, trainer.limit_train_batches)
        steps = (min if combined._mode == "min_size" else max)(combined.limits)
        if steps != loop.max_batches:
            loop.max_batches = loop._data_fetcher.length = steps
            if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
                trainer.val_check_batch = max(1, int(steps * trainer.val_check_interval))
        self._clear_ended_epoch(steps)
        return True

    def _clear_ended_epoch(self, steps: float) -> None:
        batches = self._loop.epoch_loop.batch_progress
        if batches.is_last_batch and self._loop.epoch_loop.restarted_on_train_batch_end:
            # Saved at an epoch's last batch. Lightning clears this count only if it reaches the new length.
            batches.current.completed = max(batches.current.completed, steps)


def take_evaluation_length(loader: object, steps: Callable[[], int | None]) -> None:
    """Makes the evaluation that is fetching from this loader, if any, as long as it is. Lightning asks once a fit."""
    frame = called_from("loops.fetchers")
    if frame is None or (trainer := calling_trainer()) is None or trainer.training or trainer.sanity_checking:
        return
    fetcher, limit = frame.f_locals["self"], getattr(trainer, f"limit_{trainer.state.stage.dataloader_prefix}_batches")
    limits = fetcher.combined_loader.limits  # The list that the loop keeps its own lengths in.
    if limits is None or not (places := _places(fetcher.combined_loader, loader)) or (length := steps()) is None:
        return
    for place in places:
        limits[place] = _limited(length, limit)
    if fetcher.length is not None and fetcher.combined_loader._mode == "sequential":
        fetcher.length = sum(limits)


def _places(combined: Any, loader: object) -> list[int]:
    """Where the loader is among Lightning's."""
    return [place for place, one in enumerate(combined.flattened) if _remote_of(one) is loader]


def _remote_of(loader: object) -> object:
    """The `RemoteLoader` that this is or wraps, known by its sampler, or else `None`."""
    return getattr(getattr(loader, "sampler", None), "_loader", None)


def _names_in(owner: object, method: str) -> tuple[str, ...]:
    return getattr(getattr(getattr(type(owner), method, None), "__code__", None), "co_names", ())


def _limited(steps: int, limit: float) -> int:
    return min(steps, limit) if isinstance(limit, int) else int(steps * limit)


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
