"""The rebuilding of what a served function returned, with a `RemoteLoader` for each loader."""

from collections.abc import Callable
from typing import Any

from batchwire.errors import ProtocolError


def rebuild(shape: Any, make: Callable[[str], Any]) -> Any:
    match shape:
        case {"loader": str(name)}:
            return make(name)
        case {"tuple": list(items)}:
            return tuple(rebuild(one, make) for _, one in items)
        case {"dict": list(items)}:
            return {key: rebuild(one, make) for key, one in items}
    raise ProtocolError(f"The shape of the server's result cannot be read: {shape!r:.200}")
