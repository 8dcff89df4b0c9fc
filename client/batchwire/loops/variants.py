"""A loader's move to another variant: after `set_params`, or once the server has reloaded its code.

A move gives the loader a new session and a new progress, so a loop that has yet to be closed writes only to the old.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchwire.errors import DataError, NotFoundError, SettingsError, StateError
from batchwire.loops.cautions import check_divided
from batchwire.progress import Count, Left, Progress
from batchwire.streams.session import Session
from batchwire.wire import fingerprints
from batchwire.wire.params import Variant, from_text, pack_params, to_text
from batchwire.wire.settings import Cursor

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

logger = logging.getLogger("batchwire")


def set_params(loader: "RemoteLoader", changes: Mapping[str, Any]) -> None:
    before, remote = loader._params, loader._remote
    after = before.with_pending(pack_params(changes))
    if (wanted := to_text(after.wanted)) != remote.params and loader._progress.base.fingerprint is not None:
        remote.release_spare()  # They would keep the old variant in use, and the server may have room for only one.
        # So that a refusal comes from this call.
        remote.build(Variant(wanted, remote.identity.code if _resumes(loader) else ""))
    loader._params = after
    try:
        follow_params(loader)
    except BaseException:
        loader._params = before
        raise


def follow_params(loader: "RemoteLoader", begins: bool = False) -> None:
    """Takes up pending changes and new code, unless the loop that they must wait for still has batches."""
    params, known = loader._params, loader._remote.identity.code
    if not begins and (_is_in_loop(loader) if params.pending else loader._running):
        return
    if not (params.pending or known) or (params.waits and _resumes(loader)):
        return
    wanted = to_text(params.wanted)
    code = _next_code(loader, wanted, begins) if known and not _resumes(loader) else known
    if (variant := Variant(wanted, code)) != loader._remote.variant:
        _move(loader, variant)
    if code != known:
        name, epoch = loader._remote.dataset, _next_epoch(loader)
        logger.warning("%s: the server's code has changed, and epoch %d takes the new.", name, epoch)
    loader._params = params.applied()


def begin_loop(loader: "RemoteLoader") -> None:
    """Settles the variant of the loop that is about to begin."""
    follow_params(loader, begins=True)


def _next_code(loader: "RemoteLoader", params: str, begins: bool) -> str:
    """A reload tries only the variants that are built, so the new code may yet fail for this one."""
    remote, epoch = loader._remote, _next_epoch(loader)
    try:
        return remote.code_for(params, loader._ranked(), epoch, begins)
    except (SettingsError, DataError, NotFoundError) as error:
        if begins:
            logger.warning("%s: epoch %d keeps the earlier code, since the new fails. %s", remote.dataset, epoch, error)
        return remote.identity.code


def _next_epoch(loader: "RemoteLoader") -> int:
    progress, count = loader._progress, loader._count
    return progress.upcoming().epoch if count is None else count.upcoming(progress.cursor).loop


def _is_in_loop(loader: "RemoteLoader") -> bool:
    """Frameworks stop at `len()`, and leave a loop open after its last batch."""
    progress, count = loader._progress, loader._count
    if not loader._running or not progress.used:
        return False
    if count is not None:
        return count.used and count.step < count.steps
    return not progress.cursor.finished if loader._steps is None else progress.step < loader._steps


def _resumes(loader: "RemoteLoader") -> bool:
    """Whether the next loop is the rest of a restored one."""
    count = loader._count
    return bool((loader._progress.upcoming() if count is None else count.upcoming(loader._progress.cursor)).step)


def _move(loader: "RemoteLoader", variant: Variant) -> None:
    remote, progress, count = loader._remote.successor(variant), loader._progress, loader._count
    check_divided(loader, remote)
    if progress.base.fingerprint is not None:
        progress, count = (_moved(loader, remote), None) if count is None else _moved_count(loader, remote, count)
    loader._remote.release_spare()
    loader._remote, loader._progress, loader._count = remote, progress, count
    loader._steps, loader._has_moved = None, True


def _moved(loader: "RemoteLoader", remote: Session) -> Progress:
    """States stay in the epoch that they were in, since a script that resumes may name that epoch again."""
    old, identity = loader._progress, loader._remote.identity
    cursor, upcoming, left = old.cursor, old.upcoming(), old.left
    has_ended = cursor.step > 0 and cursor.finished and (old.named is None or upcoming.step > 0)
    moved = _carried(loader, remote, cursor if has_ended else upcoming)
    if has_ended:
        moved = _ended(loader, remote, cursor, moved)
    elif old.used and old.named is None:
        joined = replace(cursor, fingerprint=fingerprints.join(cursor.fingerprint or "", identity.content))
        left = Left(joined, from_text(identity.params), loader._params.changed)
    used = old.used and moved.step > 0
    return Progress(moved, moved.step, moved.consumed, used, old.named, left=left)


def _ended(loader: "RemoteLoader", remote: Session, cursor: Cursor, following: Cursor) -> Cursor:
    """The end of the cursor's epoch in the new variant, from which `following` is the next."""
    with suppress(StateError):
        if cursor.place is not None:
            same = replace(cursor, sampler=following.sampler, seed=following.seed)
            end = remote.adapt(loader._ranked(), same).cursor
            return replace(end, draws=end.consumed)
        if not (layout := remote.layout(loader._ranked(), following.at_epoch(cursor.epoch))).streamed:
            return replace(layout.cursor, step=layout.epoch_steps, consumed=layout.cursor.draws or 0)
    return following


def _moved_count(loader: "RemoteLoader", remote: Session, count: Count) -> tuple[Progress, Count]:
    cursor, name = loader._progress.cursor, remote.dataset
    if (spot := count.upcoming(cursor)).cursor != cursor:  # set_epoch has gone back.
        cursor, count = spot.cursor, replace(count, loop=spot.loop, step=spot.step, behind=spot.behind, used=False)
    try:
        moved = _carried(loader, remote, cursor)
    except StateError as error:
        moved = _carried(loader, remote, cursor.at_epoch(cursor.epoch + 1))
        reason = str(error).partition("\nTo go on")[0].partition(" To go on")[0]
        logger.warning("%s: the rest of the data's epoch %d is left out. %s", name, cursor.epoch, reason)
    is_recut = (moved.cut, moved.sampler) != (cursor.cut, cursor.sampler)
    if is_recut and count.used and count.step < count.steps and loader._ranked().world_size > 1:
        logger.warning(
            "%s: epoch %d was left at step %d, and the batches change from there. Ranks that left it at another step "
            "now repeat or miss samples.",
            *(name, count.loop, count.step),
        )
    uniform = count.uniform and not (cursor.epoch or cursor.step)
    return Progress(moved, moved.step, moved.consumed), replace(count, uniform=uniform, began=None)


def _carried(loader: "RemoteLoader", remote: Session, cursor: Cursor) -> Cursor:
    """Where the new variant goes on from the cursor. Only in the middle of an epoch can that raise `StateError`."""
    sampling = loader._ranked()
    # The seed may be one of the parameters.
    has_served_seed = sampling.seed is None and cursor.seed == loader._remote.identity.served_seed
    if cursor.step and not cursor.finished:
        layout = remote.adapt(sampling, cursor)
        if has_served_seed and layout.served_seed != cursor.seed:
            raise StateError(
                f"The seed was {cursor.seed}, and is {layout.served_seed}, which gives epoch {cursor.epoch} another "
                f"order.\nTo go on from the next epoch, call set_epoch({cursor.epoch + 1}) before set_params."
            )
        if (layout.cursor.sampler, layout.cursor.roster) != (cursor.sampler, cursor.roster):
            for change in layout.changes:
                logger.warning("%s: going on in the middle of the data's epoch. Changed: %s", remote.dataset, change)
        return layout.cursor
    start = replace(cursor.at_epoch(cursor.epoch + bool(cursor.step)), seed=None if has_served_seed else cursor.seed)
    try:
        layout = remote.adapt(sampling, start)
    except StateError:
        layout = remote.layout(sampling, replace(start, fingerprint=None, sampler=None))
    return layout.cursor.at_epoch(start.epoch)
