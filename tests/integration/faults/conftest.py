"""A proxy in front of each module's own `server`."""

import pytest

from tests.support.proxy import Proxy


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy
