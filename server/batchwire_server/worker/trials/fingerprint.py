"""A dataset's fingerprint and its probe, both from the same few samples.

The fingerprint names the data, across restarts, moved files and machines. It covers the size, any labels and lengths
that are given, the tensors of a `TensorDataset`, and those samples. A change in any other sample goes unnoticed.

The probe is a digest of each field of those samples as one batch. It covers the collate function too, and tells whether
two servers or workers would make the same batches. Only the entries that both sides have are compared.

Checkpoints store the fingerprint, and servers of different releases compare probes, so neither may change.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from batchwire.errors import DataError
from batchwire.wire.codec.fields import as_array
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.transformed import Transformed, untransformed
from batchwire_server.sampling.keys import digest
from batchwire_server.worker.columns import label_codes
from batchwire_server.worker.trials.digests import Digester, Digests, Key, summary

_PROBES = 8
_PROBE_FIELDS = 32
_READINGS = (3, 16)  # Of those samples: the least, and the most that are made within the time below.
_VARIANTS = 2  # Readings under other seeds for the owned generators alone.
_READING_SECONDS = 0.25
_WHOLE_BYTES = 2**28  # Of each tensor held in memory; a larger one is read at an even stride.

Reading = list[Digests]  # Of each sample, or of one batch.


class Fingerprint(NamedTuple):
    """A fingerprint in its two parts, which `wire.fingerprints` describes."""

    name: str
    content: str = ""
    aliases: tuple[str, ...] = ()  # Other names that the first release may have given this data, by chance.


def probe_indices(size: int) -> list[int]:
    return sorted({(size - 1) * number // (_PROBES - 1) for number in range(_PROBES)}) if size else []


class Examination:
    """The readings of a pipeline's few samples, and what they show. Without `load`, it reads none."""

    def __init__(self, fetcher: Fetcher, load: bool) -> None:
        self._fetcher, self._load, self._digests = fetcher, load, Digester()
        self._loads: list[dict[int, Any]] = []  # The samples of each reading, by index, for the probe.
        self._found: Digests = {}
        self.unread: list[str] = []  # Classes whose content the fingerprint cannot see.
        self.unrepeated: list[str] = []  # Fields of the batch that differ under one seed.
        self.copied: list[str] = []  # Fields that follow an owned generator's state, but do not draw from it.

    @property
    def indices(self) -> list[int]:
        return probe_indices(len(self._fetcher.dataset)) if self._load else []

    def fingerprint(self) -> Fingerprint:
        """The name is the first release's, which left out fields that owned generators vary, and set no inner epoch."""
        fetcher = self._fetcher
        fetcher.begin(0)
        samples = _stable(_limited(self._read(fetcher) for _ in count()))
        self.unread = sorted({name for one in samples for key, name in one.items() if key.kind == "unread"})
        stored, named, aliases = self._stored(), samples, set[str]()
        released = fetcher.as_released(seeds_owned=True)
        if fetcher.generators.paths or released.epochs is not fetcher.epochs:
            released.begin(0)
            # A fixed number of readings gives the same name on every start.
            named = _stable([self._read(released, variant) for variant in range(1, _VARIANTS + 1)])
            varied = {key.path for one, own in zip(named, samples, strict=True) for key in own.keys() - one}
            self.copied = sorted(varied) if varied and released.epochs is fetcher.epochs and not self._draws() else []
        if fetcher.generators.paths:
            released = fetcher.as_released(seeds_owned=False)
            fetcher.generators.reset()
            released.begin(0)
            readings = _limited(self._read(released, 1) for _ in count())  # As many as that release had time for.
            aliases = {self._name(stored, _stable(readings[:last])) for last in range(1, len(readings) + 1)}
        name = self._name(stored, named)
        fetcher.begin(0)
        is_covered = samples == [_fields(one) for one in named] or _is_stored_whole(fetcher.dataset)
        return Fingerprint(name, "" if is_covered else _content(samples), tuple(sorted(aliases - {name})))

    def _draws(self) -> bool:
        """Whether any of the samples draws from an owned generator."""
        fetcher = self._fetcher
        for index in self.indices:
            fetcher.seed(0, 0, index)
            before = fetcher.generators.states()
            with suppress(DataError):
                fetcher.sample(index)
            if fetcher.generators.states() != before:
                return True
        return False

    def _stored(self) -> list[bytes]:
        pipeline = self._fetcher.pipeline
        parts = _stored(untransformed(pipeline.dataset))
        if pipeline.fingerprinted_labels is not None:
            parts.append(label_codes(pipeline.fingerprinted_labels)[1].tobytes())
        if pipeline.lengths is not None and not callable(pipeline.lengths):
            parts.append(np.asarray(pipeline.lengths, dtype=np.int64).tobytes())
        return parts

    def _name(self, stored: list[bytes], samples: Reading) -> str:
        fields = [{_printable(key.path): one for key, one in _fields(sample).items()} for sample in samples]
        parts = [f"{path}={one[path]}".encode() for one in fields for path in sorted(one)]
        return f"{len(self._fetcher.dataset)}-{digest(*stored, *parts)}"

    def _read(self, fetcher: Fetcher, variant: int = 0) -> Reading:
        samples, digests = {}, {index: {Key("field", ""): "failed"} for index in self.indices}
        fetcher.variant = variant
        try:
            for index in digests:
                for _ in range(2):  # One failure may be chance.
                    with suppress(DataError):
                        samples[index] = sample = fetcher.sample(index)
                        digests[index] = self._digests(sample)
                        break
        finally:
            fetcher.variant = 0
        # Only where these are the very samples that a batch would hold.
        is_whole = all(samples.get(index) is not None for index in digests)
        if is_whole and not variant and not hasattr(fetcher.dataset, "__getitems__"):
            self._loads.append(samples)
        return list(digests.values())

    def probe(self) -> dict[str, str]:
        """Of the samples as a trainer gets them, under one seed.

        One load is enough where the fingerprint's loads all make that same batch. They are collated only now, since a
        collate function may change the samples that a dataset holds.
        """
        found, loads = self._batches(), self._loads
        if len(loads) < _READINGS[0] or any([found] != one for one in _limited([self._batches(it)] for it in loads)):
            readings = _limited(chain([[found]], ([self._batches()] for _ in count())))
            self.unrepeated = _differing(one for (one,) in readings)
            (found,) = _stable(readings)
        self._found = found
        entries = {key.path: one for key, one in islice(_fields(found).items(), _PROBE_FIELDS)}
        for _, path in islice((key for key in found if key.kind == "content"), _PROBE_FIELDS):
            entries[f"{path} (content)"] = found[Key("content", path)]
            # Under this name, it is compared only with that of the very same values.
            if Key("order", path) in found:
                entries[f"{path} (order of {found.get(Key('values', path))})"] = found[Key("order", path)]
        return entries

    def probe_again(self) -> list[str]:
        """The fields that are no longer as `probe` found them."""
        return _differing([self._found, self._batches()])

    def changed_by(self, change: Callable[[], None]) -> list[str]:
        """The fields that are not the same after this call, of those that repeat."""
        before = self._batches()
        change()
        return [path for path in _differing([before, self._batches()]) if path not in self.unrepeated]

    def _batches(self, loaded: dict[int, Any] | None = None) -> Digests:
        """Of the samples as one batch or, where they make none, as a batch each."""
        indices = self.indices
        if indices and not self._fetcher.unbatched and (together := self._batch(indices, loaded)):
            return together
        each = ((index, self._batch([index], loaded)) for index in indices)
        return {Key(key.kind, f"{key.path} of {index}"): one for index, batch in each for key, one in batch.items()}

    def _batch(self, indices: list[int], loaded: dict[int, Any] | None) -> Digests:
        fetcher = self._fetcher

        def make() -> Digests:
            samples, _, skipped = fetcher.fetch(indices) if loaded is None else ([loaded[at] for at in indices], (), ())
            return {} if skipped else self._digests(fetcher.collate(samples, indices), dtypes=True)

        with suppress(DataError):
            return fetcher.seeded(0, 0, 0, make)
        return {}


def _limited(readings: Iterator[Reading]) -> list[Reading]:
    """As many as are cheap, since a field with a rare augmentation is the same in most."""
    deadline, made = time.monotonic() + _READING_SECONDS, []
    for reading in islice(readings, _READINGS[1]):
        made.append(reading)
        if len(made) >= _READINGS[0] and time.monotonic() > deadline:
            break
    return made


def _stable(readings: list[Reading]) -> Reading:
    """The first reading, less any field that has randomness of its own and so would differ after a restart."""
    first, unstable = readings[0], set[Key]()
    for reading in readings[1:]:
        for one, other in zip(first, reading, strict=True):
            unstable.update(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))
    # A field with slight noise may round to the same content by chance.
    unstable.update([Key("content", path) for kind, path in unstable if kind == "field"])
    return [{key: value for key, value in one.items() if key not in unstable} for one in first]


def _differing(batches: Iterable[Digests]) -> list[str]:
    """A field that is missing from a batch failed to load, which is another matter."""
    first: Digests = {}
    paths = [key.path for batch in batches for key, one in batch.items() if first.setdefault(key, one) != one]
    return list(dict.fromkeys(paths))


def _fields(digests: Digests) -> Digests:
    return {key: one for key, one in digests.items() if key.kind == "field"}


def _content(samples: Reading) -> str:
    def of(*kinds: str) -> str:
        found = [(key.path, key.kind, one) for sample in samples for key, one in sorted(sample.items())]
        return digest(*[_printable(f"{path}={one}").encode() for path, kind, one in found if kind in kinds])

    return f"{of('field', 'content')}.{of('values')[:8]}.{of('order')[:8]}"


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _stored(dataset: Any) -> list[bytes]:
    if type(dataset) is Subset:
        return [_keys(dataset.indices), *_stored(dataset.dataset)]
    arrays = map(as_array, getattr(dataset, "tensors", ()) if isinstance(dataset, TensorDataset) else ())
    return [digest(rows[:: 1 + rows.nbytes // _WHOLE_BYTES].tobytes()).encode() for rows in arrays if rows is not None]


def _is_stored_whole(dataset: Any) -> bool:
    """Whether `_stored` has every byte of every sample."""
    if type(dataset) is Transformed and dataset.sample_transform is None:
        return _is_stored_whole(dataset.untransformed)
    if type(dataset) is Subset:
        return _is_stored_whole(dataset.dataset)
    return type(dataset) is TensorDataset and all(
        type(rows) is torch.Tensor and as_array(rows) is not None and 2 * rows.nbytes < _WHOLE_BYTES
        for rows in dataset.tensors
    )


def _keys(keys: Any) -> bytes:
    if isinstance(keys, range):  # It may be too long to list.
        return repr(keys).encode()
    try:
        return np.asarray(keys).astype(np.int64, casting="same_kind").tobytes()
    except (TypeError, ValueError):  # A Subset is how a dataset with other keys than integers gets served.
        return summary(list(keys)).encode(errors="replace")
