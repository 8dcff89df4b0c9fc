"""A checkpoint of the release resumes in today's code, and one of today's in the release."""

from types import SimpleNamespace

import pytest

from tests.support.release.programs import checkpoints


def saved_by(version, folder):
    return SimpleNamespace(folder=folder, states=version.python.call(checkpoints.save, version.url, folder))


@pytest.fixture(scope="module")
def old(released, tmp_path_factory):
    return saved_by(released, tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new(today, tmp_path_factory):
    return saved_by(today, tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="module")
def reference(released, old):
    return released.python.call(checkpoints.resume, released.url, old.folder)


def test_a_state_has_the_releases_format_keys_and_values(old, new):
    """The release wants every key, and `dcp.load` fails on a key that the checkpoint lacks."""
    assert {state["version"] for state in new.states.values()} == {1}
    assert new.states == old.states


@pytest.mark.parametrize("server", ["released", "today"])
def test_todays_client_resumes_a_released_checkpoint(request, server, today, old, reference):
    assert today.python.call(checkpoints.resume, request.getfixturevalue(server).url, old.folder) == reference


@pytest.mark.parametrize("server", ["released", "today"])
def test_the_released_client_resumes_todays_checkpoint(request, server, released, new, reference):
    assert released.python.call(checkpoints.resume, request.getfixturevalue(server).url, new.folder) == reference
