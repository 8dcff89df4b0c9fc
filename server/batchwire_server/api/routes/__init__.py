"""The routes, one module a resource, and what they share."""

from typing import Annotated, Any

from fastapi import Depends, Request

from batchwire.wire.frames import MEDIA_TYPE
from batchwire_server.variants.catalog import Catalog

MSGPACK_TOO: dict[int | str, dict[str, Any]] = {200: {"content": {MEDIA_TYPE: {}}}}


async def _catalog(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


CatalogDep = Annotated[Catalog, Depends(_catalog)]


def wants_msgpack(request: Request) -> bool:
    return "msgpack" in request.headers.get("accept", "")
