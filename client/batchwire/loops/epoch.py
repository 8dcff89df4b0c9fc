"""The loop that takes one of the data's epochs."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from batchwire.delivery.batches import BatchInfo, batches
from batchwire.errors import NotFoundError, StateError
from batchwire.integrations.accelerate import AccelerateLoop
from batchwire.loops import cautions, omissions, reports
from batchwire.loops.ahead import Before
from batchwire.loops.kept import check_kept
from batchwire.progress import Count
from batchwire.streams.prefetch import Prefetcher
from batchwire.wire.messages import SPECULATIVE_STEPS, UNKNOWN, Batch, EpochLayout
from batchwire.wire.settings import Cursor

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader


class EpochLoop:
    """One loop over a loader, which moves the loader's progress as it yields."""

    _repeated = cautions.REPEATED

    def __init__(self, loader: "RemoteLoader") -> None:
        self._loader, self._remote, self._progress = loader, loader._remote, loader._progress
        self._sampling, self._delivery = loader._ranked(), loader._deliver()
        self._count: Count | None = loader._count
        self._params = loader._params
        self._skipped: int | None = None
        self._before = loader._before
        self._accelerate: AccelerateLoop | None = None

    def batches(self, skipped: int | None) -> Generator[Any]:
        progress, cursor, self._skipped = self._progress, self._progress.upcoming(), skipped
        if skipped is not None and skipped != cursor.step:
            refuse_skipping(cursor.epoch, cursor.step, skipped)
            cursor = replace(cursor.at_epoch(cursor.epoch), step=skipped)
        if self._sampling.world_size > 1 and progress.used and progress.named is None:
            streamed = progress.base.place is not None
            if not progress.cursor.finished if streamed else progress.step < (self._loader._steps or 0):
                cautions.warn_of_leaving(progress.base.epoch, progress.step, cursor.epoch)
        with self._running():
            end = yield from self._read(cursor)
        if end.step < (skipped or 0):
            raise StateError(
                f"{skipped} batches were to be skipped, and epoch {end.epoch} has {end.step}. A count of batches does "
                "not say where a stream is: restore the loader's state instead, as RemoteTrainer does."
            )

    def peek(self, step: int) -> Batch:
        progress = self._progress
        cursor = progress.base if self._loader._running else progress.upcoming()
        if cursor.place is not None and self._loader._running and step >= progress.step:
            cursor = progress.cursor
        elif cursor.place is not None and step < cursor.step:
            if cursor.cut_step:
                raise NotFoundError(f"There is no step {step}: with these settings the stream begins at {cursor.step}.")
            cursor = cursor.at_epoch(cursor.epoch)
        found = self._remote.one_batch(self._sampling, cursor, step, self._delivery.allocate)
        if not isinstance(found, Batch):
            raise NotFoundError(f"There is no step {step}: epoch {cursor.epoch} has {found}.")
        return found

    @contextmanager
    def _running(self) -> Iterator[None]:
        loader, meter = self._loader, self._loader._meter
        started = meter.start()
        loader._running += 1
        try:
            with reports.watch(loader):
                yield
            if loader._before is self._before:
                loader._before = None  # The fetch that found the end has taken nothing.
        finally:
            loader._running -= 1
            meter.stop(started)
            if self._accelerate is not None:
                self._accelerate.leave()

    def _read(self, cursor: Cursor, start: int | None = None, stop: int = UNKNOWN) -> Generator[Any, None, Cursor]:
        """One epoch's batches from `start`, or else from the cursor, up to `stop`. Returns the cursor after them."""
        loader, progress, meter = self._loader, self._progress, self._loader._meter
        source, parked = self._remote.open(self._sampling, cursor, self._delivery.allocate, start), False
        notices, attributes = source.stream.warnings, vars(loader)  # Its guard on assignments would slow each batch.
        try:
            layout = self._begin(source)
            base, may_speculate = layout.cursor, not layout.slow_epochs and not layout.streamed
            account = reports.begin(loader, self._remote, self._sampling, layout)
            for message, batch in batches(source, self._delivery, meter, stop):
                step, consumed, indices, skipped, repeated = message[:5]
                if repeated and not skipped:
                    cautions.warn_once(loader, self._repeated, "repeated")
                while notices:
                    cautions.warn_once(loader, notices.popleft())
                if may_speculate and (source.complete or step + SPECULATIVE_STEPS >= layout.steps):
                    may_speculate = False
                    self._remote.speculate(self._sampling, base.at_epoch(base.epoch + 1), self._delivery.allocate)
                attributes["last"] = BatchInfo(base.epoch, step, indices, [*skipped], repeated)
                counted = None if self._count is None else vars(self._count).copy()
                self._before = attributes["_before"] = Before(
                    vars(progress).copy(), counted, self._remote, self._params
                )
                progress.base, progress.step, progress.consumed = base, step + 1, consumed
                progress.place, progress.last = message.place, message.last
                ends_epoch = step + 1 == layout.steps or message.last
                account.take(layout, step, is_last=step + 1 == stop if self._count else ends_epoch)
                if skipped:
                    account.count_skips(layout, step, skipped)
                self._advance(message)
                if step + 1 == stop:
                    # Before the yield, since frameworks never come back for the end of a loop.
                    if parked := not (cursor := progress.cursor).finished:
                        self._remote.park(self._sampling, layout._replace(cursor=cursor), source)
                    yield batch
                    return cursor
                yield batch
            while notices:
                cautions.warn_once(loader, notices.popleft())
            # A rank may have fewer steps than the others, and must still save the same state.
            end = source.stream.end or replace(base, step=layout.epoch_steps, consumed=base.draws or 0)
            progress.base, progress.step, progress.consumed = base, end.step, end.consumed
            progress.place, progress.last = end.place, layout.streamed
            return end
        finally:
            retry = source.stream.retry
            meter.reconnects, retry.outages = meter.reconnects + retry.outages, 0
            if not parked:
                self._remote.release(source)

    def _begin(self, source: Prefetcher) -> EpochLayout:
        loader = self._loader
        loader._meter.asked = time.perf_counter()
        layout = source.get()
        assert isinstance(layout, EpochLayout)
        loader._meter.end_wait()
        self._check(layout)
        cautions.check_mix(loader)
        for warning in layout.warnings:
            cautions.warn_once(loader, warning)
        is_unseeded = self._sampling.seed is None and self._progress.base.seed is None
        self._progress.move_to(layout.cursor, used=True)
        loader._steps = None if layout.streamed else layout.steps
        if is_unseeded:
            omissions.check_seed(loader, layout)
        if loader._is_offloaded:
            check_kept(loader)
            omissions.check_twins(loader, layout)
            omissions.check_spurious_shuffle(loader, layout)
        epoch = layout.cursor.epoch if self._count is None else self._count.loop
        omissions.check_epoch(loader, layout, epoch, self._skipped)
        if self._accelerate is None:
            told = loader._told.get(self._sampling.world_size)
            self._accelerate = AccelerateLoop.join(loader, told, partial(cautions.warn_once, loader))
        if self._accelerate is not None:
            if layout.cursor.cut is not None:
                self._accelerate.check_ulysses(layout.cursor.cut, self._sampling.even_batches)
            self._accelerate.begin(layout, partial(_fewest_steps, loader, layout))
        return layout

    def _check(self, layout: EpochLayout) -> None:
        cautions.check_length(self._loader, layout, self._loader._told.get(self._sampling.world_size))

    def _advance(self, batch: Batch) -> None:
        if self._accelerate is not None:
            self._accelerate.advance(batch)


def refuse_skipping(epoch: int, step: int, skipped: int) -> None:
    if step:
        raise StateError(
            f"The restored state is at step {step} of epoch {epoch}, and {skipped} batches were to be skipped. "
            "A restored loader goes on by itself: loop over it without skip_first_batches."
        )


def _fewest_steps(loader: "RemoteLoader", layout: EpochLayout) -> int | None:
    """Of any rank. `None` where ranks may differ, and only the end of the stream will tell."""
    sampling, cut = loader._ranked(), layout.cursor.cut
    if sampling.even_batches or sampling.world_size == 1 or (cut is not None and cut.drop_last):
        return layout.epoch_steps
    if layout.streamed:
        return None
    return loader._remote.layout(replace(sampling, rank=sampling.world_size - 1), layout.cursor).steps
