"""The record that a loader keeps of each replica, from one epoch to the next."""

import logging
from dataclasses import dataclass

from batchwire.errors import BatchwireError
from batchwire.transport.connection import Connection

logger = logging.getLogger("batchwire")

_LEASE_SECONDS = 0.25  # Long enough that a request costs little, and short enough to follow a change of speed.
_OPENINGS = 3  # Where a request is slow to open, as over TLS on a long link, a lease lasts so many times that.


@dataclass(eq=False)
class Replica:
    """One server, its measured speed, and what the log has said of it. Whether it is in use is each read's to judge."""

    connection: Connection
    outage: str = ""  # The code of the error that was last logged, until it sends a batch again.
    pause: float = 0.0  # Before it is next checked.
    workers: int = 1
    batch_bytes: float = 0.0
    lease_seconds: float = _LEASE_SECONDS
    _steps: float = 0.0  # That fill a lease's time, smoothed.

    @property
    def lease_steps(self) -> int:
        """The steps of its next lease: one for each of its workers at least, and more the faster it has been."""
        return max(self.workers, round(self._steps))

    def learn(self, steps: int, size: int, seconds: float, opening: float) -> None:
        """From a lease that has ended. `opening` is the part of its seconds before its first frame."""
        fitting = steps * max(_LEASE_SECONDS, _OPENINGS * opening) / max(seconds, 1e-6)
        self._steps += (0.5 if self._steps else 1.0) * (fitting - self._steps)
        if steps:
            self.batch_bytes, self.lease_seconds = size / steps, seconds

    def log_outage(self, error: BatchwireError) -> bool:
        """Whether this begins an outage. Each outage logs one line."""
        if is_new := error.code != self.outage:
            logger.warning("Going on without the replica %s until it can be used again. %s", self.connection.url, error)
        self.outage = error.code
        return is_new

    def log_recovery(self) -> None:
        if self.outage:
            logger.info("The replica %s is back in use.", self.connection.url)
        self.outage, self.pause = "", 0.0
