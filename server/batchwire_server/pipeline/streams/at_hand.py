"""The rows of a streamed dataset that a worker has at hand, as a small map-style dataset.

So seeding, skipping, collation, fingerprints and previews treat a stream as they do any other dataset.
"""

import copy
import pickle
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Any

from batchwire.errors import DataError
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.streams.mixed import MixedStream
from batchwire_server.pipeline.streams.sharded import BadRecord, DamagedShard, Record, Sharded
from batchwire_server.sampling.streams.facts import CHUNKS_IN_WINDOW
from batchwire_server.sampling.streams.rows import Row

_FIRST_ROWS = 8  # Of each part.
_MOST_LEFT_OUT = 4096
_MOST_DAMAGED = 20  # Shards before those rows. More means that the reading is wrong, and not the data.

LaneRows = Iterable[tuple[str, list[bytes]]]  # The first rows of each iterable part, which only lanes may read.


class RowsAtHand:
    """The stream's first few samples or, while a job runs, that job's. Negative indices are always the first few."""

    def __init__(self, pipeline: Pipeline, lane_rows: LaneRows) -> None:
        is_mix = isinstance(pipeline.dataset, MixedStream)
        parts: dict[str, Pipeline] = pipeline.dataset.parts if is_mix else {"": pipeline}
        self.parts = {name: part.dataset if isinstance(part.dataset, Sharded) else None for name, part in parts.items()}
        self._lane_rows = lane_rows
        self.transforms = {name: [part.transform, *[pipeline.transform] * is_mix] for name, part in parts.items()}
        self._skips = pipeline.on_error == "skip"
        self._held: dict[int, Row] = {}

    @cached_property
    def _first(self) -> list[Row]:
        rows = {name: first_rows(part, self._skips) for name, part in self.parts.items() if part is not None}
        rows.update(self._lane_rows)
        each = [[(name, row) for row in rows.get(name, ())] for name in self.parts]
        return [row for row in chain.from_iterable(zip_longest(*each)) if row is not None]

    @contextmanager
    def holding(self, rows: dict[int, Row]) -> Iterator[None]:
        self._held = rows
        try:
            yield
        finally:
            self._held = {}

    def __len__(self) -> int:
        return len(self._first)

    def __getitem__(self, index: int) -> Any:
        name, row = self._held[index] if self._held and index >= 0 else self._first[index]
        sample = part.load(row) if isinstance(part := self.parts[name], Sharded) else pickle.loads(row)
        for transform in self.transforms[name]:
            sample = sample if transform is None or sample is None else transform(sample)
        return sample


def first_samples(pipeline: Pipeline, lane_rows: LaneRows = ()) -> Pipeline:
    """A map-style pipeline with a streamed one's settings, whose dataset is `RowsAtHand`. It reads when first used."""
    small = copy.copy(pipeline)
    small.dataset, small.transform = RowsAtHand(pipeline, lane_rows), None
    small.defaults = replace(pipeline.defaults, sampler=None, loader=None)
    return small


def first_rows(dataset: Sharded, skips: bool) -> list[bytes]:
    with closing(_records(dataset, skips)) as records:
        # The options may leave out all of the first few, as a short `max_length` does.
        for _ in range(_MOST_LEFT_OUT // _FIRST_ROWS):
            first = list(islice(records, _FIRST_ROWS))
            made = dataset.prepare(first) if first else ()
            if not made or not all(isinstance(row, BadRecord) and not row.is_fault for row in made):
                break
    return [row for row in made if isinstance(row, bytes)][:_FIRST_ROWS]


def _records(dataset: Sharded, skips: bool) -> Generator[bytes]:
    damaged = 0
    for number, (_, size, splittable) in enumerate(dataset.shards):
        step = max(2**16, dataset.window_bytes // CHUNKS_IN_WINDOW if splittable else size)
        try:
            for start in range(0, max(size, 1), step):
                records = dataset.read(number, start, min(start + step, size))
                yield from (record.data for record in records if isinstance(record, Record))
        except DamagedShard as error:
            if not skips:
                raise
            if (damaged := damaged + 1) == _MOST_DAMAGED:
                raise DataError(
                    f"{damaged} of the first shards cannot be read, which is too many to skip. {error}"
                ) from None
