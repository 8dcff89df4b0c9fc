"""The calls of `set_epoch`, made so that a worker's dataset is in the state that a local run would have at that epoch.

A local run calls it once for each epoch, in order, and it may build on the last call, as by shuffling a list in place.
A worker meets epochs in any order. So it takes back what later calls changed, and makes the calls that it has missed.
"""

import inspect
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakSet

from batchwire.errors import DataError
from batchwire_server.pipeline.generators import Generators, seed_generators
from batchwire_server.pipeline.reach import ABSENT, PLAIN, Place, held_by, is_a, names_in, namespace, walk
from batchwire_server.pipeline.snapshots import Changes, Snapshot, can_undo, unshared

logger = logging.getLogger("batchwire")

MAX_REPLAYED = 10_000  # A higher number is a step count or a seed, and no run has made a call for each one below it.

_KEPT_STATES = 4  # Enough for two jobs to go to and fro between their epochs.
_SLOW_SECONDS = 0.05

_entered: "WeakSet[Epochs]" = WeakSet()


class _State(NamedTuple):
    """What the calls up to some epoch left behind."""

    saved: dict[Hashable, Any]
    streams: dict[str, int]


def find_targets(roots: Mapping[str, Any]) -> dict[str, Any]:
    """By path, the outermost objects that have a `set_epoch`, such as the dataset under a `Subset`."""
    found: dict[int, Place] = {}
    held: set[int] = set()  # What one root's targets hold is theirs to call, also where the next root holds it too.

    def enters(place: Place) -> bool:
        if not place.in_code and id(place.value) not in held and _takes_epoch(place):
            found[id(place.value)] = place
            held.add(id(place.value))
        return not place.in_code and id(place.value) not in held

    for name, root in roots.items():
        deque(walk({name: root}, (), enters), maxlen=0)
        held.update(id(one.value) for place in found.values() for one in held_by(place.value))
    return {place.path: place.value for place in found.values()}


@contextmanager
def muted(objects: Iterable[Any]) -> Iterator[None]:
    """Makes their `set_epoch` do nothing, for user code that would repeat the calls that the server makes."""
    spaces = {id(own): own for one in objects if hasattr(one, "set_epoch") and (own := namespace(one)) is not None}
    places = [Place("", own, "set_epoch", own.get("set_epoch", ABSENT)) for own in spaces.values()]
    for place in places:
        place.write(lambda *_, **__: None)
    try:
        yield
    finally:
        for place in places:
            place.write(place.value)


def _takes_epoch(place: Place) -> bool:
    if place.path == "dataset":  # It may hand attributes on from another.
        return getattr(place.value, "set_epoch", None) is not None
    if not hasattr(type(place.value), "set_epoch"):
        return False
    try:
        inspect.signature(place.value.set_epoch).bind(0)
    except (TypeError, ValueError):
        return False
    return True


class Epochs:
    """The epoch that one pipeline's objects are in."""

    def __init__(
        self, name: str, dataset: Any, targets: dict[str, Any], generators: Generators, call: Callable[..., Any]
    ) -> None:
        """`call` runs user code, as `Fetcher.call` does."""
        self._name, self.targets, self._generators, self._call = name, targets, generators, call
        self._indexed = {path: one for path, one in {"dataset": dataset, **targets}.items() if _is_indexed(one)}
        self._epoch: int | None = -1  # -1 is before any call, and None is no epoch in particular.
        self._first: Changes = {}
        self._states = {-1: _State({}, generators.streams)}
        self._sizes: dict[str, int] | None = None
        self._names: set[str] | None = None
        self._refusal: DataError | None = None
        self.slow = False

    @property
    def keeps_data(self) -> bool:
        """Whether the calls have left more behind than the epoch's number."""
        return any(type(now := cell.save()) is not int or now != self._epoch for cell, _ in self._first.values())

    def enter(self, epoch: int) -> None:
        self.displace_others()
        if epoch == self._epoch or not self.targets:
            return
        if self._refusal is not None:
            raise self._refusal
        if epoch > MAX_REPLAYED and self._sizes is None:
            self.enter(0)
        _entered.add(self)
        start = max(known for known in self._states if known < epoch) if epoch <= MAX_REPLAYED else -1
        self._restore(start)
        if epoch <= MAX_REPLAYED and start + 1 < epoch:
            self._advance(range(start + 1, epoch))
        started = time.perf_counter()
        # Made even where its result was kept, since it may also change what no snapshot can see.
        self._advance(range(epoch, epoch + 1))
        self.slow = time.perf_counter() - started > _SLOW_SECONDS
        if epoch > MAX_REPLAYED and self.keeps_data:
            logger.warning(
                "%s: set_epoch(%d) was called without the calls for the epochs before it.", self._name, epoch
            )
        self._check_sizes(epoch)
        self._disturb_others()

    def displace_others(self) -> None:
        """Pipelines may share objects. One with slow calls is disturbed only where it is known to."""
        for other in [one for one in _entered if one is not self]:
            if not other.slow or not {*map(id, self.targets.values())}.isdisjoint(map(id, other.targets.values())):
                other.leave()

    def leave(self) -> None:
        """Puts back the state before any call."""
        _entered.discard(self)
        self._restore(-1)
        self._disturb_others()

    def _disturb_others(self) -> None:
        for other in _entered:
            if other is not self and not self._first.keys().isdisjoint(other._first):
                other._epoch = None

    def _restore(self, epoch: int) -> None:
        if epoch != self._epoch:
            state = self._states[epoch]
            for key, (cell, first) in self._first.items():
                cell.restore(state.saved.get(key, first))
            self._epoch, self._generators.streams = epoch, state.streams
            self._generators.search()

    def _advance(self, epochs: range) -> None:
        self._epoch, self._names = None, self._names or _names_used(self.targets)
        snapshot = Snapshot(self.targets, self._names)
        try:
            with unshared(self.targets):
                for epoch in epochs:
                    self._generators.seed(seed_generators("set_epoch", 0, epoch, 0))
                    for path, target in self.targets.items():
                        what = "The dataset's set_epoch" if path == "dataset" else f"{path}.set_epoch"
                        self._call(what, target.set_epoch, epoch)
                    self._generators.search(regroup=True)
                    if epoch == 0:
                        self._sizes = {path: len(one) for path, one in self._indexed.items()}
        finally:
            changes = snapshot.changes()
            self._first = {key: change for key, change in changes.items() if can_undo(change[0])} | self._first
        if lasting := [cell.place.path for cell, _ in changes.values() if not can_undo(cell)]:
            self._refusal = DataError(
                f"The set_epoch of {self._name!r} changes {lasting[0]} in place, and that is too large to keep a copy "
                "of. Workers must be able to go back to an earlier epoch. Have set_epoch assign a new object, such as "
                "an order of indices, and leave the data as it is."
            )
            raise self._refusal
        self._epoch = epoch
        self._states.pop(epoch, None)
        saved = {key: cell.save() for key, (cell, _) in self._first.items()}
        self._states[epoch] = _State(saved, self._generators.streams)
        for old in list(self._states)[1:-_KEPT_STATES]:
            del self._states[old]

    def _check_sizes(self, epoch: int) -> None:
        for path, first in (self._sizes or {}).items():
            if (size := len(self._indexed[path])) != first:
                self._epoch = None
                raise DataError(
                    f"set_epoch({epoch}) changes len({path}) of {self._name!r} from {first:,} to {size:,}, "
                    "and a served dataset has one size. Keep all the samples in the dataset, and choose each "
                    "epoch's with a sampler that has set_epoch."
                )


def _is_indexed(value: Any) -> bool:
    return hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")


def _names_used(targets: Mapping[str, Any]) -> set[str]:
    """The variables that `set_epoch` mentions, or the functions that it calls."""
    functions: dict[str, list[FunctionType]] = {}
    for place in walk(targets):
        found = vars(place.value).items() if is_a(place.value, type) else [(place.key, place.value)]
        for name, value in found:
            if type(value) is FunctionType and is_a(name, PLAIN):
                functions.setdefault(name, []).append(value)
    names = ["set_epoch"]
    for name in names:
        for function in functions.pop(name, ()):
            names += *names_in(function.__code__), *function.__code__.co_freevars
    return set(names)
