"""The pipeline whose samples are another's documents, packed into rows."""

import logging
from dataclasses import astuple
from numbers import Integral
from typing import Any

import numpy as np

from batchwire.errors import SettingsError
from batchwire_server.pipeline.definition import Pipeline, is_streamed
from batchwire_server.pipeline.exposure import shared_attributes
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.streams.keyed import Keyed
from batchwire_server.pipeline.streams.mixed import MixedStream
from batchwire_server.pipeline.streams.sharded import Sharded
from batchwire_server.pipeline.transformed import untransformed
from batchwire_server.sampling.keys import digest
from batchwire_server.transforms.defaults import inherit_defaults
from batchwire_server.transforms.documents import Integers, read_document
from batchwire_server.transforms.first_look import first_look
from batchwire_server.transforms.masking_collates import check_collate
from batchwire_server.transforms.mix import Mixture
from batchwire_server.transforms.packed_groups import Packer
from batchwire_server.transforms.packed_rows import PackedRows, collate_packed
from batchwire_server.transforms.packed_streams import PackedIterable, PackedShards, refuse_bad

logger = logging.getLogger(__name__)


def packed(pipeline: Any, row_length: int, *, pad_value: int = 0, separator: int | None = None) -> Pipeline:
    """A pipeline of rows of `row_length` tokens, each holding whole documents where they fit.

    Args:
        pipeline: A pipeline, `DataLoader` or dataset. Its samples are dicts with `input_ids`, and perhaps `labels`
            per token or a mask such as `completion_mask`, or bare token sequences. A loader's settings carry over, and
            then count rows. Collation, named samplers and class labels describe documents, so they do not. A collate
            that masks tokens is refused. A stream is packed on the way, a group of documents at a time.
        row_length: Tokens in a row. A longer document is split over several rows.
        pad_value: The token that fills the end of a row.
        separator: A token to append to each document, such as the tokenizer's end of text.
    """
    if not isinstance(row_length, Integral) or row_length < 2:
        raise SettingsError(f"A packed row needs a length of at least 2 tokens, not {row_length!r}.")
    for name, token in (("pad_value", pad_value), ("separator", 0 if separator is None else separator)):
        if not isinstance(token, Integral):
            raise SettingsError(f"{name} must be a token id, not {token!r}.")
    if not isinstance(pipeline, Pipeline):
        pipeline = Pipeline(pipeline)
    if isinstance(untransformed(pipeline.dataset), Mixture | MixedStream):
        raise SettingsError("Packing a mix would lose its weights. Pack each part, then mix the packed parts.")
    # TRL's collator can be told to train on the prompt all the same.
    unused = ("completion_mask",) if getattr(pipeline.collate_fn, "completion_only_loss", None) is False else ()
    separator = None if separator is None else int(separator)
    packer = Packer(int(row_length), int(pad_value), separator, unused)
    result = (_packed_stream if is_streamed(pipeline.dataset) else _packed_whole)(pipeline, packer)
    result.attributes = shared_attributes([pipeline])
    return inherit_defaults(result, {"the documents": pipeline})


def _packed_stream(pipeline: Pipeline, packer: Packer) -> Pipeline:
    if isinstance(pipeline.dataset, Keyed) and pipeline.dataset.is_batched:
        raise SettingsError("Packing takes one document at a time. Give the DataLoader batch_size=None.")
    first = first_look("the documents", pipeline)
    if first is not None and (lengths := _counted(first, packer.unused)).any():
        check_collate(first, lengths, packer.unused)
    is_sharded = isinstance(pipeline.dataset, Sharded)
    source, options = pipeline.fingerprint, f"{packer.row_length}:{packer.pad_value}:{packer.separator}"
    return Pipeline(
        PackedShards(pipeline, packer) if is_sharded else PackedIterable(pipeline, packer),
        collate_fn=collate_packed,
        on_error=pipeline.on_error,
        reseed=pipeline.reseed,
        fingerprint=None if source is None else digest(b"packed", source.encode(), options.encode()),
        decode=pipeline.decode,
        transform=None if is_sharded else refuse_bad,
        lanes=pipeline.lanes,
        exact=pipeline.exact,
    )


def _packed_whole(pipeline: Pipeline, packer: Packer) -> Pipeline:
    row_length, pad_value, separator, unused = astuple(packer)
    lengths = _lengths(pipeline, unused)
    if not lengths.any():
        raise SettingsError(f"There is nothing to pack: none of the {len(lengths)} samples has a token.")
    check_collate(pipeline, lengths, unused)
    rows = PackedRows(pipeline.dataset, lengths, row_length, pad_value=pad_value, separator=separator, unused=unused)
    logger.info(
        "Packed %d documents into %d rows of %d tokens, %.1f%% full. %d longer ones were split, and %d were empty.",
        len(lengths),
        len(rows),
        row_length,
        100 * rows.fill,
        np.count_nonzero(rows.layout.starts == row_length),
        np.count_nonzero(lengths == 0),
    )
    return Pipeline(
        rows,
        collate_fn=collate_packed,
        lengths=np.full(len(rows), row_length),
        on_error=pipeline.on_error,
        reseed=pipeline.reseed,
        fingerprint=_fingerprint(pipeline.fingerprint, rows, f"{row_length}:{pad_value}:{separator}"),
        decode=pipeline.decode,
    )


def _counted(pipeline: Pipeline, unused: tuple[str, ...]) -> Integers:
    documents = Fetcher("documents", pipeline)
    counts = documents.scan(lambda sample, index: len(read_document(sample, index, unused)[0]), "Measuring documents")
    return np.array(counts, np.int64)


def _lengths(pipeline: Pipeline, unused: tuple[str, ...]) -> Integers:
    # A length function may give a cost or an estimate. Packing needs the count, which takes the same pass to find.
    if pipeline.lengths is None or callable(pipeline.lengths):
        return _counted(pipeline, unused)
    lengths = np.asarray(pipeline.lengths)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf" or (lengths < 0).any() or (lengths % 1).any():
        raise SettingsError("Packing needs `lengths` to hold each sample's number of tokens. Correct or remove it.")
    return lengths.astype(np.int64)


def _fingerprint(source: str | None, rows: PackedRows, options: str) -> str | None:
    if source is None:
        return None
    # With the layout in it, a release that packs differently cannot resume an old checkpoint on other rows.
    layout = (array.astype("<i8").tobytes() for array in (rows.layout.documents, rows.layout.sizes, rows.layout.rows))
    return digest(b"packed", source.encode(), options.encode(), *layout)
