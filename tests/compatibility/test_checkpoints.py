"""A checkpoint of the release resumes in today's code, and one of today's in the release."""

from types import SimpleNamespace

import pytest

from batchwire import RemoteLoader, SettingsError
from tests.support.loading import drawn
from tests.support.release.catalog import CORRECTED
from tests.support.release.programs import checkpoints
from tests.support.release.programs.recording import as_released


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
    assert {name: as_released(state) for name, state in new.states.items()} == old.states


@pytest.mark.parametrize("server", ["released", "today"])
def test_todays_client_resumes_a_released_checkpoint(request, server, today, old, reference):
    assert today.python.call(checkpoints.resume, request.getfixturevalue(server).url, old.folder) == reference


@pytest.mark.parametrize("client", ["released", "today"])
@pytest.mark.parametrize("name", CORRECTED)
def test_so_it_does_where_the_releases_batches_were_wrong(request, client, name, released, today):
    state, rest = released.python.call(checkpoints.go_on, released.url, name)
    assert request.getfixturevalue(client).python.call(checkpoints.go_on, today.url, name, state) == (state, rest)
    assert len(rest) == 4


@pytest.mark.parametrize(("client", "server"), [("released", "today"), ("today", "released")])
def test_todays_checkpoint_resumes_with_one_half_rolled_back(request, client, server, new, reference):
    python, url = request.getfixturevalue(client).python, request.getfixturevalue(server).url
    assert python.call(checkpoints.resume, url, new.folder) == reference


def test_and_with_both_unless_its_fingerprint_has_a_second_part(released, old, new, reference):
    """The release compares the whole text, so that part has to be cut off first."""
    names = [name for name, state in new.states.items() if state == old.states[name]]
    assert {*new.states} - {*names} == {"unused", "mid-epoch", "finished", "other ranks", "skipping", "objects"}
    resumed = released.python.call(checkpoints.resume, released.url, new.folder, names)
    assert resumed == {key: seen for key, seen in reference.items() if key[0] in names}


def test_steps_per_epoch_needs_nothing_of_the_server(released):
    with RemoteLoader(released.url, "tokens") as plain:
        run = [batch for _ in range(9) for batch in drawn(plain)]
    with RemoteLoader(released.url, "tokens", steps_per_epoch=4) as loader:
        assert drawn(loader) + drawn(loader, 1) == run[:5]
        loader.load_state_dict(loader.state_dict())
        assert drawn(loader) == run[5:8]
        loader.set_epoch(5)
        assert drawn(loader) == run[20:24]


def test_the_server_is_too_old_for_strict_false_only_where_the_data_differs(released):
    with RemoteLoader(released.url, "tokens") as loader:
        drawn(loader, 1)
        loader.load_state_dict(state := loader.state_dict(), strict=False)
        with pytest.raises(SettingsError, match=r"(?s)too old for strict.*fingerprint"):
            loader.load_state_dict({**state, "fingerprint": "other"}, strict=False)
        assert loader.state_dict() == state


def test_the_server_is_too_old_for_params(released):
    with RemoteLoader(released.url, "tokens", params={"size": 1}) as loader:
        for use in (loader.peek, lambda: len(loader.dataset)):
            with pytest.raises(SettingsError, match="too old for params"):
                use()
    with RemoteLoader(released.url, "tokens") as loader:
        drawn(loader, 1)
        with pytest.raises(SettingsError, match="too old for params"):
            loader.set_params(size=1)
