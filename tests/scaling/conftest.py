import pytest

from tests.scaling.support import server

pytest.register_assert_rewrite("tests.scaling.contract")


@pytest.fixture(scope="package")
def plain():
    """The reference: one local worker."""
    with server("--workers", 1) as running:
        yield running.url
