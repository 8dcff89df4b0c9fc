"""The refusal to pack documents whose collate function masks tokens. Packed rows never pass through it."""

import copy
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from torch.utils.data import default_collate, default_convert

from batchwire.errors import DataError, SettingsError
from batchwire.wire.codec.fields import as_array, flatten
from batchwire.wire.codec.types.objects import attributes
from batchwire_server.collate.conventions import IGNORED_LABEL, is_token_ids
from batchwire_server.collate.padding import PadCollate, pad_collate
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.hugging_face import CollateColumns, collate_transformed
from batchwire_server.transforms.documents import Integers, lined_up, read_document, warn_of_boundary
from batchwire_server.transforms.first_look import generators_kept

logger = logging.getLogger(__name__)

Role = Literal["labels", "mask"] | None

_DOCUMENTS_TRIED = 32
_ONLY_PAD = (default_collate, default_convert, pad_collate, collate_transformed)
_NOT_OF_THE_LOSS = ("attention_mask", "special_tokens_mask", "padding_mask")
_MAX_DEPTH = 4  # Of objects within objects, in a batch.


def check_collate(pipeline: Pipeline, lengths: Integers, unused: Collection[str]) -> None:
    """Collates some documents, one at a time, and compares the labels with those that packing would give them."""
    collate = pipeline.collate_fn
    if collate in _ONLY_PAD or type(collate) in (PadCollate, CollateColumns):
        return
    name = getattr(collate, "__name__", type(collate).__name__)
    fetcher, filled = Fetcher("documents", pipeline), np.flatnonzero(lengths)
    tried = np.unique(filled[np.linspace(0, len(filled) - 1, _DOCUMENTS_TRIED).astype(np.int64)]).tolist()
    with generators_kept():
        fetched = [fetcher.fetch([index]) for index in tried]
        samples = {one.indices[0]: one.samples[0] for one in fetched if one.indices}
        documents = {index: read_document(sample, index, unused) for index, sample in samples.items()}
        try:
            batches = {index: _collated(fetcher, samples, [index]) for index in samples}
        except DataError as error:
            logger.warning("Packing leaves the collate %s out, and cannot tell if it masks tokens. %s", name, error)
            return
        padding = _padding(fetcher, samples, {index: tokens for index, (tokens, _) in documents.items()})
    if not all(batches.values()):
        logger.warning(
            "Packing leaves the collate %s out, and cannot tell if it masks tokens: no array was found in its batch.",
            name,
        )
        return
    fields = {path: _beside_ids(batches.values(), path) for batch in batches.values() for path in list(batch)[1:]}
    for path in fields:
        warn_of_boundary(path)
    roles = {path: _role(path, pairs, padding) for path, pairs in fields.items()}
    for index, (_, labels) in documents.items():
        if (field := _masking_field(batches[index], roles, labels, padding)) is not None:
            raise SettingsError(
                f"The collate function {name} leaves tokens of sample {index} out of the loss, by its field {field!r}. "
                "Packed rows do not pass through it, and would train on those tokens. Mask them in the dataset, with "
                f"labels of {IGNORED_LABEL} or a completion_mask. Masked language modelling (mlm=True) cannot be "
                "packed: the rows' labels are for predicting the next token."
            )


def _collated(fetcher: Fetcher, samples: dict[int, Any], indices: list[int]) -> dict[str, Any]:
    """The batch's arrays, with the token ids first. A collate function may change the samples that it is given."""
    batch = fetcher.collate(copy.deepcopy([samples[index] for index in indices]), indices)
    numbers = {path: one.ravel() for path, one in _arrays(batch, "", 0) if one.dtype.kind in "biuf" and one.size}
    return dict(sorted(numbers.items(), key=lambda item: not is_token_ids(item[0])))


def _arrays(batch: Any, within: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Also those in an object that nobody has registered, since this batch is never sent."""
    for path, leaf in flatten(batch, within):
        if (array := np.asarray(leaf) if isinstance(leaf, list | tuple) else as_array(leaf)) is not None:
            yield path, array
        elif depth < _MAX_DEPTH and not callable(leaf) and (held := attributes(leaf)):
            yield from _arrays(held, "" if leaf is batch else path, depth + 1)


def _padding(fetcher: Fetcher, samples: dict[int, Any], tokens: dict[int, Integers]) -> set[int]:
    """The ids that the collate pads with. Many mask that id wherever it is, as with the end of text, by accident."""
    collate = fetcher.pipeline.collate_fn
    ids = {getattr(owner, "pad_token_id", None) for owner in (collate, getattr(collate, "tokenizer", None))}
    by_length = sorted(tokens, key=lambda index: len(tokens[index]))
    pair = by_length[:1] + by_length[-1:]
    with suppress(DataError, StopIteration):
        batch = next(iter(_collated(fetcher, samples, pair).values()))
        added = Counter(batch.tolist()) - Counter(token for index in pair for token in tokens[index].tolist())
        ids.update(token for token, _ in added.most_common(1))
    return {token for token in ids if token is not None}


def _beside_ids(batches: Iterable[dict[str, Any]], path: str) -> list[tuple[Any, Any]]:
    return [(batch[path], next(iter(batch.values()))) for batch in batches if path in batch]


def _role(path: str, pairs: list[tuple[Any, Any]], padding: set[int]) -> Role:
    """What a field is to the loss, judged by all the documents, since one alone may fit by chance."""
    if path.endswith(_NOT_OF_THE_LOSS):
        return None
    if any(values.dtype.kind == "i" and values.size > 1 and IGNORED_LABEL in values for values, _ in pairs):
        return "labels"
    # One that is shifted by a token may be that much shorter or longer, but is so in every document.
    if {values.size - ids.size for values, ids in pairs} not in ({-1}, {0}, {1}) or all(
        one.size < 2 for one, _ in pairs
    ):
        return None
    if path.endswith(("labels", "targets")):
        return "labels"
    for shift in 0, 1:
        lined = [lined_up(values, ids)[shift] for values, ids in pairs]
        values, ids = (np.concatenate(side) for side in zip(*lined, strict=True))
        is_real = ~np.isin(ids, list(padding))
        values, ids = values[is_real], ids[is_real]
        if len(np.unique(values)) <= 1 and (not shift or pairs[0][0].size < pairs[0][1].size):  # It marks the padding.
            return None
        if len(np.unique(values[values != ids])) <= 1 and (values > 1)[values == ids].any():
            return "labels"  # The tokens again, but for one value that fills in.
    if any((values < 0).any() for values, _ in pairs):
        return "labels"
    is_binary = all(np.isin(values, (0, 1)).all() for values, _ in pairs)
    return "mask" if "mask" in path or "weight" in path or (path.isdecimal() and is_binary) else None


def _masking_field(batch: dict[str, Any], roles: dict[str, Role], labels: Integers, padding: set[int]) -> str | None:
    """Tokens are counted and not lined up, since a collate may pad on either side, truncate, or shift its labels."""
    (_, ids), *others = batch.items()
    due = Counter(ids[1:].tolist()) & Counter(labels[1:].tolist())
    due = Counter({token: count for token, count in due.items() if token not in padding})
    for path, values in others:
        if roles[path] == "mask":
            count = min(values.size, ids.size)
            values = ids[-count:][values[-count:] != 0]
        if roles[path] is not None and due - Counter(values.tolist()):
            return path
    return None
