"""What every kind of store offers, and the ways in which a request to one fails."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from batchwire.errors import DataError
from batchwire_server.sources.storage.urls import shown

STALL_SECONDS = 15.0  # A connection that is silent for this long is given up, and the request is made again.
PATIENCE_SECONDS = 120.0  # With one last attempt, this stays well under a worker's default batch_timeout.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_HEADWAY_BYTES = 2**20

Sink = Callable[[bytes], object]
Result = TypeVar("Result")


class StorageError(DataError):
    """A file that cannot be fetched as it was listed. That is no fault of its bytes, so it is never skipped."""


class Failure(Exception):
    """A failed attempt. The message holds no secret, and completes "Cannot read FILE: ..."."""


class Passing(Failure):
    """A failure that another attempt may not meet."""


class Changed(Failure):
    """A file that is not the one that was listed."""

    def __init__(self, how: str = "has changed") -> None:
        super().__init__(
            f"it {how} since it was listed. Put it back, or restart the server to serve the files as they are now"
        )


class Gone(Changed):
    """A file that was listed, and is no longer there."""

    def __init__(self) -> None:
        super().__init__("has been removed")


class Entry(NamedTuple):
    """A line of a listing."""

    path: str  # In the store's own terms. A folder's ends with a slash.
    size: int = 0
    version: str = ""  # Differs whenever the bytes do. Empty where the store tells nothing of the kind.


class Store(ABC):
    """The place of one source's files. It holds no connection, so it may be pickled, or shared across a fork."""

    path: str  # What the source names, in the store's own terms.
    wildcards = "*?["

    def __init__(self, source: str) -> None:
        self.source = source

    def __repr__(self) -> str:
        return f"{type(self).__name__}({shown(self.source)!r})"

    @abstractmethod
    def url(self, path: str) -> str:
        """For messages. It holds no secret."""

    @abstractmethod
    def stat(self, path: str) -> Entry | None:
        """`None` unless it is a file. Like `entries`, it retries by itself."""

    @abstractmethod
    def entries(self, folder: str, stem: str, deep: bool) -> Iterable[Entry]:
        """What is in a folder, or with `deep` the files below it. Names not beginning with `stem` may be left out."""

    @abstractmethod
    def fetch(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        """One attempt to pass a range to `sink`. It may end early, but passes no byte of another version."""


def refusal(status: int, code: str = "") -> Failure:
    """For an HTTP status. A store's own message is left out, since it may quote the request's keys."""
    answer = f"the store answered {status} {code}".rstrip()
    if (status >= 500 and status != 501) or status in (408, 429):
        return Passing(answer)
    if status in (412, 416):
        return Changed()
    return Failure(answer + ". Check the credentials, and that they may list and read it" * (status in (400, 401, 403)))


def retried(action: str, attempt: Callable[[], Result], received: Callable[[], int] = lambda: 0) -> Result:
    """Repeats `attempt` with growing pauses. `action` completes "Cannot ...", and `received` counts bytes so far."""
    pause, since, mark, attempts = _FIRST_PAUSE, time.monotonic(), 0, 0
    while True:
        before, attempts = received(), attempts + 1
        try:
            return attempt()
        except Failure as failure:
            problem, may_pass = str(failure).rstrip("."), isinstance(failure, Passing)
        # Raised out here, so that no library's error, which may quote a credential, hangs on it as its context.
        if not may_pass:
            raise StorageError(f"Cannot {action}: {problem}.")
        if received() - mark >= _HEADWAY_BYTES:  # A long transfer may meet any number of cuts.
            since, mark = time.monotonic(), received()
        if received() > before:
            pause = _FIRST_PAUSE
        if (waited := time.monotonic() - since) + pause > PATIENCE_SECONDS:
            raise StorageError(
                f"Cannot {action}: {problem}, after {attempts} attempts in {waited:.0f} s. Check the store and the "
                "network."
            )
        # Not the global generator, which is seeded for the batch.
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE)
