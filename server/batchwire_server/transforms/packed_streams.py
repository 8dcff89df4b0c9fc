"""Streamed documents, packed a group at a time. Checkpoints count these rows, so the groups' sizes cannot change."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from torch.utils.data import IterableDataset

from batchwire.errors import DataError
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES, user_traceback
from batchwire_server.pipeline.streams.sharded import BadRecord, Record, Sharded
from batchwire_server.pipeline.torch_internals import worker_dataset
from batchwire_server.pipeline.transformed import apply_transform
from batchwire_server.transforms.documents import Integers
from batchwire_server.transforms.packed_groups import Document, Packer

_GROUP_ROWS = 64  # A group's last row is half empty on average, which wastes 0.8% of this many.
_MOST_TOKENS = 2**21  # In a group, so that one with very long rows still takes only seconds.
_TOKEN_WEIGHT = 4  # Characters of text.
_LEAST_WEIGHT = 16
_MOST_BAD = 1000  # For each good document. Past that a group ends, so that the server hears of them.


def _group_tokens(packer: Packer) -> int:
    return max(min(_GROUP_ROWS * packer.row_length, _MOST_TOKENS), 4 * packer.row_length)


def _weight(sample: Any) -> int:
    """That of its tokens, or else of its longest field. Its size in bytes may differ between machines."""
    if isinstance(sample, Mapping):
        fields = [sample["input_ids"]] if "input_ids" in sample else sample.values()
        return max(map(_weight, fields), default=0)
    if isinstance(sample, str | bytes):
        return len(sample)
    if isinstance(sample, list | tuple) and sample and not isinstance(sample[0], Integral):
        return sum(map(_weight, sample))
    is_sequence = isinstance(sample, list | tuple) or getattr(sample, "ndim", 0) > 0
    return _TOKEN_WEIGHT * len(sample) if is_sequence else 0


class PackedShards(Sharded):
    """Another sharded dataset, with each group of its records packed into rows."""

    def __init__(self, pipeline: Pipeline, packer: Packer) -> None:
        inner: Sharded = pipeline.dataset
        self.documents, self.transform, self.packer = inner, pipeline.transform, packer
        self.shards, self.window_bytes, self.is_builtin = inner.shards, inner.window_bytes, inner.is_builtin
        self.versions, self.unit_bytes = inner.versions, inner.unit_bytes
        self.group_weight = max(inner.group_weight or 0, _TOKEN_WEIGHT * _group_tokens(packer))
        self.recipe = f"{inner.recipe} packed({packer.row_length}, {packer.pad_value}, {packer.separator})"
        self.recipe += "".join(f" without {name}" for name in packer.unused)

    def read(self, shard: int, start: int, stop: int) -> Iterator[Record | BadRecord]:
        records = self.documents.read(shard, start, stop)
        if self.is_builtin or self.documents.group_weight is not None:
            return records
        # A user's samples all weigh the same, which would make a group of one row or of thousands.
        return (one if isinstance(one, BadRecord) else self._weighed(one) for one in records)

    def _weighed(self, record: Record) -> Record:
        return Record(record.data, max(_LEAST_WEIGHT, _weight(self.documents.load(record.data))))

    def prepare(self, records: list[bytes]) -> Sequence[bytes | BadRecord]:
        read = [
            row if isinstance(row, BadRecord) else _document(self.packer, partial(self._sample, row), number)
            for number, row in enumerate(self.documents.prepare(records))
        ]
        bad = [one for one in read if isinstance(one, BadRecord)]
        return [*bad, *self.packer.pack([one for one in read if not isinstance(one, BadRecord)])]

    def peek(self, record: bytes) -> Any:
        return self.documents.peek(record)

    def _sample(self, row: bytes) -> Any:
        return apply_transform(self.transform, self.documents.load(row))

    def load(self, row: bytes) -> dict[str, Integers]:
        return self.packer.load(row)


class PackedIterable(IterableDataset[Any]):
    """Another iterable dataset, packed within each pass over it, and so within each lane.

    It has no `state_dict`: that of the documents lies ahead of the rows, by what is left of a group.
    """

    def __init__(self, pipeline: Pipeline, packer: Packer) -> None:
        self.documents, self.transform, self.packer = pipeline.dataset, pipeline.transform, packer

    def __iter__(self) -> Iterator[dict[str, Integers] | BadRecord]:
        """A group's bad documents come as one `BadRecord`, since an iterator that has raised cannot go on."""
        with worker_dataset(self.documents):
            samples = enumerate(self.documents)
        is_over = False
        while not is_over:
            with worker_dataset(self.documents):
                group, bad, is_over = self._group(samples)
            if bad:
                yield BadRecord(f"{len(bad):,} documents are bad. " * (len(bad) > 1) + bad[0].message)
            yield from map(self.packer.load, self.packer.pack(group))

    def _group(self, samples: Iterator[tuple[int, Any]]) -> tuple[list[Document], list[BadRecord], bool]:
        """The next documents, those among them that are bad, and whether they were the last."""
        group: list[Document] = []
        bad, room = [], _group_tokens(self.packer)
        for number, sample in samples:
            read = _document(self.packer, partial(apply_transform, self.transform, sample), number)
            if isinstance(read, BadRecord):
                bad.append(read)
            else:
                group.append(read)
                room -= len(read[0])
            if room <= 0 or len(bad) > _MOST_BAD * (1 + len(group)):
                return group, bad, False
        return group, bad, True


def refuse_bad(row: Any) -> Any:
    """The transform of a `PackedIterable`, through which the server raises or skips a bad document."""
    if isinstance(row, BadRecord):
        raise DataError(row.message)
    return row


def _document(packer: Packer, load: Callable[[], Any], number: int) -> Document | BadRecord:
    try:
        sample = load()
    except USER_FAILURES as error:
        summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
        return BadRecord(f"A document to pack raised {summary:.300}.\n\nIn the worker:\n{user_traceback(error)}")
    return BadRecord("A document to pack is None.") if sample is None else packer.document(sample, number)
