"""The loop of a loader with `steps_per_epoch`, which runs on across the data's own epochs.

A loop that is left early is over all the same, and the next one skips the rest of it. So ranks that leave at different
steps begin the next loop together.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from batchwire.errors import NotFoundError, SettingsError
from batchwire.loops import cautions
from batchwire.loops.epoch import EpochLoop, refuse_skipping
from batchwire.progress import Count, Spot
from batchwire.wire.messages import Batch, EpochLayout
from batchwire.wire.settings import Cursor

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader


class CountedLoop(EpochLoop):
    """One loop of exactly `steps_per_epoch` steps, less those that a restored state has taken."""

    _repeated = cautions.REPEATED_IN_COUNT
    _count: Count

    def __init__(self, loader: "RemoteLoader") -> None:
        super().__init__(loader)
        self._begun = False

    def batches(self, skipped: int | None) -> Generator[Any]:
        count, spot = self._count, self._count.upcoming(self._progress.cursor)
        if skipped is not None and skipped != spot.step:
            refuse_skipping(spot.loop, spot.step, skipped)
            spot = count.way_to(spot.loop, skipped, self._progress.cursor)
        if self._sampling.world_size > 1 and count.used and count.named is None and count.step < count.steps:
            cautions.warn_of_leaving(count.loop, count.step, spot.loop)
        self._spot, self._step, self._skipped = spot, spot.step, skipped
        if spot.step == count.steps:
            count.move_to(spot, used=True)
            self._progress.move_to(spot.cursor, used=True)
        cursor, behind = spot.cursor, spot.behind
        with self._running():
            while self._step < count.steps:
                cursor, behind = self._approach(cursor, behind)
                self._spot, start = Spot(spot.loop, self._step, cursor, behind), cursor.step + behind
                cursor = yield from self._read(cursor, start if behind else None, start + count.steps - self._step)
                if self._step < count.steps:
                    count.behind = behind = max(0, start - cursor.step)
                    self._check_steps(cursor.epoch, cursor.step)

    def peek(self, step: int) -> Batch:
        """`step` counts from the loop's first batch, which after a resume is not step 0: that lies behind the state."""
        count, cursor = self._count, self._progress.cursor
        first = count.began if self._loader._running and count.began else count.upcoming(cursor)
        if first.step + step >= count.steps:
            raise NotFoundError(f"There is no step {step}: epoch {first.loop} has {count.steps - first.step}.")
        spot = count.way_to(first.loop, first.step + step, cursor)
        cursor, behind = spot.cursor, spot.behind
        while True:
            cursor, behind = self._approach(cursor, behind)
            found = self._remote.one_batch(self._sampling, cursor, cursor.step + behind, self._delivery.allocate)
            if isinstance(found, Batch):
                return found
            self._check_steps(cursor.epoch, found)
            cursor, behind = cursor.at_epoch(cursor.epoch + 1), cursor.step + behind - found

    def _approach(self, cursor: Cursor, behind: int) -> tuple[Cursor, int]:
        """Passes the epochs that are known to end within `behind` steps. A stream's must be read to tell."""
        if cursor.finished:
            cursor = cursor.at_epoch(cursor.epoch + 1)
        while behind and not (layout := self._remote.layout(self._sampling, cursor)).streamed:
            found, steps = layout.cursor, layout.epoch_steps
            if cursor.step + behind < steps:
                break
            self._check_steps(cursor.epoch, steps)
            # Where the order rests on arithmetic alone, every whole epoch is as long as this one.
            is_typical = self._count.uniform and not (cursor.step or found.order or self._sampling.max_tokens)
            epochs = behind // steps if is_typical else 1
            cursor, behind = found.at_epoch(cursor.epoch + epochs), cursor.step + behind - epochs * steps
        return cursor, behind

    def _check_steps(self, epoch: int, steps: int) -> None:
        if not steps:
            raise SettingsError(
                f"Epoch {epoch} of {self._remote.dataset!r} has no batch, so steps_per_epoch={self._count.steps} "
                "cannot be reached. The data is empty, or drop_last drops all of it: lower batch_size."
            )

    def _check(self, layout: EpochLayout) -> None:
        count, sampling, cut = self._count, self._sampling, layout.cursor.cut
        if sampling.world_size > 1 and not sampling.even_batches and not (cut is not None and cut.drop_last):
            raise SettingsError(
                "With even_batches=False some ranks lack the last step of the data's epoch, and steps_per_epoch "
                "would take them out of step. Leave even_batches on, or pass drop_last=True."
            )
        if self._spot.cursor.cut not in (None, cut):
            count.uniform = False
        if not self._begun:
            self._begun = True
            count.move_to(self._spot, used=True)
        count.behind = self._spot.behind

    def _advance(self, batch: Batch) -> None:
        count = self._count
        self._step += 1
        count.loop, count.step, count.behind = self._spot.loop, self._step, 0
        if self._accelerate is not None:
            self._accelerate.advance(batch, self._step == count.steps)
