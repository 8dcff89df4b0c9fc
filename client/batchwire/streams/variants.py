"""The requests that have servers build a variant."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from batchwire.errors import NotFoundError, SettingsError, UnavailableError
from batchwire.transport.connection import Connection
from batchwire.transport.socket import Interrupt
from batchwire.wire.messages import Built, parse
from batchwire.wire.params import Variant
from batchwire.wire.reader import FrameReader

logger = logging.getLogger("batchwire")

_ROUTE = "/v1/variants"
_POLL_SECONDS = 0.25


def build(connection: Connection, body: dict[str, Any]) -> Built:
    """Waits for as long as that takes, since the server shows life meanwhile."""
    try:
        with connection.stream(body, Interrupt(), _ROUTE) as readinto:
            reader = FrameReader(readinto)
            while not isinstance(message := parse(reader.read(), connection.url), Built):
                pass
            return message
    except NotFoundError as error:
        if str(error).startswith(f"There is no route {_ROUTE}"):
            raise SettingsError(f"The server at {connection.url} is too old for params. Upgrade it.") from None
        raise


def await_code(connections: Sequence[Connection], name: str, variant: Variant, seconds: float) -> None:
    """Replicas reload one edit at different speeds. One that is still behind after this is refused with its layout."""
    deadline, body = time.monotonic() + seconds, {"name": name, **variant.entries()}

    def is_behind(connection: Connection) -> bool:
        with suppress(UnavailableError):
            return time.monotonic() < deadline and build(connection, body).code not in ("", variant.code)
        return False

    for connection in filter(is_behind, connections):
        logger.warning("%s: waiting for the replica %s to reload the new code too.", name, connection.url)
        while is_behind(connection):
            time.sleep(_POLL_SECONDS)
