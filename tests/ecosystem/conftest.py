"""One server for the frameworks' tests, and the rule that `make test-ecosystem` skips no test for a missing library."""

import os

import pytest

from batchwire.wire.codec import decode, encode
from tests.support.frameworks.server import serve_with

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks PyPI for a newer version.


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A test that counts loads first calls `served.loads()` to forget the others'."""
    with serve_with("batchwire_server.pipeline.demo", tmp_path_factory.mktemp("served")) as served:
        yield served


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    """Some warnings come once a process, and several files here send the same types."""
    encode._warn_once.cache_clear()
    decode._warned.clear()


def _fail_for_a_missing_library(report):
    is_skip = report.skipped and isinstance(report.longrepr, tuple)
    if is_skip and os.environ.get("BATCHWIRE_TEST_ALL_LIBRARIES") and "could not import" in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", report.longrepr[2].removeprefix("Skipped: ")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_for_a_missing_library((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_for_a_missing_library((yield))
