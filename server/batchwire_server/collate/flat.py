"""Built-in padding as one gather a field, from flat arrays of tokens. It gives what the plain collation gives.

No sample is built, and ids stay as narrow as they are stored.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from batchwire.wire.codec.arrays import Array, Mask, Narrow, mask_rows
from batchwire_server.collate import columns
from batchwire_server.collate.conventions import companion, is_token_ids
from batchwire_server.collate.padding import PadCollate

_FLATTENED_AT_ONCE = 4096  # Samples. Their ids are int64 until they are narrowed.


class Field(NamedTuple):
    """One field of all samples. Row i is `values[i]` or, with offsets, `values[offsets[i] : offsets[i + 1]]`."""

    values: Array
    offsets: Array | None = None
    pad_value: int = 0
    has_mask: bool = False  # Its mask follows it in the batch.


@dataclass(frozen=True)
class FlatBatches:
    """A dataset as flat arrays, from which whole batches are gathered."""

    fields: Sequence[Field]
    keys: tuple[str, ...] | None = None  # Of a batch that is a dict. Otherwise it is a tuple.
    chosen: Array | None = None  # The row of each sample, where the dataset is only some of them.

    def rows_of(self, batches: Sequence[list[int]], count: int) -> Array:
        """Those of the batches' `count` samples, end to end."""
        indices = np.fromiter(chain.from_iterable(batches), np.int64, count)
        return indices if self.chosen is None else self.chosen[indices]

    def gather(self, batches: Sequence[list[int]]) -> Iterator[tuple[Any, ...]]:
        """The arrays of each batch."""
        bounds = list(accumulate(map(len, batches), initial=0))
        rows = self.rows_of(batches, bounds[-1])
        spans = list(map(slice, bounds, bounds[1:]))
        outputs: list[Iterator[Any]] = []
        for field in self.fields:
            if field.offsets is None:
                outputs.append(map(Narrow, map(field.values[rows].__getitem__, spans)))
                continue
            starts = field.offsets[rows]
            lengths = field.offsets[rows + 1] - starts
            widths = np.maximum.reduceat(lengths, bounds[:-1]).tolist()
            each = [lengths[span] for span in spans]
            outputs.append(map(_pad, [field] * len(spans), map(starts.__getitem__, spans), each, widths))
            if field.has_mask:
                outputs.append(map(Mask, each, widths))
        return zip(*outputs, strict=True)


def _pad(field: Field, starts: Array, lengths: Array, width: int) -> Narrow:
    """Copies `width` values from each start, and then blanks what belongs to the samples after it."""
    values = field.values
    try:
        rows = np.ndarray((len(values) - width + 1, width), values.dtype, values, 0, values.strides * 2)[starts]
    except IndexError:  # A window runs past the last token.
        rows = values.take(starts[:, None] + np.arange(width), mode="clip")
    if not field.pad_value:
        rows *= mask_rows(width, values.dtype.char, "ones-first")[lengths]
        return Narrow(rows)
    pad = np.array(field.pad_value, np.min_scalar_type(field.pad_value))
    return Narrow(np.where(mask_rows(width, "bool", "ones-first")[lengths], rows, pad))


def from_pairs(samples: Sequence[Any]) -> FlatBatches | None:
    """For `pad_collate`. `None` where it would refuse any of them, so that it can say why."""
    if not samples or not all(type(sample) in (tuple, list) and len(sample) == 2 for sample in samples):
        return None
    rows, targets = zip(*samples, strict=True)
    parts = []
    try:
        offsets = np.fromiter(accumulate(map(len, rows), initial=0), np.int64)
        labels = columns.stack(targets)
        for start in range(0, len(rows), _FLATTENED_AT_ONCE):
            flat = columns.join(rows[start : start + _FLATTENED_AT_ONCE])
            if flat.ndim != 1 or flat.dtype.kind != "i":
                return None
            parts.append(flat.astype(np.uint16) if flat.size and 0 <= flat.min() <= flat.max() < 2**16 else flat)
    except (TypeError, ValueError, IndexError, RuntimeError):
        return None
    if labels.ndim != 1 or labels.dtype.kind != "i":
        return None
    return FlatBatches([Field(np.concatenate(parts), offsets, has_mask=True), Field(labels)])


def from_columns(stored: Mapping[str, tuple[Array, Array | None]], collate: Any) -> FlatBatches | None:
    """For a `PadCollate` over stored columns. `None` unless it pads on the right and does nothing else."""
    fixed = [name for name, (_, offsets) in stored.items() if offsets is None]
    if type(collate) is not PadCollate or type(collate.pad_value) is not int or not 0 <= collate.pad_value < 2**32:
        return None
    if collate != PadCollate(pad_value=collate.pad_value, stack=collate.stack) or not collate.stack <= set(fixed):
        return None
    fields, keys = [], []
    for name, (values, offsets) in stored.items():
        is_ids = is_token_ids(name)
        if name.endswith("mask") or (offsets is None and (is_ids or (values.ndim > 1 and name not in collate.stack))):
            return None
        fields.append(Field(values, offsets, int(collate.pad_value_of(name)), is_ids))
        keys += [name, companion(name, "attention_mask")] if is_ids else [name]
    is_all_fixed = len(fixed) == len(stored)
    return FlatBatches(fields, tuple(keys)) if is_all_fixed or any(field.has_mask for field in fields) else None
