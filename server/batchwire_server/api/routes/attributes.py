"""The route of a dataset's exposed attributes. They may be large, so the dataset's own route gives only their names."""

import base64
from typing import Annotated

from fastapi import APIRouter, Query

from batchwire.errors import NotFoundError
from batchwire_server.api.models import Attribute, VariantQuery
from batchwire_server.api.routes import CatalogDep

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.get("/{name}/attributes/{attribute}")
async def get_attribute(
    name: str, attribute: str, query: Annotated[VariantQuery, Query()], catalog: CatalogDep
) -> Attribute:
    """One attribute of the dataset, as a trainer reads it on `loader.dataset`."""
    async with catalog.using(name, query.variant()) as service:
        frames = service.dataset(name).attributes
    if attribute not in frames:
        raise NotFoundError(f"{name!r} exposes no attribute {attribute!r}. It exposes {', '.join(frames) or 'none'}.")
    return Attribute(frame=base64.b64encode(frames[attribute]).decode())
