"""The refusal to pack documents whose collate function masks tokens. Packed rows never pass through it."""

import copy
import logging
import random
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from batchwire.errors import DataError, SettingsError
from batchwire.wire.codec.fields import as_array, flatten
from batchwire_server.collate.conventions import IGNORED_LABEL, is_token_ids
from batchwire_server.collate.padding import PadCollate, pad_collate
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.hugging_face import CollateColumns, collate_transformed
from batchwire_server.transforms.documents import Integers, read_document

logger = logging.getLogger(__name__)

_DOCUMENTS_TRIED = 32
_ONLY_PAD = (default_collate, default_convert, pad_collate, collate_transformed)
_NOT_OF_THE_LOSS = ("attention_mask", "special_tokens_mask", "padding_mask")


def check_collate(pipeline: Pipeline, lengths: Integers, unused: Collection[str]) -> None:
    """Collates some documents, one at a time, and compares the labels with those that packing would give them."""
    collate = pipeline.collate_fn
    if collate in _ONLY_PAD or type(collate) in (PadCollate, CollateColumns):
        return
    name = getattr(collate, "__name__", type(collate).__name__)
    fetcher, filled = Fetcher("documents", pipeline), np.flatnonzero(lengths)
    tried = np.unique(filled[np.linspace(0, len(filled) - 1, _DOCUMENTS_TRIED).astype(np.int64)]).tolist()
    with _generators_kept():
        fetched = [fetcher.fetch([index]) for index in tried]
        samples = {one.indices[0]: one.samples[0] for one in fetched if one.indices}
        documents = {index: read_document(sample, index, unused) for index, sample in samples.items()}
        try:
            batches = {index: _collated(fetcher, samples, [index]) for index in samples}
        except DataError as error:
            logger.warning("Packing leaves the collate %s out, and cannot tell if it masks tokens. %s", name, error)
            return
        padding = _padding(fetcher, samples, {index: tokens for index, (tokens, _) in documents.items()})
    for index, (_, labels) in documents.items():
        if (field := _masking_field(batches[index], labels, padding)) is not None:
            raise SettingsError(
                f"The collate function {name} leaves tokens of sample {index} out of the loss, by its field {field!r}. "
                "Packed rows do not pass through it, and would train on those tokens. Mask them in the dataset, with "
                f"labels of {IGNORED_LABEL} or a completion_mask. Masked language modelling (mlm=True) cannot be "
                "packed: the rows' labels are for predicting the next token."
            )


def _collated(fetcher: Fetcher, samples: dict[int, Any], indices: list[int]) -> dict[str, Any]:
    """The batch's arrays, with the token ids first. A collate function may change the samples that it is given."""
    batch = fetcher.collate(copy.deepcopy([samples[index] for index in indices]), indices)
    arrays = {path: np.asarray(leaf) if isinstance(leaf, list) else as_array(leaf) for path, leaf in flatten(batch)}
    numbers = {path: one for path, one in arrays.items() if one is not None and one.dtype.kind in "biuf"}
    return dict(sorted(numbers.items(), key=lambda item: not is_token_ids(item[0])))


def _padding(fetcher: Fetcher, samples: dict[int, Any], tokens: dict[int, Integers]) -> set[int]:
    """The ids that the collate pads with. Many mask that id wherever it is, as with the end of text, by accident."""
    collate = fetcher.pipeline.collate_fn
    ids = {getattr(owner, "pad_token_id", None) for owner in (collate, getattr(collate, "tokenizer", None))}
    by_length = sorted(tokens, key=lambda index: len(tokens[index]))
    pair = by_length[:1] + by_length[-1:]
    with suppress(DataError, StopIteration):
        batch = next(iter(_collated(fetcher, samples, pair).values()))
        added = Counter(batch.ravel().tolist()) - Counter(token for index in pair for token in tokens[index].tolist())
        ids.update(token for token, _ in added.most_common(1))
    return {token for token in ids if token is not None}


def _masking_field(batch: dict[str, Any], labels: Integers, padding: set[int]) -> str | None:
    """Tokens are counted and not lined up, since a collate may pad on either side, truncate, or shift its labels."""
    if not batch:
        return None
    (_, ids), *others = batch.items()
    due = Counter(ids.ravel()[1:].tolist()) & Counter(labels[1:].tolist())
    due = Counter({token: count for token, count in due.items() if token not in padding})
    for path, values in others:
        if values.size != ids.size or path.endswith(_NOT_OF_THE_LOSS):
            continue
        if (values < 0).any() or path.endswith(("labels", "targets")):
            learnt = Counter(values.ravel().tolist())
        elif "mask" in path or "weight" in path or (path.isdecimal() and np.isin(values, (0, 1)).all()):
            learnt = Counter(ids.ravel()[values.ravel() != 0].tolist())
            if not learnt & due and path.isdecimal():  # It marks the padding.
                continue
        else:
            continue
        if due - learnt:
            return path
    return None


@contextmanager
def _generators_kept() -> Iterator[None]:
    """The rest of the user's module may draw its data from them."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
