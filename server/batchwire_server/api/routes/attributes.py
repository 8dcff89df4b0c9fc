"""The route of a dataset's exposed attributes. They may be large, so the dataset's own route gives only their names."""

import base64

from fastapi import APIRouter

from batchwire.errors import NotFoundError
from batchwire_server.api.models import Attribute
from batchwire_server.api.routes import ServiceDep

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.get("/{name}/attributes/{attribute}")
async def get_attribute(name: str, attribute: str, service: ServiceDep) -> Attribute:
    """One attribute of the dataset, as a trainer reads it on `loader.dataset`."""
    frames = service.dataset(name).attributes
    if attribute not in frames:
        raise NotFoundError(f"{name!r} exposes no attribute {attribute!r}. It exposes {', '.join(frames) or 'none'}.")
    return Attribute(frame=base64.b64encode(frames[attribute]).decode())
