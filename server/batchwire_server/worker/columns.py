"""Facts about every sample that some samplers need: its class, and its length."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwire.errors import SettingsError
from batchwire.wire.codec.fields import flatten
from batchwire_server.collate.conventions import is_token_ids
from batchwire_server.collate.padding import PadCollate, pad_collate
from batchwire_server.ipc.jobs import Measured
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.keys import Indices

_JOB_SECONDS = 0.05  # Of measuring. Other trainers' batches wait no longer, and no time-out comes near.


def by_position(column: Any) -> Any:
    """A pandas Series goes by its own index otherwise, which a split or a shuffle has changed."""
    return getattr(column, "iloc", column)


def label_codes(labels: Any) -> tuple[list[Any], Indices]:
    try:
        values = np.asarray(labels)
        values = values.astype(str) if values.dtype.hasobject else values
    except ValueError:
        raise SettingsError("labels must hold one class per sample, but holds lists.") from None
    if values.ndim != 1:
        raise SettingsError(f"labels must hold one class per sample, but has shape {values.shape}.")
    classes, codes = np.unique(values, return_inverse=True)
    return classes.tolist(), codes.astype(np.int64)


def read_labels(fetcher: Fetcher) -> Indices:
    """The codes are narrow, since the HTTP process stands still while it unpickles them."""
    classes, codes = label_codes(fetcher.pipeline.labels)
    return codes.astype(np.min_scalar_type(-len(classes) - 1))


def read_lengths(fetcher: Fetcher, indices: range) -> Indices:
    """Those of the first few, and at least one, where the samples are slow to load."""
    given = fetcher.pipeline.lengths
    if given is not None and not callable(given):
        lengths = np.asarray(given[indices.start : indices.stop : indices.step])
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any():
            raise SettingsError(f"The lengths of {fetcher.name!r} must be whole numbers, none below zero.")
        return lengths.astype(np.int64)
    fetcher.begin(0)
    lengths, deadline = np.zeros(len(indices), np.int64), time.monotonic() + _JOB_SECONDS
    for place, index in enumerate(indices):
        if place and time.monotonic() > deadline:
            return lengths[:place]
        samples, _, skipped = fetcher.seeded(0, 0, index, fetcher.fetch, [index])
        if skipped:
            continue
        if given is None:
            lengths[place] = _length(fetcher.name, samples[0])
        else:
            lengths[place] = fetcher.call(f"Measuring sample {index}", lambda sample: int(given(sample)), samples[0])
    return lengths


def _token_count(ids: Any) -> int:
    """A tokenizer that is asked for tensors gives one text the shape (1, length)."""
    return int(ids.shape[1]) if getattr(ids, "ndim", 1) == 2 and len(ids) == 1 else len(ids)


def _length(dataset: str, sample: Any) -> int:
    fields, are_ids = _measured(dataset, sample)
    return max(map(_token_count if are_ids else len, fields.values()))


def _measured(dataset: str, sample: Any) -> tuple[dict[str, Any], bool]:
    """The `input_ids` fields, of which the longest counts, or else the first sequence, and which of the two."""
    leaves = list(flatten(sample))
    if isinstance(sample, Mapping) and (ids := {path: leaf for path, leaf in leaves if is_token_ids(path)}):
        return ids, True
    for path, leaf in leaves:
        if getattr(leaf, "ndim", 0) or (isinstance(leaf, list | tuple) and not any(isinstance(x, str) for x in leaf)):
            return {path: leaf}, False
    raise SettingsError(
        f"The samples of {dataset!r} hold no sequence of numbers to take a length from. "
        "Serve Pipeline(..., lengths=...) with their lengths, or with a function that measures one."
    )


def name_length(fetcher: Fetcher, indices: range) -> Measured:
    """Refuses samples whose first sequence says nothing of a length, such as a picture's channels."""
    if fetcher.pipeline.lengths is not None:
        return Measured()
    fetcher.begin(0)
    fetched = (fetcher.seeded(0, 0, index, fetcher.fetch, [index]) for index in indices)
    if (one := next((one for one in fetched if not one.skipped), None)) is None:
        return Measured(guess=True)
    sample, collate = one.samples[0], fetcher.pipeline.collate_fn
    leaves = dict(flatten(sample, details=False))
    most = max(3 if hasattr(leaf, "getbands") else getattr(leaf, "ndim", 0) for leaf in leaves.values())
    if most > 2 and not (isinstance(sample, Mapping) and any(map(is_token_ids, leaves))):
        kind = "images" if most == 3 else f"arrays of {most} dimensions"
        raise SettingsError(f"The samples are {kind}, which have no length.")
    fields, are_ids = _measured(fetcher.name, sample)
    if are_ids:
        return Measured(" or ".join(fields))
    ((path, leaf),) = fields.items()
    if leaf is sample and isinstance(sample, tuple):
        raise SettingsError("The samples are tuples of single numbers, which have no length.")
    return Measured(path, collate is not pad_collate and not isinstance(collate, PadCollate), getattr(leaf, "ndim", 1))
