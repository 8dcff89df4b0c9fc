"""The arrays of each field, built from a chunk of parsed rows. Pure, so several threads can do it at once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire_server.collate.conventions import IGNORED_LABEL
from batchwire_server.collate.tokenize import Encoded, Encoder
from batchwire_server.sources.tables.roles import ColumnRoles
from batchwire_server.sources.tables.row_parser import ParsedRow
from batchwire_server.sources.tables.table import loose
from batchwire_server.sources.tables.tuning.task import NOTHING_TO_LEARN, TuningTask

# Stored beside the fields, and not served.
LENGTHS, PARENTS = "lengths", "parents"


@dataclass
class Fields:
    """The arrays of one chunk, and counts of what was cut from it."""

    # For each field its values, and the length of each row where those differ.
    arrays: dict[str, tuple[NDArray[Any], NDArray[np.int64] | None]] = field(default_factory=dict)
    cut: int = 0
    lost_labels: int = 0  # Of words that got no token.
    doubts: Counter[str] = field(default_factory=Counter)  # How many rows each warning is about.
    left_out: dict[int, str] = field(default_factory=dict)  # What each row lacks that is not to be served.

    def served(self) -> dict[str, tuple[NDArray[Any], NDArray[np.int64] | None]]:
        """The arrays without the rows that are left out."""
        if not self.left_out:
            return self.arrays
        kept = np.ones(len(self.arrays[LENGTHS][0]), np.bool_)
        kept[list(self.left_out)] = False
        return {
            name: (values[kept], None) if lengths is None else (values[np.repeat(kept, lengths)], lengths[kept])
            for name, (values, lengths) in self.arrays.items()
            if kept.any()
        }


def build_fields(rows: Sequence[ParsedRow], roles: ColumnRoles, encoder: Encoder, max_length: int | None) -> Fields:
    fields = _tuning_fields(rows, roles.tuning) if roles.tuning else _plain_fields(rows, roles, encoder, max_length)
    if rows and rows[0].parent is not None:
        fields.arrays[PARENTS] = np.array([row.parent for row in rows], np.int64), None
    return fields


def _plain_fields(rows: Sequence[ParsedRow], roles: ColumnRoles, encoder: Encoder, max_length: int | None) -> Fields:
    fields = Fields()
    sequences = _sequences(rows, roles, encoder, max_length)
    if roles.text and not roles.is_causal:
        fields.doubts.update(opened_twice([row.texts[0] for row in rows], encoder))
    if roles.is_causal and roles.text:
        sequences[""] = _ended(sequences[""], encoder.separator, max_length)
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
    if roles.is_causal:
        fields.arrays["labels"] = fields.arrays["input_ids"]
        # Nothing predicts the first token. A batch of rows with no other would have a loss of NaN.
        fields.left_out = dict.fromkeys(np.flatnonzero(sequences[""].lengths < 2).tolist(), NOTHING_TO_LEARN)
    elif roles.label_kind == "class":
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


def opened_twice(texts: Sequence[Any], encoder: Encoder) -> Counter[str]:
    """The warning for texts that were saved with the token that the tokenizer begins each with, and their count."""
    if not (token := encoder.opening):
        return Counter()
    count = sum(isinstance(text, str) and text.startswith(token) for text in texts)
    return +Counter({f"Texts that begin with {token}, which the tokenizer adds again (remove it from the file)": count})


def _tuning_fields(rows: Sequence[ParsedRow], task: TuningTask) -> Fields:
    fields, samples = Fields(), task.samples([row.texts for row in rows])
    for name in samples[0].fields:
        values = [sample.fields[name] for sample in samples]
        fields.arrays[name] = np.concatenate(values), np.fromiter(map(len, values), np.int64, len(values))
    fields.arrays[LENGTHS] = np.array([task.length(sample.fields) for sample in samples], np.int64), None
    fields.doubts.update(doubt for sample in samples for doubt in sample.doubts)
    fields.left_out = {at: sample.lack for at, sample in enumerate(samples) if sample.lack}
    return fields


def _ended(encoded: Encoded, end: int | None, max_length: int | None) -> Encoded:
    """With the end token after each text that lacks it and has room. After one that was cut it would be false."""
    if end is None or not len(encoded.ids):
        return encoded
    stops = np.cumsum(encoded.lengths)
    lacks = (encoded.lengths > 0) & (encoded.lengths != max_length) & (encoded.ids[stops - 1] != end)
    return replace(encoded, ids=np.insert(encoded.ids, stops[lacks], end), lengths=encoded.lengths + lacks)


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
        texts = ["\n".join(row.texts) for row in rows]
        if roles.is_causal:
            frame = encoder.frame
            texts = [frame.without_opening(frame.without_closing(text)) for text in texts]
        return {"": encoder.encode(texts, "text")}
    # Keys do not depend on how a header happens to be spelt, unless that is all that tells two columns apart.
    names = [loose(name) for name in roles.text]
    return {
        f"{name}_": encoder.encode([row.texts[at] for row in rows], "text")
        for at, name in enumerate(names if len(set(names)) == len(names) else roles.text)
    }


def _ragged(rows: Sequence[Sequence[int]]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    return np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64, len(rows))
