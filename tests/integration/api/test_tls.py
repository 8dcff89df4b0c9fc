import pytest
import torch
import trustme
from torch.utils.data import WeightedRandomSampler

from batchwire import AuthError, BatchwireError, LimitError, RemoteLoader, SettingsError
from batchwire_server.api.server import run_server
from batchwire_server.config.server import ServerSettings
from tests.support import Server
from tests.support.apps.deployed import assert_rest_of_large, targets


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other.pem")
    return folder


@pytest.fixture(scope="module")
def server(files):
    tls = "--tls-cert", files / "cert.pem", "--tls-key", files / "key.pem"
    with Server(*targets("numbers", "large", "many"), *tls, "--workers", 1, "--max-request-mb", 1) as server:
        yield server


def test_large_batches_arrive_whole(server, files):
    assert server.url.startswith("https://")
    with RemoteLoader(server.url, "large", ca=files / "ca.pem", prefetch=1) as loader:
        assert_rest_of_large(loader)
        assert loader.stats().reconnects == 0


def test_the_authority_can_come_from_the_environment(server, files, monkeypatch):
    monkeypatch.setenv("BATCHWIRE_CA", str(files / "ca.pem"))
    assert len(RemoteLoader(server.url, "numbers")) == 100


@pytest.mark.parametrize(("host", "ca"), [("127.0.0.1", None), ("127.0.0.1", "other.pem"), ("localhost", "ca.pem")])
def test_a_certificate_from_another_authority_or_for_another_name_is_refused(server, files, host, ca):
    with pytest.raises(AuthError, match=r"is not trusted.*ca="):
        len(RemoteLoader(f"https://{host}:{server.port}", "numbers", ca=ca and files / ca))


@pytest.mark.parametrize("name", ["absent.pem", "key.pem"])
def test_a_file_that_holds_no_authority_is_named(server, files, name):
    with pytest.raises(SettingsError, match=name):
        len(RemoteLoader(server.url, "numbers", ca=files / name))


def test_plain_http_to_a_tls_port_suggests_https(server):
    with pytest.raises(BatchwireError, match="https"):
        len(RemoteLoader(f"http://127.0.0.1:{server.port}", "numbers", retry_for=0))


def test_a_refusal_reaches_a_client_that_is_still_sending(server, files):
    sampler = WeightedRandomSampler(torch.ones(4_000_000), 10)
    with pytest.raises(LimitError, match="max_request_mb=1"):
        len(RemoteLoader(server.url, "many", sampler=sampler, ca=files / "ca.pem", retry_for=0))


@pytest.mark.parametrize(("cert", "key"), [("cert.pem", None), ("other.pem", "key.pem"), ("absent.pem", "key.pem")])
def test_a_bad_certificate_stops_the_start(files, cert, key):
    settings = ServerSettings(port=0, tls_cert=str(files / cert), tls_key=key and str(files / key))
    with pytest.raises(SettingsError, match=f"Cannot load a PEM certificate.*{cert}"):
        run_server({}, settings, print)
