"""A loader's move to another variant: after `set_params`, or once the server has reloaded its code.

A move gives the loader a new session and a new progress, so a loop that has yet to be closed writes only to the old.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchwire.errors import StateError
from batchwire.loops.cautions import check_divided
from batchwire.wire.params import Variant, pack_params, to_text

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

logger = logging.getLogger("batchwire")


def set_params(loader: "RemoteLoader", changes: Mapping[str, Any]) -> None:
    before = loader._params
    after = before.with_pending(pack_params(changes))
    if (wanted := to_text(after.wanted)) != loader._remote.params and loader._progress.base.fingerprint is not None:
        loader._remote.build(loader._remote.variant._replace(params=wanted))  # So that a refusal comes from this call.
    loader._params = after
    try:
        follow_params(loader)
    except BaseException:
        loader._params = before
        raise


def follow_params(loader: "RemoteLoader", begins: bool = False) -> None:
    """Applies pending changes, unless the loop that they must wait for still has batches."""
    params = loader._params
    if not params.pending or (_is_in_loop(loader) and not begins) or (params.waits and _resumes(loader)):
        return
    if (wanted := to_text(params.wanted)) != loader._remote.params:
        _move(loader, loader._remote.variant._replace(params=wanted))
    loader._params = params.applied()


def begin_loop(loader: "RemoteLoader") -> None:
    """Settles the variant of the loop that is about to begin."""
    remote = loader._remote
    if (known := remote.identity.code) and not _resumes(loader):
        sampling, count = loader._ranked(), loader._count
        epoch = loader._progress.upcoming().epoch if count is None else count.upcoming(loader._progress.cursor).loop
        wanted = to_text(loader._params.wanted)
        if (code := remote.code_for(wanted, sampling, epoch)) != known:
            _move(loader, Variant(wanted, code))
            logger.warning("%s: the server's code has changed, and epoch %d takes the new.", remote.dataset, epoch)
    follow_params(loader, begins=True)


def _is_in_loop(loader: "RemoteLoader") -> bool:
    """Frameworks stop at `len()`, and leave a loop open after its last batch."""
    progress, count = loader._progress, loader._count
    if not loader._running or not progress.used:
        return False
    if count is not None:
        return count.used and count.step < count.steps
    return not progress.last if loader._steps is None else progress.step < loader._steps


def _resumes(loader: "RemoteLoader") -> bool:
    """Whether the next loop is the rest of a restored one."""
    count = loader._count
    return bool((loader._progress.upcoming() if count is None else count.upcoming(loader._progress.cursor)).step)


def _move(loader: "RemoteLoader", variant: Variant) -> None:
    old, progress, count = loader._remote, loader._progress, loader._count
    remote = old.successor(variant)
    check_divided(loader, remote)
    cursor = progress.upcoming() if count is None and progress.used else progress.cursor
    if cursor.fingerprint is not None:
        if not cursor.step and cursor.seed == old.identity.served_seed:
            cursor = replace(cursor, seed=None)  # The seed may be one of the parameters.
        try:
            layout = remote.adapt(loader._ranked(), cursor)
            moved = layout.cursor
        except StateError:
            if cursor.step and not cursor.finished:
                raise
            start = cursor.at_epoch(cursor.epoch + bool(cursor.step))
            moved = remote.layout(loader._ranked(), replace(start, fingerprint=None, sampler=None)).cursor
        if not moved.step:
            moved = moved.at_epoch(moved.epoch)
        elif moved.place is not None and cursor.finished:
            moved = replace(moved, draws=moved.consumed)
        progress = replace(progress)
        named = progress.named
        progress.move_to(moved, used=False)
        progress.named = named
        if count is not None:
            count = replace(count, uniform=count.uniform and not (count.loop or count.step), began=None)
    old.release_spare()
    loader._remote, loader._progress, loader._count = remote, progress, count
    loader._steps, loader._has_moved = None, True
