"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI

from batchwire_server.api import datasets, health, sessions
from batchwire_server.api.errors import PROBLEMS, install_handlers
from batchwire_server.api.guard import Guard
from batchwire_server.sessions.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="batchwire",
        summary="A PyTorch DataLoader that runs on another machine.",
        version=version("batchwire"),
        responses=PROBLEMS,
        redoc_url=None,
    )
    app.state.service = service
    install_handlers(app)
    app.add_middleware(Guard, settings=service.settings)
    for module in (datasets, sessions, health):
        app.include_router(module.router)
    return app
