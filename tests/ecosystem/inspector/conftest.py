"""A browser on the `server` of each file."""

import pytest

from tests.support.browser import CHROMIUM, chromium, prefixed, visiting


@pytest.fixture(scope="module", autouse=True)
def _needs_chromium():
    if CHROMIUM is None:
        pytest.skip("needs chromium on PATH")


@pytest.fixture(scope="module")
def proxy(server):
    with prefixed(server) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, proxy):
    with visiting(browser, proxy) as visit:
        yield visit
