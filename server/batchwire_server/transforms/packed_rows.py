"""Documents packed into rows of one length, for language models."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import IGNORED_LABEL
from batchwire_server.pipeline.fetcher import get_items
from batchwire_server.transforms.documents import Integers, read_document

# The search for a pair stops at a gap of 1/256 of the row, or after 128 tries. Searching on gained nothing on gsm8k.
_TIGHT = 256
_PAIRS_TRIED = 128


@dataclass(frozen=True)
class Layout:
    """The place of every token in the packed rows.

    Piece `i` is `sizes[i]` tokens of `documents[i]` from `starts[i]`. Row `r` holds pieces `rows[r]:rows[r + 1]`.
    """

    documents: Integers
    starts: Integers
    sizes: Integers
    rows: Integers


def lay_out(lengths: Integers, row_length: int) -> Layout:
    """Puts every token in exactly one row. Only a document longer than a row is split."""
    counts = -(-lengths // row_length)
    documents = np.repeat(np.arange(len(lengths)), counts)
    starts = (np.arange(len(documents)) - np.repeat(np.cumsum(counts) - counts, counts)) * row_length
    sizes = np.minimum(lengths[documents] - starts, row_length)
    row_of = _assign_rows(sizes, row_length)
    order = np.argsort(row_of, kind="stable")
    rows = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
    return Layout(documents[order], starts[order], sizes[order], rows)


def _assign_rows(sizes: Integers, row_length: int) -> Integers:
    """The row of each piece, worked out on the histogram of sizes.

    A pattern of sizes that fills one row is repeated while those sizes last. So the Python loop runs a few times per
    distinct size, however many documents there are.
    """
    by_size = np.argsort(sizes, kind="stable")
    distinct, firsts, counts = np.unique(sizes[by_size], return_index=True, return_counts=True)
    stocked: list[int] = distinct.tolist()
    waiting = {size: by_size[first : first + count] for size, first, count in zip(stocked, firsts, counts, strict=True)}
    row_of = np.empty(len(sizes), np.int64)
    next_row = 0
    while stocked:
        pattern = _next_pattern(stocked, waiting, row_length)
        repeats = min(len(waiting[size]) // uses for size, uses in pattern.items())
        rows = np.arange(next_row, next_row + repeats)
        for size, uses in pattern.items():
            # Dealt across the rows, so that neighbours in the source do not all share one.
            row_of[waiting[size][: uses * repeats].reshape(uses, repeats)] = rows
            waiting[size] = waiting[size][uses * repeats :]
            if not len(waiting[size]):
                del stocked[bisect_right(stocked, size) - 1]
        next_row += repeats
    return row_of


def _next_pattern(stocked: list[int], waiting: Mapping[int, Integers], row_length: int) -> dict[int, int]:
    """How many pieces of each size go in one row: the largest that fit, unless a pair closes the row more tightly."""
    pattern: dict[int, int] = {}

    def spare(size: int) -> int:
        return len(waiting[size]) - pattern.get(size, 0)

    def largest(limit: int, beside: int = 0) -> int:
        for place in reversed(range(bisect_right(stocked, limit))):
            if spare(stocked[place]) > (stocked[place] == beside):
                return stocked[place]
        return 0

    free, tight = row_length, row_length // _TIGHT
    while size := largest(free):
        uses = max(1, min(spare(size), free // size - 2))
        if pattern and uses == 1:
            filled = size
            top = bisect_right(stocked, free - stocked[0])
            for first in reversed(stocked[max(0, top - _PAIRS_TRIED) : top]):
                if free - filled <= tight or 2 * first <= filled:
                    break
                if spare(first) and (both := first + largest(min(first, free - first), first)) > filled:
                    size, filled = first, both
        pattern[size] = pattern.get(size, 0) + uses
        free -= size * uses
    return pattern


class PackedRows:
    """A dataset of rows with `input_ids`, `position_ids` and `labels`.

    `lengths` are the documents' own, without the separator. `unused` names fields of theirs that do not count.
    """

    def __init__(
        self,
        documents: Any,
        lengths: Integers,
        row_length: int,
        *,
        pad_value: int = 0,
        separator: int | None = None,
        unused: Collection[str] = (),
    ) -> None:
        self.documents = documents
        self.row_length = row_length
        self._lengths = lengths
        self._pad_value = pad_value
        self._separator = separator
        self._unused = unused
        self.layout = lay_out(lengths if separator is None else lengths + (lengths > 0), row_length)

    @property
    def fill(self) -> float:
        """The share of all positions that are not padding."""
        return int(self.layout.sizes.sum()) / (len(self) * self.row_length)

    def __len__(self) -> int:
        return len(self.layout.rows) - 1

    def __getitem__(self, index: int) -> dict[str, Integers]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Integers]]:
        layout, every_row = self.layout, range(len(self))
        spans = [slice(layout.rows[row], layout.rows[row + 1]) for row in map(every_row.__getitem__, indices)]
        wanted = list(dict.fromkeys(document for span in spans for document in layout.documents[span].tolist()))
        samples = get_items(self.documents, wanted)
        read = {index: self._read(sample, index) for index, sample in zip(wanted, samples, strict=True)}
        return [self._row(span, read) for span in spans]

    def _read(self, sample: Any, index: int) -> tuple[Integers, Integers]:
        tokens, labels = read_document(sample, index, self._unused)
        if len(tokens) != self._lengths[index]:
            raise SettingsError(
                f"Sample {index} has {len(tokens)} tokens, but was packed as {self._lengths[index]}. "
                "Packing needs exact lengths that never change: correct `lengths`, or leave it out."
            )
        if self._separator is None:
            return tokens, labels
        # After a masked ending, such as a prompt that was cut short, the model must not learn to stop.
        ending = IGNORED_LABEL if IGNORED_LABEL in labels[-1:].tolist() else self._separator
        return np.append(tokens, self._separator), np.append(labels, ending)

    def _row(self, span: slice, read: Mapping[int, tuple[Integers, Integers]]) -> dict[str, Integers]:
        input_ids = np.full(self.row_length, self._pad_value, np.int64)
        labels = np.full(self.row_length, IGNORED_LABEL, np.int64)
        position_ids = np.empty(self.row_length, np.int64)
        counting = np.arange(self.row_length)
        layout = self.layout
        end = 0
        for document, start, size in zip(
            layout.documents[span].tolist(), layout.starts[span].tolist(), layout.sizes[span].tolist(), strict=True
        ):
            begin, end = end, end + size
            tokens, targets = read[document]
            input_ids[begin:end] = tokens[start : start + size]
            # The model shifts labels by one, so a first token would be predicted from the document before it.
            labels[begin + 1 : end] = targets[start + 1 : start + size]
            position_ids[begin:end] = counting[:size]
        # The padding counts as one more document, which nothing real attends to.
        position_ids[end:] = counting[: self.row_length - end]
        return {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}


def collate_packed(batch: Sequence[Mapping[str, Integers]]) -> dict[str, Any]:
    """Stacks rows, and adds what transformers needs to keep their documents apart.

    Its eager and SDPA attention find the boundaries in `position_ids`, but only with no `attention_mask` and no cache,
    and most models make a cache by default. FlashAttention takes them as offsets into the flattened batch.
    """
    arrays = {name: np.stack([row[name] for row in batch]) for name in ("input_ids", "position_ids", "labels")}
    positions = arrays["position_ids"]
    bounds = [*np.flatnonzero(positions.ravel() == 0).tolist(), positions.size]
    longest = max(end - start for start, end in pairwise(bounds))
    return {
        **{name: torch.from_numpy(array) for name, array in arrays.items()},
        "cu_seq_lens_q": torch.tensor(bounds, dtype=torch.int32),
        "cu_seq_lens_k": torch.tensor(bounds, dtype=torch.int32),
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }
