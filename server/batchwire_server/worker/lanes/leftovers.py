"""What a pass leaves in a dataset for the next one. A local loader keeps all of it, and a lane only what is safe.

A lane begins each earlier pass and abandons it. Its position or its buffer would make the next pass lose or repeat
samples, so those are taken back. Generators, counts of epochs and reordered lists stay.
"""

import re
from collections import Counter
from collections.abc import Generator, Hashable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from batchwire_server.pipeline.fetcher import USER_FAILURES
from batchwire_server.pipeline.generators import owned_states, reseed
from batchwire_server.pipeline.reach import ABSENT, GENERATORS, is_a
from batchwire_server.pipeline.snapshots import Cell, Changes, Content, Snapshot, Variable, can_undo
from batchwire_server.sampling.keys import derive_key

TASTED = 16  # Samples after the first, which show what a pass keeps changing.
# Only its name tells a count of passes from a count of the files that a pass has opened.
_COUNT = re.compile(r"epoch|seed|pass|iters|iteration|calls", re.IGNORECASE)


class Leftovers:
    """Those of one lane's source. `is_alike` says that every lane's tastes read the same items."""

    def __init__(self, source: Mapping[str, Any], is_alike: bool) -> None:
        self._source, self._is_alike = source, is_alike
        self._moving: set[str] = set()  # The paths of what changes from sample to sample.
        self._start: Snapshot | None = None
        self._states: dict[Any, str] = {}
        self.dropped: set[str] = set()  # The paths of what tastes changed once, and could not keep.

    def taste(self, items: Generator[Any], epoch: int, is_thorough: bool) -> None:
        """Begins an earlier epoch's pass. The first and the last taste must be thorough."""
        snapshot, before = Snapshot(self._source), owned_states(self._source)
        begun = None
        with suppress(*USER_FAILURES):  # A fault in another epoch is not this one's.
            next(items)
            if is_thorough:
                first, begun = Snapshot(self._source), owned_states(self._source)
                list(islice(items, TASTED))
                self._moving |= {cell.place.path for cell, _ in first.changes().values()}
        with suppress(*USER_FAILURES):
            items.close()
        taken_back: Changes = {}
        for key, (cell, saved) in snapshot.changes().items():
            is_once = cell.place.path not in self._moving
            is_generator = isinstance(cell, Variable) and is_a(cell.save(), GENERATORS)
            if not (is_once and (_is_safe(cell, saved) or (is_generator and self._is_alike))):
                taken_back[key] = cell, saved
                if is_once and (is_generator or _is_counted(cell, saved)):
                    self.dropped.add(cell.place.path)
        undo(taken_back)
        for generator, state in owned_states(self._source).items():
            if not self._is_alike:
                # Each lane has drawn another amount, and generators that were equal in all lanes must stay so.
                if before.get(generator, state) != state:
                    reseed(generator, derive_key(before[generator], epoch))
            elif begun is not None and begun.get(generator) != state:
                # Left as it is, it would repeat the first epoch's draws a few samples later.
                reseed(generator, derive_key(state, epoch))

    def watch(self) -> None:
        """Called before the lane's own pass."""
        self._start, self._states = Snapshot(self._source), owned_states(self._source)

    def lost(self, is_tasted: bool) -> list[str]:
        """Once that pass has ended, the paths of what it has changed and the next epoch will not get."""
        if self._start is None:
            return []
        found = [
            cell.place.path
            for cell, saved in self._start.changes().values()
            if not cell.place.in_code and _has_moved(cell, saved) and not (is_tasted and _is_safe(cell, saved))
        ]
        if not is_tasted:
            drawn = {id(one) for one, state in owned_states(self._source).items() if self._states.get(one) != state}
            found += [one.path for one in self._start.places if id(one.value) in drawn and not one.in_code]
        return found


def undo(changes: Mapping[Hashable, tuple[Cell, Any]]) -> bool:
    """False if some of them remain."""
    for cell, saved in changes.values():
        if can_undo(cell):
            cell.restore(saved)
    return all(can_undo(cell) for cell, _ in changes.values())


def _is_safe(cell: Cell, saved: Any) -> bool:
    """Whether a change can alter only the order of the next pass."""
    now = cell.save()
    if isinstance(cell, Variable) and is_a(now, (int, float)):
        return bool(_COUNT.search(cell.place.path.rpartition(".")[2]))
    if isinstance(cell, Content) and not cell.whole:
        return False
    if type(now) is list and type(saved) is list:
        return Counter(map(id, now)) == Counter(map(id, saved))
    is_flat = isinstance(cell, Content) and getattr(now, "ndim", 0) == 1 and is_a(now, type(saved))
    with suppress(TypeError):
        return is_flat and Counter(now.tolist()) == Counter(saved.tolist())
    return False


def _is_counted(cell: Cell, saved: Any) -> bool:
    now = cell.save() if isinstance(cell, Variable) else None
    return type(now) in (int, float) and type(saved) in (int, float) and bool(now != saved)


def _has_moved(cell: Cell, saved: Any) -> bool:
    """What was empty or unset before is a cache or a handle, which a fresh copy makes again."""
    if isinstance(cell, Content):
        return type(saved) is not list or saved[0] > 0
    now = cell.save()
    if saved is None or saved is ABSENT:
        return type(now) is int and bool(_COUNT.search(str(cell.place.key)))
    if is_a(saved, (list, tuple)) and is_a(now, (list, tuple)):
        return bool(saved) and list(map(_identity, saved)) != list(map(_identity, now))
    if hasattr(type(saved), "ndim") and is_a(now, type(saved)) and hasattr(saved, "tolist"):
        return bool(saved.tolist() != now.tolist())
    return is_a(saved, (int, float, str)) and (type(now) is not type(saved) or bool(now != saved))


def _identity(value: Any) -> Any:
    return value if is_a(value, (int, str)) else id(value)
