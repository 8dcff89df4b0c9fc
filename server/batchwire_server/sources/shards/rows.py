"""A table's rows as bytes: as records once they are parsed, and as rows once their fields are built.

Checkpoints depend on the size of a record, so its bytes must stay as they are.
"""

import logging
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgpack
import numpy as np

from batchwire_server.collate.tokenize import Encoder
from batchwire_server.pipeline.streams.sharded import BadRecord
from batchwire_server.sources.tables.fields import LENGTHS, Fields, build_fields, opened_twice
from batchwire_server.sources.tables.roles import ColumnRoles
from batchwire_server.sources.tables.row_parser import ParsedRow, RowParser


class RowCodec:
    """The way from parsed rows to the samples that `CachedDataset` would give.

    Args:
        example: A good row, which shows each field's type.
        class_count: The width of a set of classes.
    """

    def __init__(
        self, roles: ColumnRoles, encoder: Encoder, max_length: int | None, example: ParsedRow, class_count: int
    ) -> None:
        self._roles, self._encoder, self._max_length = roles, encoder, max_length
        arrays = self._build([example]).arrays
        self._fields = [
            (name, values.dtype.newbyteorder("<"), lengths is not None, values.ndim > 1)
            for name, (values, lengths) in arrays.items()
        ]
        self._multi_hot = class_count if roles.label_kind == "multi" and roles.has_classes else None
        self.sequences = [name for name in arrays if name.endswith("input_ids")]
        self.fixed = [
            name
            for name, (values, _) in arrays.items()
            if values.ndim > 1 or (name, roles.label_kind) == ("labels", "multi")
        ]
        # The bulk of what is streamed needs no wrapping at all.
        self._is_document = bool(roles.text) and list(arrays) == ["input_ids"] and roles.combine == "join"
        self._is_one_text = self._is_document and len(roles.columns) == 1 and not roles.word_lists

    def record(self, parser: RowParser, cells: Sequence[Any]) -> bytes:
        if self._is_one_text and type(cells[0]) is str:
            try:
                return cells[0].encode()
            except UnicodeEncodeError:
                pass  # The parser has the words for it.
        row = parser.parse(cells)
        if self._is_document:
            return "\n".join(row.texts).encode()
        tokens = None if row.tokens is None else row.tokens.astype("<i4").tobytes()
        return bytes(msgpack.packb([row.texts, tokens, row.features, row.label]))

    def rows(self, records: Sequence[bytes]) -> Sequence[bytes | BadRecord]:
        if self._is_document:
            encoded = self._encoder.encode(texts := [record.decode() for record in records], "text")
            for doubt in opened_twice(texts, self._encoder):
                _warn_once(self, doubt)
            return _split(encoded.ids.astype(self._fields[0][1], copy=False), encoded.lengths)
        parsed = [
            ParsedRow(texts, None if tokens is None else np.frombuffer(tokens, "<i4"), features, label, 0)
            for texts, tokens, features, label in map(msgpack.unpackb, records)
        ]
        fields = self._build(parsed)
        arrays = fields.arrays
        columns = [
            _split(arrays[name][0].astype(dtype, copy=False), arrays[name][1]) for name, dtype, *_ in self._fields
        ]
        rows = list(map(msgpack.Packer().pack, zip(*columns, strict=True))) if columns else [b"\x90"] * len(records)
        for at, lack in fields.left_out.items():
            rows[at] = BadRecord(f"A row is left out, with {lack}.", is_fault=False)
        for doubt in [*fields.doubts, *(f"Rows left out, with {lack}" for lack in set(fields.left_out.values()))]:
            _warn_once(self, doubt)
        return rows

    def sample(self, row: bytes) -> dict[str, Any]:
        if self._is_document:
            return {"input_ids": np.frombuffer(row, self._fields[0][1]).astype(np.int64)}
        sample: dict[str, Any] = {}
        for (name, dtype, is_ragged, is_vector), data in zip(self._fields, msgpack.unpackb(row), strict=True):
            values = np.frombuffer(data, dtype)
            if name == "labels" and self._multi_hot is not None:
                sample[name] = np.zeros(self._multi_hot, np.float32)
                sample[name][values] = 1
            else:
                sample[name] = values.astype(np.int64) if is_ragged else values.copy() if is_vector else values[0]
        return sample

    def class_of(self, record: bytes) -> int:
        """The label of a record that has one class, at a fraction of the cost of making its row and its sample."""
        return int(msgpack.unpackb(record)[-1])

    def length(self, sample: dict[str, Any]) -> int:
        if self._roles.tuning is not None:
            return self._roles.tuning.length(sample)
        return max(len(sample[name]) for name in self.sequences)

    def _build(self, rows: Sequence[ParsedRow]) -> Fields:
        fields = build_fields(rows, self._roles, self._encoder, self._max_length)
        fields.arrays.pop(LENGTHS, None)
        return fields


@lru_cache(maxsize=64)
def _warn_once(codec: RowCodec, doubt: str) -> None:
    """In each worker. No process sees all of a stream's rows, so none can give their number."""
    logging.getLogger("batchwire").warning("%s: the stream has some.", doubt)


def _split(values: Any, lengths: Any) -> list[bytes]:
    data = values.tobytes()
    if lengths is None:
        bounds = list(range(0, len(data) + 1, values[:1].nbytes))
    else:
        bounds = [0, *(np.cumsum(lengths) * values.itemsize).tolist()]
    return [data[start:stop] for start, stop in pairwise(bounds)]
