"""A loader's part in Lightning's training loop, from one epoch to the next."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchwire.checkpoint import from_state, without_params
from batchwire.errors import StateError
from batchwire.integrations.lightning import FitLoop
from batchwire.loops import variants
from batchwire.loops.seeds import is_left_open
from batchwire.loops.states import restore

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader


def begin(loader: "RemoteLoader", epoch: int, fit: FitLoop) -> None:
    fit.restore_loaders()
    loader.set_epoch(fit.true_epoch(epoch))
    fit.restore_hooks(bool(loader._params.wanted or loader._remote.identity.params))
    settle(loader, fit)


def settle(loader: "RemoteLoader", fit: FitLoop) -> None:
    """Chooses the coming epoch's variant, and gives Lightning its length."""
    variants.begin_loop(loader)
    if loader._count is None and fit.take_length(loader, loader._upcoming()):
        loader._told.clear()


def restore_between(loader: "RemoteLoader", state: Mapping[str, Any], strict: bool, fit: FitLoop) -> None:
    """A new epoch may have other data or settings. Then only the state's seed and parameters hold."""
    own = loader._params.changed | loader._params.pending
    try:
        restore(loader, state, strict)
    except StateError:
        saved, params = without_params(from_state(state))
        if not fit.reloads:
            loader._params = loader._params.with_pending(params.changed | params.pending)
        if "seed" in loader._unset and is_left_open(loader):
            loader._progress.base = replace(loader._progress.base, seed=saved.seed)
    if fit.reloads:  # `train_dataloader` has just asked for these.
        loader._params = loader._params.with_pending(own)
