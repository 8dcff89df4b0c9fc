"""One server of `apps.loading` for all the modules that only read from it."""

import pytest

from batchwire import RemoteLoader
from tests.support.apps import loading as app
from tests.support.loading import serve_module


@pytest.fixture(scope="session")
def server():
    with serve_module(app, "--workers", 2) as server:
        yield server


@pytest.fixture
def remote(server):
    """Makes loaders, and closes them after the test, so that none leaves a session for the next to find."""
    loaders = []

    def make(name="numbers", **options):
        loaders.append(RemoteLoader(server.url, name, **options))
        return loaders[-1]

    yield make
    for loader in loaders:
        loader.close()
