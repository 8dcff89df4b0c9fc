"""The calls of `set_epoch`, made so that a worker's dataset is in the state that a local run would have at that epoch.

A local run calls it once for each epoch, in order, and it may build on the last call, as by shuffling a list in place.
A worker meets epochs in any order. So it takes back what later calls changed, and makes the calls that it has missed.
"""

import dis
import inspect
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn
from weakref import WeakSet

from batchwire.errors import DataError
from batchwire_server.pipeline.generators import Generators, seed_generators
from batchwire_server.pipeline.reach import ABSENT, PLAIN, Place, held_by, is_a, namespace, walk
from batchwire_server.pipeline.snapshots import Changes, Snapshot, can_undo, unshared

logger = logging.getLogger("batchwire")

MAX_REPLAYED = 10_000  # A higher number is a step count or a seed, and no run has made a call for each one below it.

_KEPT_STATES = 4  # Enough for two jobs to go to and fro between their epochs.
_SLOW_SECONDS = 0.05
_COSTLY_SECONDS = 0.25  # Of one snapshot.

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
    if place.path == "dataset" or (not place.is_item and place.key == "untransformed"):
        # It may hand attributes on from another.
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

    calls = 0  # It grows whenever this process calls any `set_epoch`.

    def __init__(
        self,
        name: str,
        roots: Mapping[str, Any],
        targets: dict[str, Any],
        generators: Generators,
        call: Callable[..., Any],
    ) -> None:
        """`call` runs user code, as `Fetcher.call` does."""
        self._name, self.targets, self._generators, self._call = name, targets, generators, call
        self._indexed = {path: one for path, one in {**roots, **targets}.items() if _is_indexed(one)}
        self._reach = {id(one) for place in walk(roots) for one in (place.holder, place.value)}
        self._epoch: int | None = -1  # -1 is before any call, and None is no epoch in particular.
        self._first: Changes = {}
        self._states = {-1: _State({}, generators.streams)}
        self._sizes: dict[str, int] | None = None
        self._names = self._whole = names_used(targets)
        self.moved: set[int] = set()  # The ids of the generators that the last call made, seeded or drew from.
        self._refusal: DataError | None = None
        self.slow = False

    @property
    def keeps_data(self) -> bool:
        """Whether the calls have left more behind than the epoch's number."""
        values = [(cell.save(), cell.holds(first)) for cell, first in self._first.values()]
        return any(not is_unchanged and (type(now) is not int or now != self._epoch) for now, is_unchanged in values)

    def enter(self, epoch: int) -> bool:
        """Whether that took a call."""
        self.displace_others()
        if epoch == self._epoch or not self.targets:
            return False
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
        return True

    def displace_others(self) -> None:
        """Takes back other pipelines' calls where they changed something that this one can reach."""
        for other in [one for one in _entered if one is not self]:
            changed = (cell.owner for cell, _ in other._first.values())
            # Two calls may also meet where no snapshot can see. Ruling that out is worth a quick call, not a slow one.
            if (self.targets and not other.slow) or not self._reach.isdisjoint(map(id, changed)):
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
        state = self._states[epoch]
        self._generators.streams = state.streams
        if epoch != self._epoch:
            for key, (cell, first) in self._first.items():
                cell.restore(state.saved.get(key, first))
            self._epoch = epoch
            self._generators.search()

    def _advance(self, epochs: range) -> None:
        self._epoch, names = None, self._names
        Epochs.calls += 1
        started, snapshot = time.perf_counter(), Snapshot(self.targets, self._whole)
        is_costly = time.perf_counter() - started > _COSTLY_SECONDS
        if "next" in names and (used := [one for one in snapshot.places if _is_iterator(one) and one.key in names]):
            self._refuse(
                f"draws from the iterator {used[0].path}, which cannot be rewound", "Look the value up by epoch"
            )
        try:
            with unshared(self.targets, names):
                for epoch in epochs:
                    self._generators.seed(seed_generators("set_epoch", 0, epoch, 0))
                    before = self._generators.states()
                    for path, target in self.targets.items():
                        what = "The dataset's set_epoch" if path == "dataset" else f"{path}.set_epoch"
                        self._call(what, target.set_epoch, epoch)
                    self._generators.search(regroup=True)
                    self.moved = {key for key, state in self._generators.states().items() if before.get(key) != state}
                    if epoch == 0:
                        self._sizes = {path: len(one) for path, one in self._indexed.items()}
        finally:
            # A call may clear a cache that was empty, and loading samples then fills it for that epoch.
            changes = {key: one for key, one in snapshot.unset(names).items() if can_undo(one[0])} | snapshot.changes()
            self._first = {key: change for key, change in changes.items() if can_undo(change[0])} | self._first
        if lasting := [cell.place.path for cell, _ in changes.values() if not can_undo(cell)]:
            self._refuse(
                f"changes {lasting[0]} in place, and that is too large to keep a copy of",
                "Have set_epoch assign a new object, such as an order of indices, and leave the data as it is",
            )
        if is_costly and epoch:  # Large data that two epochs have only read is not copied again.
            changed = {part for cell, _ in self._first.values() for part in re.split(r"[.\[]", cell.place.path)}
            self._whole = names & changed
        self._epoch = epoch
        self._states.pop(epoch, None)
        saved = {key: cell.save() for key, (cell, _) in self._first.items()}
        self._states[epoch] = _State(saved, self._generators.streams)
        for old in list(self._states)[1:-_KEPT_STATES]:
            del self._states[old]

    def _refuse(self, fault: str, advice: str) -> NoReturn:
        self._refusal = DataError(
            f"The set_epoch of {self._name!r} {fault}. Workers must be able to go back to an earlier epoch. {advice}."
        )
        raise self._refusal

    def _check_sizes(self, epoch: int) -> None:
        for path, first in (self._sizes or {}).items():
            if (size := len(self._indexed[path])) != first:
                self._epoch = None
                raise DataError(
                    f"set_epoch({epoch}) changes len({path}) of {self._name!r} from {first:,} to {size:,}, "
                    "and a served dataset has one size. Keep all the samples in the dataset, and choose each "
                    "epoch's with a sampler that has set_epoch."
                )


def _is_iterator(place: Place) -> bool:
    return not place.is_item and hasattr(type(place.value), "__next__")


def _is_indexed(value: Any) -> bool:
    return hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")


def names_used(targets: Mapping[str, Any]) -> set[str]:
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
            names += _mentions(function.__code__)
    return set(names)


def _mentions(code: CodeType) -> list[str]:
    """Its names and its texts, which may be names too. An attribute whose `len` is all that it takes is left out."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PRECALL", "PUSH_NULL")]
    names = []
    for at, step in enumerate(steps):
        is_measured = at > 1 and steps[at - 2].argval == "len" and steps[min(at + 1, len(steps) - 1)].opname == "CALL"
        if type(step.argval) is CodeType:
            names += _mentions(step.argval)
        elif type(step.argval) is str and not is_measured and "FAST" not in step.opname:
            names.append(step.argval)
    return names
