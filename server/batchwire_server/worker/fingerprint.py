"""A dataset's fingerprint and its probe, both from the same few samples.

The fingerprint names the data, across restarts, moved files and machines. It covers the size, any labels and lengths
that are given, the tensors of a `TensorDataset`, and those samples. A change in any other sample goes unnoticed.

The probe is a digest of each field of those samples as one batch. It covers the collate function too, and tells whether
two servers or workers would make the same batches. Only the fields that both sides have are compared.

Checkpoints store the fingerprint, and servers of different releases compare probes, so neither may change.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any

import numpy as np
from torch.utils.data import Subset, TensorDataset

from batchwire.errors import DataError
from batchwire.wire.codec.fields import as_array, flatten
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.keys import digest
from batchwire_server.worker.columns import label_codes

_PROBES = 8
_PROBE_FIELDS = 32
_READINGS = (3, 16)  # Of those samples: the least, and the most that are made within the time below.
_READING_SECONDS = 0.25
_WHOLE_BYTES = 2**28  # Of each tensor held in memory; a larger one is read at an even stride.

Digests = dict[str, str]  # By the path of each field.
Loads = list[dict[int, Any]]  # The samples of each load, by index.


def probe_indices(size: int) -> list[int]:
    return sorted({(size - 1) * number // (_PROBES - 1) for number in range(_PROBES)}) if size else []


def fingerprint(fetcher: Fetcher, indices: list[int], loads: Loads) -> str:
    """It adds each load of the samples at `indices` to `loads`, for the probe."""
    pipeline, parts = fetcher.pipeline, _stored(fetcher.dataset)
    if pipeline.labels is not None:
        parts.append(label_codes(pipeline.labels)[1].tobytes())
    if pipeline.lengths is not None and not callable(pipeline.lengths):
        parts.append(np.asarray(pipeline.lengths, dtype=np.int64).tobytes())
    samples = _repeatable(_read(fetcher, indices, loads) for _ in count())
    parts += [f"{path}={one[path]}".encode() for one in samples for path in sorted(one)]
    return f"{len(pipeline.dataset)}-{digest(*parts)}"


def _repeatable(readings: Iterator[list[Digests]]) -> list[Digests]:
    """The first reading, less any field that has randomness of its own and so would differ after a restart.

    Such a field may be the same in most readings, as with a rare augmentation, so there are as many as are cheap.
    """
    deadline = time.monotonic() + _READING_SECONDS
    first, unstable = next(readings), set[str]()
    for number, reading in enumerate(islice(readings, _READINGS[1] - 1), 2):
        for one, other in zip(first, reading, strict=True):
            unstable.update(path for path in one.keys() | other.keys() if one.get(path) != other.get(path))
        if number >= _READINGS[0] and time.monotonic() > deadline:
            break
    return [{path: value for path, value in one.items() if path not in unstable} for one in first]


def _stored(dataset: Any) -> list[bytes]:
    if type(dataset) is Subset:
        return [_keys(dataset.indices), *_stored(dataset.dataset)]
    arrays = map(as_array, getattr(dataset, "tensors", ()) if isinstance(dataset, TensorDataset) else ())
    return [digest(rows[:: 1 + rows.nbytes // _WHOLE_BYTES].tobytes()).encode() for rows in arrays if rows is not None]


def _keys(keys: Any) -> bytes:
    if isinstance(keys, range):  # It may be too long to list.
        return repr(keys).encode()
    try:
        return np.asarray(keys).astype(np.int64, casting="same_kind").tobytes()
    except (TypeError, ValueError):  # A Subset is how a dataset with other keys than integers gets served.
        return _content(list(keys)).encode(errors="replace")


def _read(fetcher: Fetcher, indices: list[int], loads: Loads) -> list[Digests]:
    samples, digests = {}, {index: {"": "failed"} for index in indices}
    for index in indices:
        for _ in range(2):  # One failure may be chance.
            with suppress(DataError):
                samples[index] = sample = fetcher.sample(index)
                digests[index] = {key.encode(errors="replace").decode(): _digest(one) for key, one in flatten(sample)}
                break
    # Only where these are the very samples that a batch would hold.
    if all(samples.get(index) is not None for index in indices) and not hasattr(fetcher.dataset, "__getitems__"):
        loads.append(samples)
    return list(digests.values())


def probe_digests(fetcher: Fetcher, indices: list[int], loads: Loads) -> Digests:
    """Of the samples as a trainer gets them, under one seed.

    One load is enough where the fingerprint's loads all make that same batch. They are collated only now, since a
    collate function may change the samples that a dataset holds.
    """
    found = _batches(fetcher, indices)
    if len(loads) < _READINGS[0] or _repeatable([_batches(fetcher, indices, loaded)] for loaded in loads) != [found]:
        (found,) = _repeatable(chain([[found]], ([_batches(fetcher, indices)] for _ in count())))
    return dict(islice(found.items(), _PROBE_FIELDS))


def _batches(fetcher: Fetcher, indices: list[int], loaded: dict[int, Any] | None = None) -> Digests:
    """Of the samples as one batch or, where they make none, as a batch each."""
    if indices and not fetcher.unbatched and (together := _batch(fetcher, indices, loaded)):
        return together
    return {f"{path} of {index}": one for index in indices for path, one in _batch(fetcher, [index], loaded).items()}


def _batch(fetcher: Fetcher, indices: list[int], loaded: dict[int, Any] | None) -> Digests:
    with suppress(DataError):
        fetcher.seed(0, 0, 0)
        samples, _, skipped = fetcher.fetch(indices) if loaded is None else ([loaded[one] for one in indices], (), ())
        if not skipped:
            fields = flatten(fetcher.collate(samples, indices))
            return {path: _digest(leaf, f"{getattr(leaf, 'dtype', '')}") for path, leaf in fields}
    return {}


def _digest(leaf: Any, dtype: str = "") -> str:
    return digest((dtype + _content(leaf)).encode(errors="replace"))


def _content(leaf: Any) -> str:
    if isinstance(leaf, os.PathLike) or (isinstance(leaf, str) and os.sep in leaf and os.path.exists(leaf)):
        return os.path.basename(leaf)
    if isinstance(leaf, list | tuple):
        return ",".join(map(_content, leaf))
    values = np.asarray(leaf) if isinstance(leaf, float) else as_array(leaf)
    if values is None or values.dtype.hasobject:
        return repr(leaf) if isinstance(leaf, bool | int | str | bytes) else type(leaf).__name__
    if values.dtype.kind not in "fc":
        return f"{values.shape}{digest(values.tobytes())}"
    # Computed floats differ in their last bits between processors, so two coarse sums stand for them.
    sizes = np.nan_to_num(np.abs(values).astype(np.float64).ravel(), posinf=0)
    ramp = np.arange(sizes.size) % 7 + np.where(values.real.ravel() < 0, 8, 1)
    with np.errstate(over="ignore"):
        return f"{values.shape}{sizes.sum():.3e}{(sizes * ramp).sum():.3e}"
