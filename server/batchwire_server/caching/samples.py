"""The samples of `Pipeline(cache=True)`: each from the store if it is there and current, or else loaded and kept.

A load must draw from no generator, so a hit and a miss leave the random streams alike. Both give a copy made from the
record, so `transform` sees the same thing, and can change neither the cache nor what the dataset holds.
"""

import logging
import os
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Self

import numpy as np

from batchwire_server.caching.arrays import Unkeepable
from batchwire_server.caching.equality import difference
from batchwire_server.caching.records import Classes, Packed, Undecodable, pack, read
from batchwire_server.caching.schedules import Schedules
from batchwire_server.caching.store import SampleStore, file_stamp
from batchwire_server.caching.watch import Watch
from batchwire_server.faults import Uncacheable
from batchwire_server.pipeline.generators import Generators, global_states, seed_generators, set_global_states
from batchwire_server.pipeline.torch_internals import set_worker_info, swap_worker_info
from batchwire_server.pipeline.transformed import load_together

ADVICE = "Move what is random or follows the epoch into transform=, or leave cache off."

_RECHECKED = 1 / 256  # The share of hits that are loaded again and compared.
_RECENT = 4096  # Samples that were kept last: those of a batch, or more.
_LIBRARY_DOUBTS = 16  # Samples that are loaded twice in each worker, before a library's doubtful calls are trusted.

_log = logging.getLogger("batchwire")


@contextmanager
def unused(copies: bool = False) -> Iterator[None]:
    """Within this, no cache is read or filled. With `copies`, samples still look as they would from a cache."""
    before, CachedSamples.bypass = CachedSamples.bypass, "copies" if copies else "originals"
    try:
        yield
    finally:
        CachedSamples.bypass = before


class CachedSamples:
    """A function from an index to the dataset's sample."""

    bypass: ClassVar[str] = ""

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.dataset, self._size = name, dataset, len(dataset)
        self.schedules = Schedules(dataset)
        self.store: SampleStore | None = None
        self.classes: Classes = {}
        self.loads_together = False  # Whether the dataset's `__getitems__` gives a list of samples.
        self._chance, self._pid = random.Random(), os.getpid()
        self._doubts, self._appearances = 0, Generators.appearances
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._suspects: set[int] = set()
        self._proven: set[frozenset[Any]] = {frozenset()}
        self._warned: set[str] = set()

    def __call__(self, key: Any) -> Any:
        store = self.store
        if store is None or self.bypass == "originals" or not isinstance(key, int | np.integer):
            return self.dataset[key]
        if not 0 <= (index := int(key)) < self._size:
            return self.dataset[key]
        if self.bypass:
            return self._copy(index, self._load(index))[0]
        self.check_epoch()
        if (sample := self._kept(store, index)) is not None:
            return self._rechecked(store, index, sample) if self._is_due(index) else sample
        return self._copy(index, self._load(index))[0] if store.is_full else self._fill(store, index)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def check_epoch(self) -> None:
        if path := self.schedules.changed():
            raise Uncacheable(f"set_epoch changes {path}, which the dataset reads before transform. {ADVICE}")

    def watched(self, index: int) -> tuple[Any, Watch]:
        """The sample from the dataset, which is refused if it draws."""
        watch = Watch()
        try:
            with watch:
                sample = self._load(index)
        finally:
            if watch.drawn:  # Even if it then failed: which samples fail would be a matter of chance.
                raise Uncacheable(
                    f"Sample {index} draws from {watch.drawn[0].replace('.untransformed', '')} before transform, or "
                    f"seeds it, and a cache would repeat one draw for ever. {ADVICE} A generator that is made from "
                    "the index, such as np.random.default_rng(index), is fine."
                )
        return sample, watch

    def packed(self, sample: Any) -> tuple[Any, Packed]:
        """A copy of the sample, and what it was made from. Raises `Unkeepable`, or the failure of an image's file."""
        try:
            packed = pack(sample, self.classes)
        except Undecodable as error:
            raise error.__cause__ or error from None
        try:
            copy = packed.sample(self.classes)
            path = None if packed.kinds in self._proven else difference(sample, copy)
        except Exception as error:
            raise Unkeepable(f"something that cannot be read back ({type(error).__name__}: {error})") from None
        if path:
            raise Unkeepable(f"something that is not the same after pickling, at {path}")
        if packed.kinds is not None:
            self._proven.add(packed.kinds)
        return copy, packed

    def _kept(self, store: SampleStore, index: int) -> Any:
        if (record := store.get(index)) is None:
            return None
        with suppress(Exception):  # Such as for a class that has moved.
            files, packed = read(record)
            if all(file_stamp(path) == stamp for path, stamp in files):
                return packed.sample(self.classes)
        store.forget(index)
        return None

    def _load(self, index: int) -> Any:
        """Alone, so that the files that are opened are this sample's."""
        samples = load_together(self.dataset, [index]) if self.loads_together else None
        return self.dataset[index] if samples is None else samples[0]

    def _copy(self, index: int, sample: Any) -> tuple[Any, Packed | None]:
        try:
            return (None, None) if sample is None else self.packed(sample)
        except Unkeepable as error:
            if (reason := str(error).partition("(")[0]) not in self._warned and not self.bypass:
                self._warned.add(reason)
                _log.warning("%s: samples such as %d are not cached, since they hold %s.", self.name, index, error)
            return sample, None

    def _fill(self, store: SampleStore, index: int) -> Any:
        loaded, watch = self.watched(index)
        sample, packed = self._copy(index, loaded)
        if packed is not None:
            self._doubts += bool(watch.library_doubt)
            if watch.doubt or (watch.library_doubt and self._doubts <= _LIBRARY_DOUBTS):
                self._check_repeats(store, index, sample, watch)
            store.put(index, packed.pieces(watch.files))
            self._recent.append(index)
        return sample

    def _check_repeats(self, store: SampleStore, index: int, sample: Any, watch: Watch) -> None:
        with _other_seeds(index):
            again = self.watched(index)[0]
        if again is not None and (path := difference(sample, again)):
            store.clear()  # Others may have come out the same twice by chance.
            raise Uncacheable(unrepeated(index, path, watch))

    def _is_due(self, index: int) -> bool:
        # A draw from a generator that the load itself made was not seen. Its batch is now being made again.
        if self._appearances != Generators.appearances:
            self._appearances, self._suspects = Generators.appearances, set(self._recent)
            self._recent.clear()
        if index in self._suspects:
            self._suspects.remove(index)
            return True
        if self._pid != os.getpid():  # Or else all workers would choose alike.
            self._pid = os.getpid()
            self._chance.seed()
        return self._chance.random() < _RECHECKED

    def _rechecked(self, store: SampleStore, index: int, kept: Any) -> Any:
        try:
            sample, watch = self.watched(index)
        except BaseException:
            store.forget(index)
            raise
        if sample is None:
            store.forget(index)
            return None
        if (path := difference(kept, sample)) is None:
            return kept
        store.clear()
        self._check_repeats(store, index, sample, watch)
        message = (
            f"Sample {index} is no longer what the cache holds: {path} differs. Its data has changed in a way that the "
            "server cannot see, or it follows the clock, the seed or earlier samples. Earlier batches may have had "
            "outdated samples. The cache has been emptied, so if it was the data, start the trainer again."
        )
        _log.error("%s: %s", self.name, message)
        raise Uncacheable(message)


@contextmanager
def _other_seeds(index: int) -> Iterator[None]:
    """For the global generators and `get_worker_info()`, which are then as before."""
    states, info = global_states(), swap_worker_info(None)
    try:
        set_worker_info(getattr(info, "dataset", None), seed_generators("cache", 0, 0, index))
        yield
    finally:
        set_global_states(states)
        swap_worker_info(info)


def unrepeated(index: int, path: str, watch: Watch) -> str:
    cause = f" It calls {watch.doubt or watch.library_doubt}()." if watch.doubt or watch.library_doubt else ""
    return (
        f"Sample {index} is random before transform: it was loaded twice, and {path} differs.{cause} Usual causes are "
        f"a generator with no seed, the worker's seed, the clock, and state that is kept between samples. {ADVICE}"
    )
