"""The FastAPI application."""

from fastapi import FastAPI

from batchwire_server.api.auth import Guard
from batchwire_server.api.departures import Departures
from batchwire_server.api.errors import PROBLEMS, install_handlers
from batchwire_server.api.routes import (
    attributes,
    datasets,
    health,
    inspector,
    jobs,
    metrics,
    samples,
    sessions,
    variants,
)
from batchwire_server.variants.catalog import Catalog


def create_app(catalog: Catalog) -> FastAPI:
    app = FastAPI(
        title="batchwire",
        summary="A PyTorch DataLoader that runs on another machine.",
        version=metrics.VERSION,
        responses=PROBLEMS,
        redoc_url=None,
        redirect_slashes=False,  # Behind a proxy, the redirect would name the wrong address.
    )
    app.state.catalog = catalog
    install_handlers(app)
    app.add_middleware(Guard, settings=catalog.settings)
    app.add_middleware(Departures)
    for module in (datasets, samples, attributes, variants, sessions, jobs, health, metrics, inspector):
        app.include_router(module.router)
    return app
