"""A loader's state in the Trainer's checkpoints, and the match between its place and the Trainer's."""

import json
import warnings
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, __version__
from transformers.trainer_callback import ExportableState

from batchwire.errors import StateError
from batchwire.integrations.trainer.arguments import follows_arguments
from batchwire.integrations.trainer.ulysses import Ulysses
from batchwire.integrations.trainer.views import remote_loader
from batchwire.loader import RemoteLoader
from batchwire.progress import Spot

_START_OVER = "To start an epoch from its beginning instead, pass TrainingArguments(ignore_data_skip=True)."
_OTHER_ORDER = f"orders differ, so the rest of this epoch misses some samples and repeats others. {_START_OVER}"
_WAS_REMOTE = f"This checkpoint's run had a RemoteLoader, and this one has none. If they shuffle, the {_OTHER_ORDER}"
_WAS_LOCAL = f"This checkpoint has no loader's state. If its run shuffled a local dataset, the {_OTHER_ORDER}"


class BatchwireState(TrainerCallback, ExportableState):  # type: ignore[misc]
    """The callback that saves the loader's state in trainer_state.json, under this class's name, and checks resumes."""

    def __init__(self) -> None:
        self._loader: RemoteLoader | None = None

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"args": {}, "attributes": {}, "loader": None}
        if self._loader is not None:
            state |= {"loader": self._loader.state_dict(), "follows_arguments": follows_arguments(self._loader)}
        return state

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        ulysses = Ulysses.around(train_dataloader)
        self._loader = loader = remote_loader(train_dataloader if ulysses is None else ulysses.loader)
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("loader")
        if not state.global_step or args.ignore_data_skip or (loader is None and saved is None):
            return
        if loader is None or saved is None:
            if ulysses is not None:
                raise StateError(f"This checkpoint has no loader's state, which Ulysses needs. {_START_OVER}")
            if state.epoch % 1:
                warnings.warn(_WAS_REMOTE if loader is None else _WAS_LOCAL, stacklevel=1)
            return
        if __version__.startswith("4.") and saved["epoch"] and state.epoch % 1:
            raise StateError(
                f"Within an epoch, transformers {__version__} goes on with the order of epoch 0, and this checkpoint "
                f"is in epoch {saved['epoch']}. Upgrade transformers. {_START_OVER}"
            )
        steps = loader._length()
        try:
            loader.load_state_dict(saved)
        except StateError as error:
            raise StateError(f"{error}\n{_START_OVER}") from None
        if steps is None:
            train_dataloader.epochs_ahead = saved["epoch"] - state.global_step // state.max_steps
            # An older Trainer names no epoch in which it skips. After a finished one, the next would then run twice.
            loader.set_epoch(saved["epoch"])
            return
        # The Trainer works out its place from global_step and len(), whatever has changed since.
        accumulated, pieces = args.gradient_accumulation_steps, 1 if ulysses is None else ulysses.size
        epoch, updates = divmod(state.global_step, max(1, -(-steps * pieces // accumulated)))
        step, within = divmod(updates * accumulated, pieces)
        if within:
            raise StateError(
                f"The checkpoint lies within one of the loader's steps, each of which Ulysses makes into {pieces}. "
                f"Resume from one where the updates so far x gradient_accumulation_steps is a multiple of {pieces}. "
                f"{_START_OVER}"
            )
        if not _go_on_at(loader, epoch, step, steps, Fraction(accumulated, pieces)):
            place = loader._progress.upcoming()
            raise StateError(
                f"The checkpoint is at step {place.step} of epoch {place.epoch}, with world_size={saved['world_size']} "
                f"and batch_size={saved['batch_size']}. The Trainer would go on at step {step} of epoch {epoch}, with "
                f"world_size={loader._ranked().world_size} and batch_size={loader.batch_size}, and miss or repeat "
                "samples. Resume with the same settings, or with the same product of world size, batch size and "
                f"gradient_accumulation_steps. {_START_OVER}"
            )


def saved_in(checkpoint: str | None) -> dict[str, Any] | None:
    """What `BatchwireState` left there: nothing if it was not in use, and `None` where no run is being resumed."""
    if checkpoint is None or not (file := Path(checkpoint, "trainer_state.json")).is_file():
        return None
    callbacks = json.loads(file.read_text(encoding="utf-8")).get("stateful_callbacks") or {}
    return dict(callbacks.get(BatchwireState.__name__, {}))


def _go_on_at(loader: RemoteLoader, epoch: int, step: int, steps: int, per_update: Fraction) -> bool:
    """Gives the restored place the Trainer's number for it, if the Trainer will then take just what is left.

    `steps` are the epoch's as the Trainer knows them, and `per_update` of them make an update.
    """
    progress = loader._progress
    if (count := loader._count) is not None:  # Its loops run on through the data, wherever they are cut.
        spot = count.upcoming(progress.cursor)
        if (spot.loop, spot.step) != (epoch, step):
            count.move_to(Spot(epoch, step, spot.cursor, spot.behind), used=False)
            count.uniform = False
        return True
    place = loader._upcoming().cursor
    if (place.epoch, place.step) == (epoch, step) and not place.cut_step:
        return True
    if place.epoch != epoch or bool(place.step) != bool(step):
        return False
    layout = loader._remote.layout(loader._ranked(), replace(place, step=step, cut_step=0, cut_draw=0))
    # With fewer updates than it counts on, the Trainer would misplace every later checkpoint.
    if layout.steps > steps or -(-layout.steps // per_update) != -(-steps // per_update):
        return False
    progress.move_to(layout.cursor, used=False)
    return True
