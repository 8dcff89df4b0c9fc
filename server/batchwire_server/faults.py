"""The faults that the server's processes tell apart. A trainer sees each as the `BatchwireError` that it is."""

from batchwire.errors import DataError, UnavailableError
from batchwire.wire.tracebacks import abridged

_TRACEBACK_CHARACTERS = 3000  # Thousands may be kept.


class Reason(str):
    """Why a sample was skipped, in one line. The traceback goes along, for the list of jobs alone."""

    traceback = ""

    @classmethod
    def of(cls, line: str, traceback: str) -> "Reason":
        reason = cls(line)
        reason.traceback = abridged(traceback, _TRACEBACK_CHARACTERS)
        return reason


class CollationError(DataError):
    """A batch whose samples loaded, but which cannot be collated or sent."""


class Uncacheable(BaseException):
    """A dataset whose samples `cache=True` cannot keep. It is no `Exception`, so nothing takes it for a bad sample."""


class KilledWorkers(DataError):
    """A job that killed or hung a worker on each of its attempts. `ending` completes "the worker ..."."""

    def __init__(self, job: str, deaths: int, ending: str) -> None:
        super().__init__(f"{deaths} workers in a row were lost on {job}. The last one {ending}")
        self.job, self.ending = job, ending


class WorkerLost(Exception):
    """A worker that died or hung as it started. The message completes "the worker ..."."""


class LoadHung(UnavailableError):
    """A load of the targets that was given up. The message has its stack."""


class NodeLost(EOFError):
    """A worker's death that its job cannot have caused, such as the loss of its machine."""
