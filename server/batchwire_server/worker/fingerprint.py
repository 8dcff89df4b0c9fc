"""A name for a dataset's content that survives restarts, moved files and other machines.

Checkpoints store it, so what goes into it cannot change. It covers the size, any labels and lengths that are given,
the tensors of a `TensorDataset`, and a few samples. A change in any other sample goes unnoticed.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import Subset, TensorDataset

from batchwire.errors import DataError
from batchwire.wire.codec.fields import as_array, flatten
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.keys import digest
from batchwire_server.worker.columns import label_codes

_PROBES = 8
_READINGS = (3, 16)  # Of the probes: the least, and the most that are made within the time below.
_READING_SECONDS = 0.25
_WHOLE_BYTES = 2**28  # Of each tensor held in memory; a larger one is read at an even stride.


def probe_indices(size: int) -> list[int]:
    return sorted({(size - 1) * number // (_PROBES - 1) for number in range(_PROBES)}) if size else []


def fingerprint(fetcher: Fetcher, probe: bool) -> str:
    pipeline, size = fetcher.pipeline, len(fetcher.dataset)
    parts = _stored(fetcher.dataset)
    if pipeline.labels is not None:
        parts.append(label_codes(pipeline.labels)[1].tobytes())
    if pipeline.lengths is not None and not callable(pipeline.lengths):
        parts.append(np.asarray(pipeline.lengths, dtype=np.int64).tobytes())
    if probe:
        samples = repeatable(lambda: [_probe(fetcher, index) for index in probe_indices(size)])
        parts += [f"{path}={one[path]}".encode() for one in samples for path in sorted(one)]
    return f"{size}-{digest(*parts)}"


def repeatable(read: Callable[[], list[dict[str, str]]]) -> list[dict[str, str]]:
    """What `read` gives, less any field that has randomness of its own and so would differ after a restart.

    Such a field may be the same in most readings, as with a rare augmentation, so there are as many as are cheap.
    """
    deadline = time.monotonic() + _READING_SECONDS
    first, unstable = read(), set[str]()
    for number in range(1, _READINGS[1]):
        if number >= _READINGS[0] and time.monotonic() > deadline:
            break
        for one, other in zip(first, read(), strict=True):
            unstable.update(path for path in one.keys() | other.keys() if one.get(path) != other.get(path))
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
        return content(list(keys)).encode(errors="replace")


def _probe(fetcher: Fetcher, index: int) -> dict[str, str]:
    for _ in range(2):  # One failure may be chance.
        with suppress(DataError):
            fetcher.seed(0, 0, index)
            sample = fetcher.call("Probing", fetcher.dataset.__getitem__, [index] if fetcher.list_keys else index)
            return {_safe(path): digest(content(leaf).encode(errors="replace")) for path, leaf in flatten(sample)}
    return {"": "failed"}


def _safe(path: str) -> str:
    return path.encode(errors="replace").decode()


def content(leaf: Any) -> str:
    if isinstance(leaf, os.PathLike) or (isinstance(leaf, str) and os.sep in leaf and os.path.exists(leaf)):
        return os.path.basename(leaf)
    if isinstance(leaf, list | tuple):
        return ",".join(map(content, leaf))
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
