"""Routes for orchestrators. They need no token, so they say nothing about the data."""

from fastapi import APIRouter

from batchwire.errors import UnavailableError
from batchwire_server.api.routes import ServiceDep

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def alive() -> dict[str, str]:
    """The HTTP process answers."""
    return {"status": "alive"}


@router.get("/readyz")
async def ready(service: ServiceDep) -> dict[str, str]:
    """The data is loaded, and a worker is there to compute batches."""
    if not (service.pool.started and service.pool.alive):
        raise UnavailableError("No worker is ready yet.")
    return {"status": "ready"}
