"""The opening of each cache that a pipeline asks for, after a trial that shows whether its samples can be kept.

The trial runs in a child process, since the template must load no sample. It also finds the cache's identity.
"""

import gc
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
import torch
from PIL import ImageFile

from batchwire.errors import DataError, SettingsError
from batchwire_server.caching.arrays import Unkeepable
from batchwire_server.caching.data_files import DataFiles, data_files, open_files
from batchwire_server.caching.equality import difference
from batchwire_server.caching.identity import Identity, digest_of
from batchwire_server.caching.records import FORMAT, class_name
from batchwire_server.caching.samples import CachedSamples, unrepeated
from batchwire_server.caching.store import SampleStore
from batchwire_server.caching.watch import Watch
from batchwire_server.faults import Uncacheable
from batchwire_server.forking import Forked
from batchwire_server.pipeline.definition import Pipeline, is_streamed
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher, user_traceback
from batchwire_server.pipeline.reach import Inert, Place, is_a, walk
from batchwire_server.pipeline.streams.at_hand import first_samples
from batchwire_server.pipeline.transformed import Transformed, apply_transform, load_together
from batchwire_server.sources.python.namespaces import Watched, readable
from batchwire_server.worker.trials.fingerprint import probe_indices
from batchwire_server.worker.user_samplers import yields_lists

logger = logging.getLogger("batchwire")

_SECONDS = 900  # For the trial, which may list millions of files on a network's disk.
_MOST_SAMPLES = 2**30  # The store's table takes 32 bytes for each.
_CONFIRMATIONS = 12  # Of a difference after the transform, which may have randomness that no seed reaches.


class _Unkept(NamedTuple):
    reason: str


class _Found(NamedTuple):
    identity: str
    files: DataFiles
    loads_together: bool


def open_caches(name: str, pipeline: Pipeline, cache_dir: Path, origin: str) -> None:
    """Raises `SettingsError` for a dataset that cannot be cached."""
    for path, wrapper in _wanting(pipeline):
        is_open = bool(wrapper.sample_cache)  # It is a part of a mix, and is served by itself too.
        label = name if path == "dataset" else f"{name} ({path.removeprefix('dataset.')})"
        samples: Any = wrapper.sample_cache[0] if is_open else CachedSamples(label, wrapper.untransformed)
        samples.schedules.follow({"dataset": pipeline.dataset, "collate_fn": pipeline.collate_fn})
        if is_open:
            continue
        samples.classes = {class_name(one): one for one in _classes(wrapper.untransformed)}
        with closing(Forked(partial(_Trial, name, pipeline, wrapper, samples))) as child:
            child.call("run", cache_dir)
            found = child.answer(_SECONDS)
        if isinstance(found, str):
            raise SettingsError(f"Cannot serve {name!r}: cache=True is refused for {label}. {found}")
        if found is None:
            logger.warning("%s: no samples are cached, since a trial of a few crashed or hung.", label)
            continue
        origin_here = f"{label} {origin} {type(samples.dataset).__qualname__} {found.files.folders[:1]}"
        store = SampleStore(cache_dir, name=label, origin=origin_here, identity=found.identity, size=len(wrapper))
        samples.store, samples.loads_together = store, found.loads_together
        wrapper.sample_cache = Inert([samples])
        _report(label, store, found.files)


def _wanting(pipeline: Pipeline) -> list[tuple[str, Transformed]]:
    def wants(place: Place) -> bool:
        return type(place.value) is Transformed and place.value.wants_cache

    places = walk({"dataset": pipeline.dataset}, (), lambda place: not (place.in_code or wants(place)))
    return [(place.path, place.value) for place in places if wants(place) and not place.in_code]


def _classes(dataset: Any) -> Iterator[type]:
    """Those within reach that pickle could not find by their names."""
    for kind in (place.value for place in walk({"dataset": dataset}) if is_a(place.value, type)):
        if getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is not kind:
            yield kind


def _report(name: str, store: SampleStore, files: DataFiles) -> None:
    watched = f" Data files that its identity covers: {files.stamped:,}." if files.stamped else ""
    logger.info("%s: %s.%s", name, store.summary(), watched)
    for folder in files.too_large:
        logger.warning(
            "%s: %s has too many files to watch. The cache will miss a change to one that is read outside Python, as "
            "by OpenCV. Give the dataset a folder that holds only its data.",
            name,
            folder,
        )


class _Trial:
    """A few samples, each loaded several times: under other seeds, in another epoch, and together."""

    def __init__(self, name: str, pipeline: Pipeline, wrapper: Transformed, samples: CachedSamples) -> None:
        torch.set_num_threads(1)  # A pool of threads does not survive a fork.
        logging.disable(logging.WARNING)  # The workers will say it all again.
        self._name, self._pipeline, self._wrapper, self._samples = name, pipeline, wrapper, samples

    def run(self, cache_dir: Path) -> _Found | str:
        """Or why the dataset is refused."""
        try:
            return self._run(cache_dir)
        except (Uncacheable, DataError, SettingsError) as error:
            return str(error)
        except USER_FAILURES as error:
            return f"Its trial raised\n{user_traceback(error)}"

    def _run(self, cache_dir: Path) -> _Found:
        samples, pipeline = self._samples, self._pipeline
        if len(samples.dataset) > _MOST_SAMPLES:
            raise Uncacheable(f"It has {len(samples.dataset):,} samples, and a cache holds at most {_MOST_SAMPLES:,}.")
        hooks = [hook for hook, _ in pipeline.defaults.init_hooks]
        identity = Identity({Watched: readable}).add([samples.dataset, hooks])
        identity.add([FORMAT, sys.version_info[:2], str(torch.__version__), np.__version__, PIL.__version__])
        identity.add(ImageFile.LOAD_TRUNCATED_IMAGES)
        if identity.has_handles:  # Then any file that this process has open may be the dataset's.
            gc.collect()
        others = set() if identity.has_handles else open_files()
        # Only the seeding and the epochs of a stream's fetcher are needed, and none of its rows.
        self._fetcher = Fetcher(self._name, first_samples(pipeline) if is_streamed(pipeline.dataset) else pipeline)
        sampler = self._fetcher.pipeline.defaults.sampler
        if self._fetcher.unbatched and sampler is not None and yields_lists(self._fetcher, sampler):
            raise Uncacheable("Its sampler asks the dataset for lists of indices, and samples are kept one by one.")
        self._fetcher.epochs.enter(0)
        indices = probe_indices(len(samples.dataset))
        first = self._load(indices, 0, 0)
        self._fetcher.generators.search()  # One may have been made on first use.
        second = self._load(list(first), 1, 0)
        self._compare(first, second)
        self._check_keepable(first)
        loads_together = self._check_together(first)
        samples.check_epoch()
        with suppress(DataError):  # Trainers will hear of it, if they get that far.
            self._fetcher.epochs.enter(1)
            samples.check_epoch()
            self._compare(first, self._load(list(first), 2, 1))
        loads = [(first[index][1], watch) for index, (_, watch) in second.items()]
        files = data_files(
            identity.texts, identity.files | (open_files() - others), loads, len(samples.dataset), cache_dir
        )
        # The samples themselves show what else has changed for all, such as a library or a setting in C.
        content = [digest_of(sample) for sample, _ in second.values()]
        self._check_transform({index: sample for index, (sample, _) in second.items() if type(sample) is not _Unkept})
        return _Found(str(identity.add([files.digest, content])), files, loads_together)

    def _load(self, indices: list[int], seed: int, epoch: int) -> dict[int, tuple[Any, Watch]]:
        """Those that load. Each is a copy, since a dataset may fill one buffer again and again."""
        found = {}
        for index in indices:
            self._fetcher.seed(seed, epoch, index)
            with suppress(*USER_FAILURES):
                sample, watch = self._samples.watched(index)
                if sample is not None:
                    found[index] = self._copy(sample), watch
        return found

    def _copy(self, sample: Any) -> Any:
        try:
            return self._samples.packed(sample)[0]
        except Unkeepable as error:
            return _Unkept(re.sub(r" at 0x\w+", "", str(error)))

    def _compare(self, first: dict[int, tuple[Any, Watch]], later: dict[int, tuple[Any, Watch]]) -> None:
        for index, (sample, watch) in later.items():
            if path := difference(first[index][0], sample):
                raise Uncacheable(unrepeated(index, path, watch))

    def _check_keepable(self, loaded: dict[int, tuple[Any, Watch]]) -> None:
        if loaded and all(type(sample) is _Unkept for sample, _ in loaded.values()):
            index, (sample, _) = next(iter(loaded.items()))
            raise Uncacheable(f"Sample {index} cannot be kept, since it holds {sample.reason}.")

    def _check_transform(self, kept: dict[int, Any]) -> None:
        """A kept sample must give what the dataset's own gives. Call it last: it may change what the dataset holds."""
        transform, dataset = self._wrapper.sample_transform, self._samples.dataset

        def result(index: int, other: int | None = None) -> Any:
            self._fetcher.seed(0, 0, index)
            try:
                loaded = dataset[index if other is None else other]
                return self._copy(apply_transform(transform, loaded if other is None else self._copy(kept[index])))
            except USER_FAILURES as error:
                return type(error)

        for index, other in zip(kept, reversed(kept), strict=True) if transform else ():
            own, cached = result(index), result(index, other)
            if (path := difference(own, cached)) and not any(
                difference(own, result(index)) or difference(cached, result(index, other))
                for _ in range(_CONFIRMATIONS)
            ):
                raise Uncacheable(
                    f"The transform makes something else of sample {index} once that has been kept: {path} differs. "
                    "It may rest on what the dataset notes as it loads, or on an image's open file. Put all that it "
                    "needs into the sample."
                )

    def _check_together(self, alone: dict[int, tuple[Any, Watch]]) -> bool:
        dataset, indices = self._samples.dataset, list(alone)
        if not indices or self._fetcher.unbatched or not getattr(dataset, "__getitems__", None):
            return False
        try:
            together = load_together(dataset, indices)
        except USER_FAILURES:
            return False
        if together is None and self._wrapper.sample_transform is None:
            raise Uncacheable("Its __getitems__ gives a batch rather than a list, and samples are kept one by one.")
        for index, sample in zip(indices, together or (), strict=False):
            if path := difference(alone[index][0], self._copy(sample)):
                raise Uncacheable(
                    f"Sample {index} is not the same from __getitems__ as by itself: {path} differs. Move what "
                    "depends on the rest of the batch, such as padding, into collate_fn."
                )
        return together is not None
