"""Fixtures that run each release beside today's code. What a release does alone is the reference for every test."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.release import catalog
from tests.support.release.interpreter import Interpreter
from tests.support.release.servers import assert_runs, running
from tests.support.release.versions import RELEASES, TODAY, export


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    return catalog.write(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="package", params=RELEASES)
def versions(request, data, tmp_path_factory):
    """A release and today's code. Each has its `code`, an interpreter `python`, and its server's `url`."""
    codes = export(request.param, tmp_path_factory.mktemp("release")), TODAY
    # A cache each, or one would read what the other has converted.
    servers = [
        code.server(*catalog.targets(data), "--workers", 2, "--cache-dir", tmp_path_factory.mktemp("cache"))
        for code in codes
    ]
    with ExitStack() as stack:
        interpreters = [stack.enter_context(Interpreter(code)) for code in codes]
        stack.enter_context(running(*servers))
        for code, server in zip(codes, servers, strict=True):
            assert_runs(code, server.url)
        yield [
            SimpleNamespace(code=code, python=python, url=server.url)
            for code, python, server in zip(codes, interpreters, servers, strict=True)
        ]


@pytest.fixture(scope="package")
def released(versions):
    return versions[0]


@pytest.fixture(scope="package")
def today(versions):
    return versions[1]
