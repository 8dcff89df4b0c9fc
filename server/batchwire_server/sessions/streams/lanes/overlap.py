"""The watch for lanes that each yield the same samples, in orders of their own."""

from collections.abc import Iterable

_KEPT = 2**17
_ENOUGH = 16  # Shared samples for each lane.


class Overlap:
    """A count of the samples that come again. Those drawn at random do so within a lane as well as across lanes."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._first: dict[str, int] = {}  # The lane of each mark.
        self._across: set[str] = set()
        self._within: set[str] = set()

    def add(self, lane: int, marks: Iterable[str]) -> bool:
        """Whether it is plain by now."""
        for mark in marks:
            if mark in self._first:
                (self._within if self._first[mark] == lane else self._across).add(mark)
            elif len(self._first) < _KEPT:
                self._first[mark] = lane
        return len(self._across) >= self._lanes * max(_ENOUGH, 4 * len(self._within))
