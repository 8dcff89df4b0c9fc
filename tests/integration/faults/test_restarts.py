"""A server, or its template, that comes back: with the same data, with other data, and with other defaults."""

import pickle

import pytest
import torch

from batchwire import NotFoundError, RemoteLoader, StateError
from tests.support import http, wait_until
from tests.support.faults import FaultyServer, take_until_error, warnings_logged
from tests.support.loading import describe

SIZE = 50_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    names = "values sizes collated plain images unrepeatable"
    with FaultyServer(tmp_path_factory.mktemp("faults"), names, "--workers", 1) as server:
        yield server


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """What `server` might come back as."""
    folder = tmp_path_factory.mktemp("changed")
    (folder / "changed").touch()
    with FaultyServer(folder, "values sizes collated images", "--workers", 1) as server:
        yield server


def begin(loader, proxy, passed=20_000):
    """A loop that has taken its first batch and has lost its server a few batches on; and that batch."""
    outage = proxy.arm("outage", passed)
    loop = iter(loader)
    first = next(loop)
    wait_until(lambda: outage.happened)
    return loop, first


def test_a_killed_server_comes_back_and_the_epoch_goes_on(server, proxy, caplog):
    with RemoteLoader(proxy.url, "values") as loader:
        loop, first = begin(loader, proxy)
        server.kill()
        proxy.limit = None
        server.start(wait=False)
        assert torch.equal(torch.cat([first, *loop]), torch.arange(SIZE))
    assert len(warnings_logged(caplog)) == 1


def test_a_server_that_comes_back_with_other_data_is_an_error(changed, proxy):
    with RemoteLoader(proxy.url, "values") as loader, http(changed.url) as client:
        loop, first = begin(loader, proxy)
        proxy.port, proxy.limit = changed.port, None
        batches, message = take_until_error(loop, StateError)
        state = loader.state_dict()
        assert torch.equal(torch.cat([first, *batches]), torch.arange(state["consumed"]))
        assert state["fingerprint"] in message
        assert client.get("/v1/datasets/values").json()["fingerprint"] in message
        assert "step 0" not in message
        assert take_until_error(loader, StateError)[0] == []  # Nor does the next epoch slip through.


def test_the_same_floats_in_another_order_of_channels_are_other_data(server, changed, proxy):
    with RemoteLoader(proxy.url, "images") as loader:
        next(iter(loader))
        state, copy = loader.state_dict(), pickle.dumps(loader)
        assert state["fingerprint"] == describe(server.url, "images")["fingerprint"]
    with pytest.raises(StateError, match="fingerprint"):
        changed.loader("images").load_state_dict(state)
    with pytest.raises(StateError, match="serves other batches"):
        len(RemoteLoader([server.url, changed.url], "images"))
    with http(changed.url) as client:  # As a released client sends it.
        answer = client.post(
            "/v1/sessions", json={"dataset": "images", "cursor": {"fingerprint": state["fingerprint"]}}
        )
    assert "fingerprint: the loader's state has" in answer.text
    proxy.port = changed.port
    for one in (loader, pickle.loads(copy)):
        with one:
            assert take_until_error(one, StateError)[0] == []


def test_a_batch_that_does_not_repeat_is_a_warning_at_start_up_and_once_on_the_trainer(server):
    with server.loader("unrepeatable") as loader:
        with pytest.warns(
            UserWarning, match=r"^unrepeatable: the same batch came out differently .* in noise\."
        ) as told:
            assert len([*loader, *loader]) == 8
        assert len(told) == 1
    assert "unrepeatable: the same batch came out differently" in server.output


def test_a_server_that_comes_back_with_another_batch_size_never_repeats_or_misses_samples(changed, proxy):
    with RemoteLoader(proxy.url, "sizes") as loader:
        loop, first = begin(loader, proxy)
        proxy.port, proxy.limit = changed.port, None
        batches, message = take_until_error(loop, StateError)
        assert "batch_size" in message
        loader.load_state_dict(loader.state_dict())
        assert torch.equal(torch.cat([first, *batches, *loader]), torch.arange(SIZE))


def test_a_server_that_comes_back_with_another_collate_function_is_an_error(changed, proxy):
    with RemoteLoader(proxy.url, "collated") as loader:
        loop, _ = begin(loader, proxy)
        proxy.port, proxy.limit = changed.port, None
        assert "collate function" in take_until_error(loop, StateError)[1]


def test_a_server_that_comes_back_without_the_dataset_is_an_error(changed, proxy):
    with RemoteLoader(proxy.url, "plain") as loader:
        loop, _ = begin(loader, proxy, 5000)
        proxy.port, proxy.limit = changed.port, None
        assert "values, sizes" in take_until_error(loop, NotFoundError)[1]


def test_a_template_that_comes_back_with_other_data_serves_nothing_until_the_data_is_restored(server):
    with server.loader("values", retry_for=0) as loader, http(server.url) as client:
        len(loader)
        (server.folder / "changed").touch()
        server.template().kill()
        wait_until(lambda: "has other data for 'values'" in server.output, 90)
        assert client.get("/readyz").status_code == 503
        (server.folder / "changed").unlink()
    with server.loader("values", retry_for=90) as loader:
        assert torch.equal(torch.cat(list(loader)), torch.arange(SIZE))
