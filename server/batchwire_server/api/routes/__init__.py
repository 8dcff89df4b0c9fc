"""The routes, one module a resource, and what they share."""

from typing import Annotated, Any

from fastapi import Depends, Request

from batchwire.wire.frames import MEDIA_TYPE
from batchwire_server.sessions.service import Service

MSGPACK_TOO: dict[int | str, dict[str, Any]] = {200: {"content": {MEDIA_TYPE: {}}}}


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]


def wants_msgpack(request: Request) -> bool:
    return "msgpack" in request.headers.get("accept", "")
