"""Routes for orchestrators. They need no token, so they say nothing about the data."""

from fastapi import APIRouter

from batchwire.errors import UnavailableError
from batchwire_server.api.routes import CatalogDep

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def alive() -> dict[str, str]:
    """The HTTP process answers."""
    return {"status": "alive"}


@router.get("/readyz")
async def ready(catalog: CatalogDep) -> dict[str, str]:
    """The data is loaded, and a worker is there to compute batches."""
    if not catalog.is_ready:
        raise UnavailableError("No worker is ready yet.")
    return {"status": "ready"}
