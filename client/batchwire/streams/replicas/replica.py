"""The record that a loader keeps of each replica, from one epoch to the next."""

import logging
from dataclasses import dataclass

from batchwire.errors import BatchwireError
from batchwire.transport.connection import Connection

logger = logging.getLogger("batchwire")

_LEASE_SECONDS = 0.25  # Long enough that a request costs little, and short enough to follow a change of speed.


@dataclass(eq=False)
class Replica:
    """One server, its measured speed, and what the log has said of it. Whether it is in use is each read's to judge."""

    connection: Connection
    outage: str = ""  # The code of the error that was last logged, until it sends a batch again.
    pause: float = 0.0  # Before it is next checked.
    workers: int = 1
    batch_bytes: float = 0.0
    lease_seconds: float = _LEASE_SECONDS
    _rate: float = 0.0  # Steps a second, in one lease.

    @property
    def lease_steps(self) -> int:
        """The steps of its next lease: one for each of its workers at least, and more the faster it has been."""
        return max(self.workers, round(self._rate * _LEASE_SECONDS))

    def learn(self, steps: int, size: int, seconds: float) -> None:
        self._rate += (0.5 if self._rate else 1.0) * (steps / max(seconds, 1e-6) - self._rate)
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
