"""The arrays of each field, built from a chunk of parsed rows. Pure, so several threads can do it at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire_server.collate.conventions import IGNORED_LABEL
from batchwire_server.collate.tokenize import Encoded, Encoder
from batchwire_server.sources.tables.roles import ColumnRoles
from batchwire_server.sources.tables.row_parser import ParsedRow
from batchwire_server.sources.tables.table import loose

# Stored beside the fields, and not served as one.
LENGTHS = "lengths"


@dataclass
class Fields:
    """The arrays of one chunk, and counts of what was cut from it."""

    # For each field its values, and the length of each row where those differ.
    arrays: dict[str, tuple[NDArray[Any], NDArray[np.int64] | None]] = field(default_factory=dict)
    cut: int = 0
    lost_labels: int = 0  # Of words that got no token.


def build_fields(rows: Sequence[ParsedRow], roles: ColumnRoles, encoder: Encoder, max_length: int | None) -> Fields:
    fields = Fields()
    sequences = _sequences(rows, roles, encoder, max_length)
    for prefix, encoded in sequences.items():
        fields.arrays[f"{prefix}input_ids"] = encoded.ids, encoded.lengths
        fields.cut += encoded.cut
        if encoded.type_ids is not None:
            fields.arrays["token_type_ids"] = encoded.type_ids, encoded.lengths
    if sequences:
        fields.arrays[LENGTHS] = np.max([encoded.lengths for encoded in sequences.values()], axis=0), None
    if roles.features:
        fields.arrays["features"] = np.array([row.features for row in rows], np.float32), None

    labels = [row.label for row in rows]
    if roles.label_kind == "class":
        fields.arrays["labels"] = np.array(labels, np.int64), None
    elif roles.label_kind == "token":
        encoded = sequences[""]
        if encoded.word_starts is None:
            fields.arrays["labels"] = _ragged([label[:max_length] for label in labels])
        else:
            flat, counts = _ragged(labels)
            starts = encoded.word_starts >= 0
            words = np.repeat(np.cumsum(counts) - counts, encoded.lengths) + encoded.word_starts
            aligned = np.full(len(words), IGNORED_LABEL, np.int32)
            aligned[starts] = flat[words[starts]]
            fields.arrays["labels"] = aligned, encoded.lengths
            fields.lost_labels = len(flat) - int(starts.sum())
    elif roles.label_kind == "multi" and len(roles.label) == 1:
        fields.arrays["labels"] = _ragged([sorted(set(label)) for label in labels])
    elif roles.label:
        values = np.array(labels, np.float32)
        fields.arrays["labels"] = values[:, 0] if values.shape[1] == 1 else values, None
    return fields


def _sequences(
    rows: Sequence[ParsedRow], roles: ColumnRoles, encoder: Encoder, max_length: int | None
) -> dict[str, Encoded]:
    """The token fields, by the prefix of their keys."""
    if roles.tokens is not None:
        whole = [row.tokens for row in rows if row.tokens is not None]
        kept = [tokens[:max_length] for tokens in whole]
        lengths = np.fromiter(map(len, kept), np.int64, len(kept))
        return {"": Encoded(np.concatenate(kept), lengths, int(np.count_nonzero(lengths < list(map(len, whole)))))}
    if not roles.text:
        return {}
    if roles.label_kind == "token":
        return {"": encoder.encode([row.texts[0] for row in rows], "words")}
    if roles.combine == "pair":
        return {"": encoder.encode([tuple(row.texts) for row in rows], "pair")}
    if roles.combine == "join":
        return {"": encoder.encode(["\n".join(row.texts) for row in rows], "text")}
    # Keys do not depend on how a header happens to be spelt, unless that is all that tells two columns apart.
    names = [loose(name) for name in roles.text]
    return {
        f"{name}_": encoder.encode([row.texts[at] for row in rows], "text")
        for at, name in enumerate(names if len(set(names)) == len(names) else roles.text)
    }


def _ragged(rows: Sequence[Sequence[int]]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    return np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64, len(rows))
