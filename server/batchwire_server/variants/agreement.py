"""The agreement between a job's ranks on the version of the code that an epoch takes.

Ranks never talk, and a reload may fall between their first requests. So the first rank to begin an epoch decides for
the others, who are known by asking for the same dataset, parameters, epoch and world size.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from batchwire_server.sessions.commons import Commons

_WAIT_SECONDS = 60  # For a late rank, unless another is still reading. Later, it is taken for one of a new job.
_KEPT_EPOCHS = 4096


@dataclass
class _Choice:
    """The version of one epoch, and the loop of each rank that has been told."""

    code: str
    asked: float = 0.0
    loops: dict[int, tuple[str, int]] = field(default_factory=dict)


class Agreement:
    """The choices for recent epochs."""

    def __init__(self, commons: Commons) -> None:
        self._commons = commons
        self._choices: dict[Hashable, _Choice] = {}

    def choose(self, epoch: Hashable, rank: int, loop: tuple[str, int], newest: str, binds: bool) -> str:
        """`loop` is a session, and a number that tells its loops apart. One that asks again gets the same answer."""
        choice = self._choices.get(epoch)
        if choice is None or choice.loops.get(rank, loop) != loop or self._is_over(choice):
            choice = _Choice(newest)
        if not binds:
            return choice.code
        choice.loops[rank], choice.asked = loop, time.monotonic()
        self._choices.pop(epoch, None)
        self._choices[epoch] = choice
        if len(self._choices) > _KEPT_EPOCHS:
            del self._choices[next(iter(self._choices))]
        return choice.code

    def _is_over(self, choice: _Choice) -> bool:
        sessions = (self._commons.sessions.get(name) for name, _ in choice.loops.values())
        return time.monotonic() - choice.asked > _WAIT_SECONDS and not any(one and one.streams for one in sessions)
