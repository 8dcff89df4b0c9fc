import pytest

from tests.support.offloading import Bridge


@pytest.fixture
def bridge(monkeypatch):
    return Bridge(monkeypatch)
