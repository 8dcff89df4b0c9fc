"""A trial of an iterable dataset: its first samples, read in a process that is then thrown away."""

import pickle
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from batchwire.wire.codec.fields import flatten, outline
from batchwire_server.forking import Forked
from batchwire_server.pipeline.definition import Pipeline, has_lanes
from batchwire_server.pipeline.fetcher import USER_FAILURES
from batchwire_server.pipeline.generators import owned_states, put_back
from batchwire_server.pipeline.snapshots import Snapshot
from batchwire_server.pipeline.streams.mixed import MixedStream
from batchwire_server.pipeline.torch_internals import LaneInfo
from batchwire_server.sampling.keys import digest
from batchwire_server.worker.lanes.leftovers import TASTED, undo
from batchwire_server.worker.lanes.marks import mark
from batchwire_server.worker.lanes.passes import Pass
from batchwire_server.worker.trials.digests import Digester

FIRST = 8  # Samples, which the fingerprint covers.
_MAX_FIELDS = 64
_BATCHES = 3


class Reading(NamedTuple):
    """The start of one lane."""

    marks: list[str]
    ended: bool = False
    failure: str | None = None
    was_asked: bool = False  # The dataset looked at which worker it is.
    drew: bool = False  # From a generator of its own.


class Work(NamedTuple):
    """What becomes of the first samples."""

    fields: dict[str, dict[str, Any]]  # Of a batch of one.
    probe: dict[str, str]
    keeps_state: bool = False


def content_of(reading: Reading | None) -> str:
    """As the second part of a fingerprint, which is empty where nothing is known."""
    if reading is None or not (reading.ended or len(reading.marks) >= FIRST):
        return ""
    return f"{digest(*map(str.encode, reading.marks[:FIRST]))}.{'0' * 8}.{'0' * 8}"


class Trial:
    """One lane of epoch 0."""

    def __init__(self, name: str, pipeline: Pipeline, lane: int = 0, lanes: int = 1) -> None:
        self._pass = Pass(name, pipeline, 0, 0, lane, lanes)
        self._first: list[Any] = []
        self._marks: list[str] = []
        self._items: Iterator[Any] = iter(())
        self._states: dict[Any, str] = {}

    def first(self) -> Reading:
        def items() -> Iterator[Any]:
            list(self._pass.prepare(carries_over=False))
            self._states = owned_states(self._pass.source)
            yield from self._pass.items()

        LaneInfo.was_asked, self._items = False, items()
        return self._read(FIRST)

    def more(self, count: int, seconds: float) -> Reading:
        return self._read(count, time.monotonic() + seconds)

    def again(self) -> Reading:
        """The start of a second pass over the same copy."""

        def items() -> Iterator[Any]:
            self._pass.set_epoch(0)
            self._pass.seed_lane(0)
            yield from self._pass.items()

        # The first is kept, since closing one of Hugging Face's sleeps for seconds.
        self._earlier, self._items, self._marks = self._items, items(), []
        return self._read(FIRST)

    def undone(self) -> Reading | None:
        """The start of a pass after another was begun and taken back. `None` if that cannot be done."""
        list(self._pass.prepare(carries_over=False))
        snapshot = Snapshot(self._pass.source)
        with put_back(self._pass.source), suppress(*USER_FAILURES), closing(self._pass.items()) as items:
            list(islice(items, TASTED + 1))
        return self.again() if undo(snapshot.changes()) else None

    def _read(self, count: int, deadline: float = float("inf")) -> Reading:
        ended, failure = False, None
        try:
            while len(self._marks) < count and time.monotonic() < deadline:
                self._marks.append(mark(item := next(self._items)))
                self._first += [item] * (len(self._first) < FIRST)
        except StopIteration:
            ended = True
        except USER_FAILURES as error:
            failure = f"{type(error).__name__}: {error!s:.300}"
        drew = owned_states(self._pass.source) != self._states
        return Reading(self._marks, ended, failure, LaneInfo.was_asked, drew)

    def work(self, is_replayed: bool) -> Work:
        """The probe is of the third small batch, made after the two before it or, as after a replay, without them."""
        size = 1 if self._pass.pipeline.defaults.unbatched else 2
        starts = range(0, len(self._first), size)[:_BATCHES]
        work = Work({}, {})
        with suppress(*USER_FAILURES):
            for start in () if is_replayed else starts[:-1]:
                self._batch(start, size)
            snapshot = None if is_replayed or len(starts) < _BATCHES else Snapshot(self._pass.work)
            found = Digester()(self._batch(starts[-1], size), dtypes=True)
            probe = {key.path: one for key, one in islice(found.items(), _MAX_FIELDS) if key.kind == "field"}
            work = Work({}, probe, snapshot is not None and bool(snapshot.changes()))
        for start in range(len(self._first) if is_replayed else 0):
            with suppress(*USER_FAILURES):
                leaves = islice(flatten(self._batch(start, 1)), _MAX_FIELDS)
                return work._replace(fields={path: outline(leaf) for path, leaf in leaves})
        return work

    def rows(self) -> list[bytes]:
        rows = []
        for start, item in enumerate(self._first):
            with suppress(*USER_FAILURES), self._pass.seeded(start):
                sample = self._pass.load(item, transforms=False)
                rows += [pickle.dumps(sample)] * (sample is not None)
        return rows

    def _batch(self, start: int, size: int) -> Any:
        with self._pass.seeded(start):
            return self._pass.collate(list(map(self._pass.load, self._first[start : start + size])), "")


def first_rows(pipeline: Pipeline) -> Iterator[tuple[str, list[bytes]]]:
    """Those of each iterable part of a mix. A fetcher cannot see into this generator, and so leaves the parts alone."""
    for name, part in pipeline.dataset.parts.items() if isinstance(pipeline.dataset, MixedStream) else ():
        if has_lanes(part.dataset):
            with closing(Forked(partial(Trial, name, part))) as trial:
                trial.call("first")
                trial.call("rows")
                rows = trial.answer() and trial.answer()
            yield name, rows or []
