"""The one way to fetch samples, skip bad ones, set the epoch and collate, for batches and for scans alike."""

import copy
import logging
import re
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch.utils.data import default_collate

from batchwire.errors import DataError
from batchwire_server.faults import CollationError, Reason
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.epochs import Epochs, find_targets
from batchwire_server.pipeline.generators import Generators, seed_generators
from batchwire_server.pipeline.torch_internals import Reserve, collate_into, set_worker_info
from batchwire_server.sampling.plan import name_indices

logger = logging.getLogger("batchwire")

USER_FAILURES = (Exception, SystemExit)

_PACKAGE = str(Path(__file__).parent.parent)
# The objects whose `set_epoch` the first release called: the dataset, a mix's parts, and packed documents.
_RELEASED_TARGETS = re.compile(r"dataset(\.parts\[\d+\])?(\.documents)?")
_WARM_UPS = (1, 8, 64)  # Evenly spaced samples. It goes on while they show that the dataset keeps something new.
_SCAN_CHUNK = 256  # Samples: enough for a batched tokenizer to pay off, and few enough to hold whatever their size.

Result = TypeVar("Result")


class Fetched(NamedTuple):
    """The samples that loaded, with their indices, and in skip mode the index and the fault of each that did not."""

    samples: Any
    indices: list[int]
    skipped: list[tuple[int, str]]


def get_items(dataset: Any, indices: list[int]) -> list[Any]:
    """For a dataset that wraps others: their samples, in one call where they offer that. A fetcher handles faults."""
    fetch_many = getattr(dataset, "__getitems__", None)
    return list(fetch_many(indices)) if fetch_many else [dataset[index] for index in indices]


class Fetcher:
    """The runner of one pipeline's user code. It turns whatever that raises into a `DataError` that names the place.

    A worker calls `begin` for each job and `seeded` for each batch. A scan at start-up calls neither: it must not run
    `worker_init_fn` before the fork, nor move the generators that the rest of the user's module draws from.
    """

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self.name, self.pipeline, self.dataset = name, pipeline, pipeline.dataset
        self.skips, self.unbatched = pipeline.on_error == "skip", pipeline.defaults.unbatched
        # DataLoader(sampler=BatchSampler(...), batch_size=None) hands the dataset a whole list as its key.
        self.list_keys = False
        self.between_samples: Callable[[], None] = lambda: None  # It may end a fetch with a `DataError`.
        self.on_progress: Callable[[], None] = lambda: None  # Before each batch, or sample that is loaded alone.
        self._is_warm = False
        self.variant = 0  # Another gives other draws from the generators that user code owns, and from those alone.
        self._roots = {"dataset": self.dataset, "collate_fn": pipeline.collate_fn}
        self._fetch_many = None if self.unbatched else getattr(self.dataset, "__getitems__", None)
        self._seeds: tuple[int, int, int] | None = None

    @cached_property
    def generators(self) -> Generators:
        """They are looked for after `worker_init_fn`, which often makes them."""
        if not (hooks := self.pipeline.defaults.init_hooks):
            return Generators(self._roots)
        seed = seed_generators("init", 0, 0, 0)
        given = {seed, torch.initial_seed(), torch.initial_seed() % 2**32}
        for hook, dataset in hooks:
            set_worker_info(dataset, seed)
            self.call("worker_init_fn", hook, 0)
        set_worker_info(self.dataset, seed)
        return Generators(self._roots, given)

    @cached_property
    def epochs(self) -> Epochs:
        generators = self.generators
        return Epochs(self.name, self._roots, find_targets(self._roots), generators, self.call)

    def as_released(self, seeds_owned: bool) -> Self:
        """A fetcher for the first release's fingerprints: it calls only the `set_epoch` methods that that did."""
        targets = {path: one for path, one in self.epochs.targets.items() if _RELEASED_TARGETS.fullmatch(path)}
        released = copy.copy(self)
        if not seeds_owned:
            released.generators = Generators({})
        if len(targets) < len(self.epochs.targets) or (self.epochs.moved and not seeds_owned):
            self.epochs.displace_others()
            released.epochs = Epochs(self.name, self._roots, targets, released.generators, self.call)
        return released

    def begin(self, epoch: int) -> None:
        is_new = self.epochs.enter(epoch) or not self._is_warm
        if is_new and self.generators.streams:
            self._warm_up()
        self._is_warm = True

    def _warm_up(self) -> None:
        """Loads a sample with the generators as user code made them, which is how a local worker begins.

        What a dataset draws on first use and keeps, such as a split, must not follow the seed of a worker's first
        batch. And generators that were seeded alike, but are drawn from at other rates, part here.
        """
        generators, size, done = self.generators, len(self.dataset), set[int]()
        generators.appeared()
        generators.reset(but=self.epochs.moved)
        set_worker_info(self.dataset, seed_generators("batch", 0, 0, 0))
        for count in _WARM_UPS:
            first_uses = generators.first_uses
            for index in sorted({size * number // count for number in range(count if size else 0)} - done):
                done.add(index)
                self.on_progress()
                with suppress(*USER_FAILURES):
                    self.dataset[[index] if self.list_keys else index]
            generators.appeared()
            if count == 1:
                generators.search(regroup=True)
            if generators.first_uses == first_uses:
                break

    def seed(self, seed: int, epoch: int, position: int) -> None:
        self.on_progress()
        self._seeds = seed, epoch, position
        set_worker_info(self.dataset, own_seed := seed_generators("batch", seed, epoch, position))
        self.generators.seed(own_seed, self.variant)
        if self.pipeline.reseed is not None:  # Last, so that it has the last word.
            self.call("reseed", self.pipeline.reseed, own_seed)

    def seeded(self, seed: int, epoch: int, position: int, work: Callable[..., Result], *arguments: Any) -> Result:
        """`work(*arguments)` under these seeds. It is redone if it made a generator, whose draws had no seed."""
        while True:
            self.seed(seed, epoch, position)
            try:
                result = work(*arguments)
            except DataError:
                if not self.generators.appeared():
                    raise
            else:
                if not self.generators.appeared():
                    return result

    def call(self, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except USER_FAILURES as error:
            raise self.failure(what, error) from None

    def failure(self, what: str, error: BaseException, kind: type[DataError] = DataError) -> DataError:
        return kind(f"{what} of {self.name!r} raised {_summary(error)}\n\nIn the worker:\n{user_traceback(error)}")

    def sample(self, index: int) -> Any:
        """One sample under a seed of its own, as it is previewed and fingerprinted. It is never skipped."""
        key = [index] if self.list_keys else index
        return self.seeded(0, 0, index, self.call, f"Sample {index}", self.dataset.__getitem__, key)

    def fetch(self, indices: list[int]) -> Fetched:
        if self.list_keys:
            sample = self.call(f"Loading samples {name_indices(indices)}", self.dataset.__getitem__, indices)
            return Fetched([sample], indices, [])
        if self._fetch_many is None:
            return self._fetch_each(indices)
        try:
            samples = self._fetch_many(indices)
        except USER_FAILURES as error:
            # One by one, from the same seeds, to learn which sample it was.
            if self._seeds is not None:
                self.seed(*self._seeds)
            fetched = self._fetch_each(indices)
            if not self.skips and self._seeds is not None:  # A scan may ask for more at once than any batch will.
                raise self.failure(f"Loading samples {name_indices(indices)}", error) from None
            return fetched
        return self._without_bad(samples, indices, {})

    def _fetch_each(self, indices: list[int]) -> Fetched:
        dataset, faults = self.dataset, dict[int, str]()
        samples: list[Any] = []
        for index in indices:
            self.between_samples()
            try:
                samples.append(dataset[index])
            except USER_FAILURES as error:
                if not self.skips:
                    raise self.failure(f"Sample {index}", error) from None
                faults[len(samples)] = Reason.of(f"raised {_summary(error):.300}", user_traceback(error))
                samples.append(None)
        return self._without_bad(samples, indices, faults)

    def _without_bad(self, samples: Any, indices: list[int], faults: dict[int, str]) -> Fetched:
        """`faults` goes by place, since a sample that is drawn twice may fail only once."""
        if not (self.skips and isinstance(samples, list | tuple) and any(sample is None for sample in samples)):
            return Fetched(samples, indices, [])
        kept = [place for place, sample in enumerate(samples) if sample is not None]
        skipped = [(indices[at], faults.get(at, "is None")) for at, sample in enumerate(samples) if sample is None]
        return Fetched([samples[place] for place in kept], [indices[place] for place in kept], skipped)

    def scan(self, measure: Callable[[Any, int], Any], description: str) -> list[Any]:
        """`measure(sample, index)` for every sample, with a progress bar. A skipped sample counts as 0."""
        size, console = len(self.dataset), Console(stderr=True)
        values, bad = [0] * size, []
        starts = range(0, size, _SCAN_CHUNK)
        for start in track(starts, description, console=console, transient=True, disable=not console.is_terminal):
            samples, indices, skipped = self.fetch(list(range(start, min(start + _SCAN_CHUNK, size))))
            bad += [index for index, _ in skipped]
            for index, sample in zip(indices, samples, strict=True):
                values[index] = measure(sample, index)
        if bad:
            logger.warning("%s: skipped %d samples that failed to load, such as %s.", description, len(bad), bad[:5])
        return values

    def collate(self, samples: Any, indices: list[int], reserve: Reserve | None = None) -> Any:
        try:
            if reserve is not None and self.pipeline.collate_fn is default_collate:
                return collate_into(reserve, samples[0] if self.unbatched else samples)
            return self.pipeline.collate_fn(samples[0] if self.unbatched else samples)
        except USER_FAILURES as error:
            raise self.failure(f"Collating samples {name_indices(indices)}", error, CollationError) from None


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not the server's own."""
    frame = error.__traceback__
    while frame and frame.tb_next and frame.tb_frame.f_code.co_filename.startswith((_PACKAGE, "<frozen")):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


def _summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except USER_FAILURES:
        return type(error).__name__
