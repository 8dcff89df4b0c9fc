"""Every error that batchwire raises on purpose. The server shares them, and sends each by its `code`."""

import reprlib
from typing import ClassVar


class BatchwireError(Exception):
    """The base of all batchwire errors."""

    code: ClassVar[str] = "error"


class SettingsError(BatchwireError, ValueError):
    """A wrong setting, target or data file. Trying again will not help."""

    code = "settings"


class NotFoundError(BatchwireError, LookupError):
    """A request for a dataset, session, sample or step that the server does not have."""

    code = "not_found"


class AuthError(BatchwireError):
    """A refusal of the token or the host name."""

    code = "auth"


class StateError(BatchwireError):
    """A saved state or a running epoch that does not belong to the data or the order now served."""

    code = "state"


class DataError(BatchwireError):
    """A failure of user code on the server: it raised, crashed or hung, or returned something that cannot be sent."""

    code = "data"


class LimitError(BatchwireError):
    """A request or a batch that is past one of the stated limits."""

    code = "limit"


class ProtocolError(BatchwireError):
    """Bytes from the other side that are not a batchwire stream."""

    code = "protocol"


class UnavailableError(BatchwireError, ConnectionError):
    """An outage: the server cannot be reached, is not ready, or cut the stream. Trying again may help."""

    code = "unavailable"


def from_code(code: object, message: str) -> BatchwireError:
    """The error that a server reported. A code from a later release becomes the base class."""
    for kind in BatchwireError.__subclasses__():
        if kind.code == code:
            return kind(message)
    return BatchwireError(message)


def quoted(value: object) -> str:
    """A value for a message: text as it is, and anything else cut to a safe size."""
    return value if isinstance(value, str) else reprlib.repr(value)
