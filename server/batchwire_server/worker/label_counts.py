"""The count of a dataset's labels, for the inspector: classes, sets of classes, tags of tokens, or numbers."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from batchwire.errors import SettingsError
from batchwire.wire.codec.arrays import Array
from batchwire.wire.codec.fields import as_array, flatten
from batchwire_server.collate.conventions import IGNORED_LABEL, PREVIEWED_TOKENS
from batchwire_server.ipc.jobs import NO_LABELS, CountLabels
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker.columns import by_position
from batchwire_server.worker.preview.leaves import Json, is_binary

_SECONDS = 1.0  # Of reading one sample after another. The count is kept, so a worker spends this once.
_MOST_BYTES = 32_000_000  # Of labels, held for counting.
_LONGEST_NAME = 300
_LARGEST_FETCH = 64
_MOST_CLASSES = 1000  # Listed from each end.
_BINS = 40
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass
class _Labels:
    """The labels of the samples that were read, end to end."""

    values: Array
    samples: int
    widths: set[tuple[int, ...]] = field(default_factory=lambda: {()})  # The shapes that one sample's have.
    are_tags: bool = False  # There is one for each token.
    are_tokens: bool = False  # They are the tokens themselves, as a language model learns them.


class _Row(NamedTuple):
    """One sample's labels."""

    values: Array
    are_tags: bool = False
    are_tokens: bool = False


def count_labels(fetcher: Fetcher, job: CountLabels) -> Json:
    """Either `labels` or `values` of the dataset's statistics."""
    names, subject = fetcher.pipeline.label_names, "labels" if job.field is None else f"The field {job.field}"
    found = _given(fetcher, job.spread) if job.field is None else _loaded(fetcher, job.field)
    values, known = found.values, {"counted": found.samples, "field": job.field}
    if found.are_tokens and names is None:
        raise SettingsError(NO_LABELS)
    is_one = found.widths == {()}
    (width,) = next(iter(found.widths)) if len(found.widths) == 1 and not is_one else (0,)
    if width > 1 and is_binary(values) and not found.are_tags and width == len(names or range(width)):
        hot = values.reshape(-1, width).astype(bool)
        counts = dict(enumerate(hot.sum(0).tolist()))
        return {"labels": {**known, "kind": "multi", **_classes(counts, names)}}
    if values.dtype.kind == "f" and not (is_one and _are_classes(values, names, job.field is None)):
        return {"values": {**known, **_numbers(values)}}
    if not is_one and names is None and values.dtype.kind != "U":
        raise SettingsError(
            f"{subject} holds sequences with no names for their values, such as token ids. "
            "If they are classes, name them with Pipeline(..., label_names=...)."
        )
    classes, numbers = np.unique(values, return_counts=True)
    if job.field and values.dtype.kind == "U" and len(classes) == len(values) > 1:
        raise SettingsError(f"{subject} holds another text in every sample, so it has no classes to count.")
    counts = dict(zip(classes.tolist(), numbers.tolist(), strict=True))
    ignored = 0 if is_one else counts.pop(IGNORED_LABEL, 0)
    kind = "class" if is_one else "token" if found.are_tags else "list"
    return {"labels": {**known, "kind": kind, "ignored": ignored, **_classes(counts, names)}}


def _are_classes(floats: Array, names: list[str] | None, are_given: bool) -> bool:
    """Floats are numbers, unless they are whole and something says that they are classes, or they are 0 and 1."""
    if are_given or names:
        return bool((floats == np.round(floats)).all())
    return is_binary(floats)


def _given(fetcher: Fetcher, spread: range) -> _Labels:
    size, labels = len(fetcher.pipeline.labels), by_position(fetcher.pipeline.labels)
    if _values(labels[0]).ndim == 0:
        values = _values(labels[spread.start : spread.stop : spread.step])
        return _Labels(values, len(values))
    return _joined(_Row(_values(labels[index])) for index in _scattered(size))


def _loaded(fetcher: Fetcher, path: str) -> _Labels:
    fetcher.begin(0)
    return _joined(_labels_of(sample, path) for sample in _samples(fetcher))


def _samples(fetcher: Fetcher) -> Iterator[Any]:
    """Fetches grow while they are quick, since some datasets load many samples for the price of one."""
    indices, size = _scattered(len(fetcher.dataset)), 1
    while some := list(islice(indices, size)):
        began = time.monotonic()
        yield from fetcher.seeded(0, 0, some[0], fetcher.fetch, some).samples
        if time.monotonic() - began < _SECONDS / 20 and not fetcher.unbatched:
            size = min(2 * size, _LARGEST_FETCH)


def _scattered(size: int) -> Iterator[int]:
    """Every index once, or as many as there is time for, in an order whose every prefix is evenly spread."""
    stride, deadline = round(size * _GOLDEN), time.monotonic() + _SECONDS
    while math.gcd(stride, size) != 1:
        stride += 1
    for place in range(size):
        yield place * stride % size
        if time.monotonic() > deadline:
            return


def _labels_of(sample: Any, path: str) -> _Row:
    leaves = dict(flatten(sample, details=False))
    # An empty or a mixed list is no leaf.
    labels = sample[path] if isinstance(sample, Mapping) and path in sample else leaves.get(path)
    if labels is None:
        raise SettingsError(f"The collate function makes the field {path}, which a sample lacks or leaves empty.")
    values = _values(labels)
    tokens = [_values(leaf) for name, leaf in leaves.items() if name.endswith(PREVIEWED_TOKENS)]
    tokens = [one for one in tokens if values.ndim == 1 and one.shape == values.shape]
    return _Row(values, bool(tokens), any(((values == one) | (values == IGNORED_LABEL)).all() for one in tokens))


def _values(labels: Any) -> Array:
    values = np.asarray(labels) if (array := as_array(labels)) is None else array
    if values.dtype.kind in "OSU":
        values = values.astype(str)
        return values.astype(f"U{_LONGEST_NAME}") if values.itemsize > 4 * _LONGEST_NAME else values
    return values


def _joined(rows: Iterator[_Row]) -> _Labels:
    parts, widths, are_tags, are_tokens, held = [], set(), True, True, 0
    for values, has_tags, has_tokens in rows:
        if values.ndim > 1:
            raise SettingsError(f"One sample's labels have the shape {values.shape}, so they are not counted.")
        parts.append(values.reshape(-1))
        widths.add(values.shape)
        are_tags, are_tokens = are_tags and has_tags, are_tokens and has_tokens
        if (held := held + values.nbytes) > _MOST_BYTES:
            break
    if not held:
        raise SettingsError("None of the samples that were tried has a label.")
    return _Labels(np.concatenate([part for part in parts if part.size]), len(parts), widths, are_tags, are_tokens)


def _classes(counts: dict[Any, int], label_names: list[str] | None) -> Json:
    names = dict(enumerate(label_names or []))
    if names.keys() >= {label for label in counts if label != -1}:  # Hugging Face's test splits hold -1.
        counts = dict.fromkeys(names, 0) | counts  # A class with no sample is the worst imbalance.
    ordered = Counter(counts).most_common()

    def listed(some: list[tuple[Any, int]]) -> list[Json]:
        return [{"name": names.get(label, str(label)), "count": count} for label, count in some]

    return {
        "classes": len(counts),
        "total": sum(counts.values()),
        "empty": sum(not count for count in counts.values()),
        "counts": listed(ordered[:_MOST_CLASSES]),
        "rarest": listed(ordered[_MOST_CLASSES:][-_MOST_CLASSES:]),
    }


def _numbers(values: Array) -> Json:
    finite = values[np.isfinite(values)]
    if not finite.size:
        raise SettingsError("Every label that was read is NaN or infinite.")
    # By way of text, so that a float32 keeps its own few digits.
    low, median, high = (float(str(one)) for one in np.quantile(finite, [0, 0.5, 1], method="inverted_cdf"))
    shares = (finite.astype(np.float64) / 2 - low / 2) / (high / 2 - low / 2 or 1)
    counts = np.bincount(np.clip(shares * _BINS, 0, _BINS - 1).astype(int), minlength=_BINS if low < high else 1)
    return {
        "total": values.size,
        "not_finite": values.size - finite.size,
        "min": low,
        "median": median,
        "max": high,
        "counts": counts.tolist() if low < high else [finite.size],
    }
