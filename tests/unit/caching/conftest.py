import pytest

from batchwire_server.caching import samples


@pytest.fixture(autouse=True)
def no_rechecks(monkeypatch):
    """They are chosen by chance."""
    monkeypatch.setattr(samples, "_RECHECKED", 0)
