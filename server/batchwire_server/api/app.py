"""The FastAPI application."""

from fastapi import FastAPI

from batchwire_server.api.auth import Guard
from batchwire_server.api.errors import PROBLEMS, install_handlers
from batchwire_server.api.routes import attributes, datasets, health, inspector, metrics, sessions
from batchwire_server.sessions.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="batchwire",
        summary="A PyTorch DataLoader that runs on another machine.",
        version=metrics.VERSION,
        responses=PROBLEMS,
        redoc_url=None,
        redirect_slashes=False,  # Behind a proxy, the redirect would name the wrong address.
    )
    app.state.service = service
    install_handlers(app)
    app.add_middleware(Guard, settings=service.settings)
    for module in (datasets, attributes, sessions, health, metrics, inspector):
        app.include_router(module.router)
    return app
