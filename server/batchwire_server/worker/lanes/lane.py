"""The work of a lane: batches from one pass, and the replay that finds its place again."""

import pickle
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from batchwire.errors import BatchwireError, DataError
from batchwire.wire.codec.encode import Piece, encode_batch
from batchwire.wire.codec.palettes import Palettes
from batchwire_server.faults import CollationError, Reason
from batchwire_server.ipc.jobs import MAX_BAD_RUN
from batchwire_server.ipc.lane_jobs import LaneResult, Made, PassSpec, ReadLane, Replay
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES, user_traceback
from batchwire_server.pipeline.generators import set_global_states
from batchwire_server.sampling.keys import derive_key
from batchwire_server.worker.batches import Write
from batchwire_server.worker.lanes.marks import mark
from batchwire_server.worker.lanes.passes import Pass
from batchwire_server.worker.lanes.shortcuts import Recorded, Recorder, extended
from batchwire_server.worker.preview.document import preview_json

_MARKED = 3  # The last samples of a lane, whose marks make its digest.
_JOB_SECONDS = 0.02
_JOB_BYTES = 4 * 2**20
_REPLAY_SECONDS = 0.2
_WATCHED = 2**16  # The first samples of a lane that may overlap with others.


class Lane:
    """One pass, and how far it has come."""

    def __init__(self, pipeline: Pipeline, spec: PassSpec, lane: int, max_bytes: int) -> None:
        self._spec, self._lane, self._max_bytes = spec, lane, max_bytes
        self._pass = Pass(spec.name, pipeline, spec.seed, spec.epoch, lane, spec.facts.lanes)
        self._preparation: Iterator[None] | None = self._pass.prepare(spec.facts.carries_over)
        self._items = self._pass.items()
        self._marks: deque[str] = deque(maxlen=_MARKED)
        self._taken = self._bad_run = 0
        self._ended, self._is_forgetting = False, spec.facts.forgets
        can_skip = spec.facts.repeats and not spec.facts.replays_work and self._pass.keyed is None
        self._recorder = Recorder(self._pass.dataset if can_skip else None)
        self._shortcut: Iterator[None] = iter(())
        self._palettes: Palettes | None = None  # While they are wanted.

    def run(self, job: Replay | ReadLane, write: Write) -> LaneResult:
        result, started = LaneResult(), time.perf_counter()
        try:
            if isinstance(job, Replay):
                self._shortcut = self._shortcut if job.shortcut is None else self._follow(job.shortcut)
                result.is_ready = self._replay(job.count, started + _REPLAY_SECONDS)
            else:
                self._read(job, result, write, started + _JOB_SECONDS)
        except BatchwireError as error:
            result.error = error
        result.taken, result.digest, result.ended = self._taken, self._digest(), self._ended
        result.seconds = time.perf_counter() - started
        return result

    def _digest(self) -> int:
        return derive_key("".join(self._marks), self._lane, self._taken) if self._taken else 0

    def _replay(self, count: int, deadline: float) -> bool:
        if self._preparation is not None:
            if any(time.perf_counter() > deadline for _ in self._preparation):
                return False
            self._preparation = None
            if self._pass.needs_history:
                self._pass.leftovers.watch()
        if any(time.perf_counter() > deadline for _ in self._shortcut):
            return False
        while self._taken < count and not self._ended:
            left = count - self._taken
            if self._spec.facts.replays_work:
                self._finish(self._take(min(left, self._spec.batch_size)), is_dry=True)
            else:
                self._take(1, is_marked=left <= _MARKED)
            if time.perf_counter() > deadline:
                return False
        return True

    def _follow(self, shortcut: bytes) -> Iterator[None]:
        recorded, trail = Recorded(*pickle.loads(shortcut)), ""
        self._pass.user.call("load_state_dict", self._pass.dataset.load_state_dict, pickle.loads(recorded.state))
        self._taken = recorded.at
        while self._taken < recorded.trail_end and not self._ended:
            samples = self._take(1)
            if self._taken == recorded.trail_start:
                set_global_states(recorded.generators)
            elif self._taken > recorded.trail_start:
                trail = extended(trail, samples)
            yield
        if trail != recorded.trail:
            raise DataError("Other samples follow it than before.")

    def _read(self, job: ReadLane, result: LaneResult, write: Write, deadline: float) -> None:
        size, written = self._spec.batch_size, 0
        self._palettes = (self._palettes or Palettes()) if job.palette else None
        while not self._ended and len(result.made) < job.most:
            started, items = time.perf_counter(), self._take(size)
            if not self._ended:
                shortcut = self._recorder.after(items, self._taken, time.perf_counter() - started)
                result.shortcut = shortcut or result.shortcut
            if self._spec.facts.may_overlap and self._taken <= _WATCHED:
                result.marks += map(mark, items)
            if items and (len(items) == size or not self._spec.drop_last):
                pieces, skipped = self._finish(items, is_dry=len(result.made) < job.dry)
                written = write(pieces) if pieces else written
                unfit = self._palettes is not None and self._palettes.failing
                result.made.append(Made(self._taken, self._digest(), len(items), tuple(skipped), written, unfit))
            if written > _JOB_BYTES or time.perf_counter() > deadline:
                break
        if self._ended and self._spec.facts.replays_work and self._pass.forgets_work:
            result.warnings.append(
                f"{self._spec.name}: the work on its samples keeps state between batches, which a local loader carries "
                "into the next epoch. Here each epoch runs a fresh copy. Take the epoch from a set_epoch(epoch) method."
            )
        leftovers = self._pass.leftovers
        lost = leftovers.lost(self._spec.facts.carries_over) if self._ended else []
        if self._pass.needs_history:
            lost += [*leftovers.dropped, *["the dataset"] * self._is_forgetting]
        if lost:
            leftovers.dropped, self._is_forgetting = set(), False
            result.warnings.append(
                f"{self._spec.name}: a pass changes {min(lost)}, but each epoch runs a fresh copy, so every epoch "
                "may get the same order. Take the epoch from a set_epoch(epoch) method."
            )

    def _take(self, count: int, is_marked: bool = True) -> list[Any]:
        items: list[Any] = []
        try:
            items.extend(islice(self._items, count))
            if is_marked:
                self._marks.extend(map(mark, items[-_MARKED:]))
        except USER_FAILURES as error:
            failure = self._pass.user.failure(f"Sample {self._taken + len(items):,} in lane {self._lane}", error)
            if not self._pass.user.skips:
                raise failure from None
            advice = 'on_error="skip" cannot help an iterator that has raised. Catch the fault in it, and yield None.'
            raise DataError(f"{failure}\n\n{advice}") from None
        self._taken += len(items)
        self._ended = len(items) < count
        return items

    def _finish(self, items: list[Any], is_dry: bool) -> tuple[Sequence[Piece], list[tuple[int, str]]]:
        """The pieces of their batch, and the items skipped. A dry one is worked on only where that has an effect."""
        spec, first = self._spec, self._taken - len(items)
        collates = not is_dry or spec.facts.replays_work
        if not items or not (collates or self._pass.user.skips):
            return (), []
        what = f"samples {first:,} to {self._taken - 1:,} in lane {self._lane}"
        with self._pass.seeded(first):
            samples, skipped = self._load(items, first)
            if not samples or not collates:
                return (), skipped
            # A copy, since a collate function may sort its list.
            batch = samples if spec.part is not None else self._pass.collate(list(samples), what)
            return () if is_dry else self._encode(batch, samples, what), skipped

    def _load(self, items: list[Any], first: int) -> tuple[list[Any], list[tuple[int, str]]]:
        samples, skipped, user = [], [], self._pass.user
        for at, item in enumerate(items):
            try:
                sample, fault = self._pass.load(item, transforms=self._spec.part is None), "is None"
            except USER_FAILURES as error:
                if not user.skips:
                    raise user.failure(f"Sample {first + at:,} in lane {self._lane}", error) from None
                sample, fault = None, Reason.of(f"raised {type(error).__name__}: {error!s:.300}", user_traceback(error))
            if sample is not None or not user.skips:
                samples.append(sample)
                self._bad_run = 0
                continue
            skipped.append((at, fault))
            self._bad_run += 1
            if self._bad_run > MAX_BAD_RUN:
                raise DataError(
                    f"More than {MAX_BAD_RUN:,} samples in a row are bad in lane {self._lane} of {self._spec.name!r}. "
                    f"Sample {first + at:,} {fault}"
                )
        return samples, skipped

    def _encode(self, batch: Any, samples: list[Any], what: str) -> Sequence[Piece]:
        spec = self._spec
        try:
            if spec.part is not None:
                return [pickle.dumps([pickle.dumps(sample) for sample in batch])]
            if spec.preview is not None:
                place = {"dataset": spec.dataset, "epoch": spec.epoch, "indices": [0] * len(samples)}
                return [preview_json(place, batch, self._pass.pipeline, spec.preview, samples)]
            return encode_batch(batch, {}, spec.encodings, self._max_bytes, self._palettes)
        except BatchwireError as error:
            kind = CollationError if isinstance(error, DataError) else type(error)
            raise kind(f"Cannot send {what} of {spec.name!r}: {error}") from None
        except USER_FAILURES as error:
            raise self._pass.user.failure(f"Sending {what}", error, CollationError) from None
