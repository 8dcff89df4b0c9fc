"""Retries with exponential backoff, while a server is away."""

import logging
import secrets
import time

from batchwire.errors import UnavailableError
from batchwire.transport.refusals import Deferred
from batchwire.transport.socket import Interrupt

logger = logging.getLogger("batchwire")

FIRST_CONTACT_SECONDS = 5.0  # A server that has never answered is more likely a wrong address than an outage.
_PAUSE_SECONDS = (0.05, 2.0)  # The first and the longest.
_LONGEST_ASKED_SECONDS = 3600.0  # For a `retry_for` without end.


def next_pause(pause: float) -> float:
    """After a pause of 0 comes the first."""
    return min(max(2 * pause, _PAUSE_SECONDS[0]), _PAUSE_SECONDS[1])


def asked_pause(fault: object) -> float:
    """The seconds that an answer's `Retry-After` asked for, or 0."""
    return min(fault.seconds, _LONGEST_ASKED_SECONDS) if isinstance(fault, Deferred) else 0.0


class Retry:
    """The backoff of one stream or request. One outage lasts from a failure until `succeeded`, and logs one line."""

    def __init__(self, patience: float, interrupt: Interrupt) -> None:
        self._patience, self._interrupt = patience, interrupt
        self._since: float | None = None
        self._pause = 0.0
        self._logged = False
        self.reopened = False  # A connection was opened again with no outage. That counts too, once a batch has come.
        self.outages = 0

    def succeeded(self) -> None:
        self.outages += self.reopened
        self._since, self.reopened = None, False

    def wait(self, error: UnavailableError, reached: bool, plan: str) -> None:
        """Returns when it is time to try again, and raises when it is time to give up."""
        now, self.reopened = time.monotonic(), False
        patience = self._patience if reached else min(self._patience, FIRST_CONTACT_SECONDS)
        if self._since is None:
            self._since, self._pause, self._logged = now, next_pause(0), False
        # A server that is starting refuses at first, and then says that it is loading: the long wait begins there.
        if reached and patience and not self._logged and not self._interrupt.is_set():
            self._logged = True
            self.outages += 1
            logger.warning("%s Trying for up to %g seconds to %s.", error, patience, plan)
        left = self._since + patience - now
        # Spread out, so that many ranks do not return at one instant. The trainer's `random` is left alone.
        pause = max(self._pause * (0.5 + secrets.randbelow(100) / 200), asked_pause(error))
        if left <= 0 or self._interrupt.wait(min(left, pause)):
            advice = (
                f"Gave up after retry_for={patience:g} seconds."
                if reached
                else ("Is `batchwire serve` running there, and with --host 0.0.0.0 if that is another machine?")
            )
            raise UnavailableError(f"{error} {advice}") from None
        self._pause = next_pause(self._pause)
