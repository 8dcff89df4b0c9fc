"""The packing of one group of a stream's documents into rows, which are kept as bytes until a batch needs them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from batchwire_server.collate.conventions import IGNORED_LABEL
from batchwire_server.sampling.by_length import expand
from batchwire_server.sampling.keys import derive_key
from batchwire_server.sampling.permutation import Permutation
from batchwire_server.transforms.documents import Integers, read_document
from batchwire_server.transforms.packed_rows import lay_out

Document = tuple[Integers, Integers | None]  # Its tokens, and its labels where they may differ.

# A row is this header, its pieces' sizes, its tokens, and then its labels in one of three forms.
_HEADER = struct.Struct("<IBBxx")  # Pieces, the type of its numbers, the form of its labels.
_TYPES = ("<u2", "<i4", "<i8")
_AS_TOKENS, _MASKED, _OWN = range(3)  # Nothing, a bit for each token, or a number for each.
_ORDER_KEY = derive_key("packed-rows")


@dataclass(frozen=True)
class Packer:
    """The options of packing. `unused` names fields of the documents that do not count."""

    row_length: int
    pad_value: int = 0
    separator: int | None = None
    unused: tuple[str, ...] = ()

    def document(self, sample: Any, number: int) -> Document:
        """A copy, since an iterator may fill one buffer again and again."""
        tokens, labels = read_document(sample, number, self.unused)
        return tokens.astype(np.int64), None if labels is tokens else labels.astype(np.int64)

    def pack(self, documents: Sequence[Document]) -> list[bytes]:
        """Every token in exactly one row."""
        if not (documents := [document for document in documents if len(document[0])]):
            return []
        lengths = np.array([len(tokens) for tokens, _ in documents])
        tokens = labels = np.concatenate([ids for ids, _ in documents])
        if any(own is not None for _, own in documents):
            labels = np.concatenate([ids if own is None else own for ids, own in documents])
        if self.separator is not None:
            ends, lengths = np.cumsum(lengths), lengths + 1
            # After a masked ending, such as a prompt that was cut short, the model must not learn to stop.
            endings = np.where(labels[ends - 1] == IGNORED_LABEL, IGNORED_LABEL, self.separator)
            tokens, labels = np.insert(tokens, ends, self.separator), np.insert(labels, ends, endings)
        layout = lay_out(lengths, self.row_length)
        places = expand((np.cumsum(lengths) - lengths)[layout.documents] + layout.starts, layout.sizes)
        tokens, labels = tokens[places], labels[places]
        bounds = np.concatenate([[0], np.cumsum(layout.sizes)])
        rows = []
        for first, last in pairwise(layout.rows.tolist()):
            span = slice(bounds[first], bounds[last])
            rows.append(_encode(layout.sizes[first:last], tokens[span], labels[span]))
        # The layout goes from the longest documents to the shortest, and batches must not.
        return [rows[number] for number in Permutation(len(rows), _ORDER_KEY).at(np.arange(len(rows))).tolist()]

    def load(self, row: bytes) -> dict[str, Integers]:
        """A row with the fields of `PackedRows`."""
        pieces, kind, form = _HEADER.unpack_from(row)
        sizes = np.frombuffer(row, "<u4", pieces, _HEADER.size).astype(np.int64)
        ends = np.cumsum(sizes)
        filled, offset = int(ends[-1]), _HEADER.size + 4 * pieces
        tokens = np.frombuffer(row, _TYPES[kind], filled, offset)
        offset += tokens.nbytes
        input_ids = np.full(self.row_length, self.pad_value, np.int64)
        labels = np.full(self.row_length, IGNORED_LABEL, np.int64)
        input_ids[:filled] = tokens
        labels[:filled] = np.frombuffer(row, tokens.dtype, filled, offset) if form == _OWN else tokens
        if form == _MASKED:
            ignored = np.unpackbits(np.frombuffer(row, np.uint8, offset=offset), count=filled)
            labels[:filled][ignored.view(bool)] = IGNORED_LABEL
        labels[starts := ends - sizes] = IGNORED_LABEL
        position_ids = np.arange(self.row_length)
        position_ids[:filled] -= np.repeat(starts, sizes)
        position_ids[filled:] -= filled
        return {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}


def _encode(sizes: Integers, tokens: Integers, labels: Integers) -> bytes:
    differs = labels != tokens
    form = _AS_TOKENS if not differs.any() else _MASKED if (labels[differs] == IGNORED_LABEL).all() else _OWN
    numbers = np.concatenate([tokens, labels]) if form == _OWN else tokens
    low, high = int(numbers.min()), int(numbers.max())
    kind = 0 if low >= 0 and high < 2**16 else 1 if low >= -(2**31) and high < 2**31 else 2
    parts = _HEADER.pack(len(sizes), kind, form), sizes.astype("<u4").tobytes(), numbers.astype(_TYPES[kind]).tobytes()
    return b"".join(parts) + (np.packbits(differs).tobytes() if form == _MASKED else b"")
