"""One server for the frameworks' tests. A test that counts loads first calls `served.loads()` to forget the others'."""

import pytest

from tests.support.frameworks.server import serve_with


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    with serve_with("batchwire_server.pipeline.demo", tmp_path_factory.mktemp("served")) as served:
        yield served
