"""Streamed documents, packed a group at a time. Checkpoints count these rows, so the groups' sizes cannot change."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from torch.utils.data import IterableDataset

from batchwire.errors import DataError
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES
from batchwire_server.pipeline.streams.sharded import BadRecord, Record, Sharded
from batchwire_server.pipeline.torch_internals import worker_dataset
from batchwire_server.pipeline.transformed import apply_transform
from batchwire_server.transforms.documents import Integers
from batchwire_server.transforms.packed_groups import Document, Packer

_GROUP_ROWS = 64  # A group's last row is half empty on average, which wastes 0.8% of this many.
_MOST_TOKENS = 2**21  # In a group, so that one with very long rows still takes only seconds.
_TOKEN_WEIGHT = 4  # Characters of text.
_LEAST_WEIGHT = 16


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
        read = [self._document(row, number) for number, row in enumerate(self.documents.prepare(records))]
        bad = [one for one in read if isinstance(one, BadRecord)]
        return [*bad, *self.packer.pack([one for one in read if not isinstance(one, BadRecord)])]

    def _document(self, row: bytes | BadRecord, number: int) -> Document | BadRecord:
        if isinstance(row, BadRecord):
            return row
        try:
            sample = apply_transform(self.transform, self.documents.load(row))
        except USER_FAILURES as error:
            return _raised(error)
        return _NONE if sample is None else self.packer.document(sample, number)

    def load(self, row: bytes) -> dict[str, Integers]:
        return self.packer.load(row)


class PackedIterable(IterableDataset[Any]):
    """Another iterable dataset, packed within each pass over it, and so within each lane.

    It has no `state_dict`: that of the documents lies ahead of the rows, by what is left of a group.
    """

    def __init__(self, pipeline: Pipeline, packer: Packer) -> None:
        self.documents, self.transform, self.packer = pipeline.dataset, pipeline.transform, packer
        self.skips = pipeline.on_error == "skip"

    def __iter__(self) -> Iterator[dict[str, Integers] | BadRecord]:
        """In skip mode a bad document comes as a `BadRecord`, since an iterator that has raised cannot go on."""
        with worker_dataset(self.documents):
            samples = enumerate(self.documents)
        is_over = False
        while not is_over:
            with worker_dataset(self.documents):
                group, bad, is_over = self._group(samples)
            yield from bad
            yield from map(self.packer.load, self.packer.pack(group))

    def _group(self, samples: Iterator[tuple[int, Any]]) -> tuple[list[Document], list[BadRecord], bool]:
        """The next documents, those among them that are bad, and whether they were the last."""
        group, bad, room = [], [], _group_tokens(self.packer)
        for number, sample in samples:
            try:
                sample = apply_transform(self.transform, sample)
            except USER_FAILURES as error:
                if not self.skips:
                    raise
                sample = _raised(error)
            if sample is None and not self.skips:
                raise DataError(_NONE.message)
            if sample is None or isinstance(sample, BadRecord):
                bad.append(sample or _NONE)
                room -= 1
            else:
                group.append(self.packer.document(sample, number))
                room -= len(group[-1][0])
            if room <= 0:
                return group, bad, False
        return group, bad, True


def refuse_bad(row: Any) -> Any:
    """The transform of a `PackedIterable`, through which the server learns why a document is skipped."""
    if isinstance(row, BadRecord):
        raise DataError(row.message)
    return row


_NONE = BadRecord("A document to pack is None.")


def _raised(error: BaseException) -> BadRecord:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    summary = traceback.format_exception_only(error)[-1].strip()
    return BadRecord(f"A document to pack raised {summary:.300} (in {frame.name}, {frame.filename}:{frame.lineno}).")
