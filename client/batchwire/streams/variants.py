"""The request that has a server build a variant."""

from typing import Any

from batchwire.errors import NotFoundError, SettingsError
from batchwire.transport.connection import Connection
from batchwire.transport.socket import Interrupt
from batchwire.wire.messages import Built, parse
from batchwire.wire.reader import FrameReader

_ROUTE = "/v1/variants"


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
