"""How long the pool waits before it acts, which follows from what a new worker costs."""

from dataclasses import dataclass, replace
from typing import Self

from batchwire_server.config.server import ServerSettings

_FEWEST_EXTRAS = 8  # A small pool may still have this many, since each owner of long jobs holds a worker.
_DEAR_EXTRAS = 2  # Each has a copy of the data.
_PATIENCE_STARTS = 8  # Enough for two tries at a load that hangs.


@dataclass(frozen=True)
class Pace:
    """The pool's time limits, in seconds. The defaults suit workers that are forked."""

    is_dear: bool = False  # Each worker loads the targets for itself: under spawn, and on Ray.
    grace: float = 1.0  # For a job that nobody wants, after which its worker is replaced.
    long_job: float = 0.5  # After which a job counts as holding its worker against other owners.
    linger: float = 2.0  # For an extra worker to be needed again.
    patience: float = 30.0  # For jobs to wait while there is no worker at all.

    @classmethod
    def of(cls, settings: ServerSettings) -> Self:
        is_dear = settings.ray is not None or not settings.forks
        return cls(is_dear, patience=cls.patience + 2 * (settings.load_timeout or 0))

    def after_start(self, seconds: float) -> Self:
        """Given what the first worker took. A dear one is worth waiting for as long as its replacement would take."""
        cost = seconds if self.is_dear else 0
        return replace(
            self,
            grace=self.grace + cost,
            long_job=self.long_job + cost / 2,
            linger=self.linger + 10 * cost,
            patience=max(self.patience, _PATIENCE_STARTS * seconds),
        )

    def most_extras(self, size: int) -> int:
        return _DEAR_EXTRAS if self.is_dear else max(_FEWEST_EXTRAS, size)
