"""The saving and restoring of a loader's progress."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchwire.checkpoint import SavedParams, read_state, to_state, with_params, without_params
from batchwire.errors import SettingsError, StateError
from batchwire.progress import Count, Parameters, Spot
from batchwire.wire import fingerprints
from batchwire.wire.messages import EpochLayout
from batchwire.wire.params import Variant, differences, from_text, to_text
from batchwire.wire.settings import Cursor

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

logger = logging.getLogger("batchwire")

_LOOSELY = "If the change is meant, load_state_dict(state, strict=False) goes on from the state where it can."


def save(loader: "RemoteLoader") -> dict[str, Any]:
    progress, count, remote = loader._progress, loader._count, loader._remote
    if (left := progress.left) is not None and progress.named is None:
        params = SavedParams(left.served, left.changed, loader._params.changed | loader._params.pending)
        return to_state(with_params(left.cursor, params), left.cursor.place is not None)
    cursor = progress.cursor if loader._running or progress.named is None else progress.upcoming()
    if count is not None and not loader._running and count.named is not None:
        spot = count.upcoming(cursor)
        cursor, count = spot.cursor, replace(count, loop=spot.loop, step=spot.step, behind=spot.behind)
    if cursor.fingerprint is None:
        cursor = remote.layout(loader._ranked(), cursor).cursor.at_epoch(cursor.epoch)
    assert cursor.fingerprint is not None
    cursor = replace(cursor, fingerprint=fingerprints.join(cursor.fingerprint, remote.identity.content))
    params = SavedParams(from_text(remote.identity.params), loader._params.changed, loader._params.pending)
    return to_state(with_params(cursor, params), remote.identity.streamed, count)


def restore(loader: "RemoteLoader", state: Mapping[str, Any], strict: bool) -> None:
    """Changes nothing unless it succeeds."""
    saved, saved_count = read_state(state)
    saved, saved_params = without_params(saved)
    old, params = loader._remote, loader._params
    # A loader that has looped goes back to the state's parameters. A new one keeps what it has been told.
    kept = {} if loader.last is not None else params.changed | params.pending
    params = Parameters(params.given, kept | saved_params.changed, saved_params.pending, bool(saved_params.pending))
    if (variant := Variant(to_text(params.given | params.changed))) != old.variant:
        loader._remote = old.successor(variant)
    try:
        _restore(loader, saved, saved_count, saved_params, strict)
    except BaseException:
        loader._remote = old
        raise
    old.release_all()
    loader._params = params


def _restore(
    loader: "RemoteLoader", saved: Cursor, saved_count: Count | None, saved_params: SavedParams, strict: bool
) -> None:
    count, remote, changes = loader._count, loader._remote, []
    if remote.params or saved_params.served:
        served = from_text(remote.build(remote.variant).params) if remote.params else {}
        if (changes := differences(saved_params.served, served)) and strict:
            raise StateError("\n  ".join(["This state is of other parameters:", *changes]) + f"\n{_LOOSELY}")
    if (was := saved_count and saved_count.steps) != (now := count and count.steps):
        changes.append(f"steps_per_epoch: the loader's state has {was}, and now it is {now}")
        if strict:
            raise StateError(f"This state counts its epochs in another way:\n  {changes[-1]}\n{_LOOSELY}")
    try:
        # Some changes to a stream show only as it is read, so the server must be told to expect them.
        layout, cursor = _check(loader, saved, strict) if strict or saved.place is None else _adapt(loader, saved)
    except StateError as error:
        if strict:
            raise StateError(str(error) if "strict=False" in str(error) else f"{error}\n{_LOOSELY}") from None
        if saved.place is not None:
            raise
        layout, cursor = _adapt(loader, saved, f" This state needs strict=False, since:\n{error}")
    changes += layout.changes
    for change in changes:
        logger.warning("%s: going on from a state of other data or settings. %s", remote.dataset, change)
    loader._progress.move_to(cursor, used=False)
    loader._steps = None
    if count is not None:
        is_recut = saved.cut not in (None, layout.cursor.cut)
        count.move_to(_spot(count, saved_count, saved, cursor), used=False)
        count.uniform = saved_count is not None and saved_count.uniform and not changes and not is_recut


def _check(loader: "RemoteLoader", saved: Cursor, strict: bool) -> tuple[EpochLayout, Cursor]:
    """The server's answer to a cursor that fits as it is, and that cursor."""
    fingerprint, content = fingerprints.split(saved.fingerprint)
    cursor = replace(saved, fingerprint=fingerprint)
    layout = loader._remote.layout(loader._ranked(), cursor, afresh=not strict)
    loader._remote.identity.check_content(layout, content)
    return layout, cursor


def _adapt(loader: "RemoteLoader", saved: Cursor, need: str = "") -> tuple[EpochLayout, Cursor]:
    """The server's answer, with what has changed, and a cursor that goes on in the data now served."""
    try:
        layout = loader._remote.adapt(loader._ranked(), saved)
    except SettingsError as error:
        raise SettingsError(f"{error}{need * ('too old for strict' in str(error))}") from None
    loader._told.clear()
    cursor, (fingerprint, content) = layout.cursor, fingerprints.split(saved.fingerprint)
    if not layout.changes and (fingerprint != cursor.fingerprint or fingerprints.differ(content, layout.content)):
        served = fingerprints.join(cursor.fingerprint or "", layout.content)
        layout = layout._replace(changes=[f"fingerprint: it was {saved.fingerprint}, and is {served}"])
    if layout.streamed and saved.finished:  # A stream's layout need not say so.
        cursor = replace(cursor, draws=cursor.consumed)
    return layout, cursor


def _spot(count: Count, saved_count: Count | None, saved: Cursor, cursor: Cursor) -> Spot:
    """The state's epoch keeps its number, whatever its length was, and stays finished if it was."""
    if saved_count is None:
        return Spot(saved.epoch, count.steps if saved.finished else min(saved.step, count.steps), cursor)
    step = count.steps if saved_count.step == saved_count.steps else min(saved_count.step, count.steps)
    return Spot(saved_count.loop, step, cursor, saved_count.behind)
