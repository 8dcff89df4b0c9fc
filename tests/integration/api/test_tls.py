import os
import pickle
import signal
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import trustme
from torch.utils.data import WeightedRandomSampler

from batchwire import AuthError, BatchwireError, LimitError, RemoteLoader, SettingsError, UnavailableError
from batchwire.transport import relay
from batchwire.transport.connection import Connection
from batchwire.transport.socket import Interrupt
from batchwire_server.api.server import run_server
from batchwire_server.config.server import ServerSettings
from tests.support import Server, get_json, http, is_gone, wait_until
from tests.support.apps.deployed import assert_rest_of_large, targets
from tests.support.proxy import Proxy
from tests.support.raw_http import MSGPACK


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


@pytest.fixture(autouse=True)
def _own_decryptor(monkeypatch):
    monkeypatch.setattr(relay, "_process", process := relay._Process())
    relay.warn.cache_clear()
    yield
    process.stop()


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        proxy.url = proxy.url.replace("http:", "https:")
        yield proxy


def decryptors(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * any(word.endswith("decryptor.py") for word in child.cmdline())
    return found


def sockets_to(port, process):
    return [one for one in process.net_connections() if one.raddr and one.raddr.port == port]


def stream_from(connection, **body):
    with connection.stream({"dataset": "numbers", **body}, Interrupt()) as readinto:
        return readinto(memoryview(bytearray(1)))


def assert_next_of_large(batches, steps):
    for step in steps:
        expected = torch.arange(4 * step, 4 * step + 4, dtype=torch.uint8)[:, None].expand(4, 2**18)
        assert torch.equal(next(batches), expected), step


def test_large_batches_arrive_whole(server, files):
    assert server.url.startswith("https://")
    with RemoteLoader(server.url, "large", ca=files / "ca.pem", prefetch=1) as loader:
        assert_rest_of_large(loader)
        assert loader.stats().reconnects == 0
    assert "Traceback" not in server.output


def test_a_whole_answer_counts_as_buffered_until_it_has_been_read(server, files):
    trust, rows = ssl.create_default_context(cafile=files / "ca.pem"), 120

    def buffered():
        state = get_json(server.url, "/v1/server", verify=trust)
        return state["buffered_bytes"] - state["spare_bytes"]

    path = f"/v1/datasets/large/batches/0?batch_size={rows}"
    with http(server.url, verify=trust) as client, client.stream("GET", path, headers=MSGPACK) as answer:
        assert buffered() >= rows * 2**18
        assert b"".join(bytes([row]) * 2**18 for row in range(rows)) in answer.read()
    wait_until(lambda: not buffered())


def test_the_authority_can_come_from_the_environment(server, files, monkeypatch):
    monkeypatch.setenv("BATCHWIRE_CA", str(files / "ca.pem"))
    assert len(RemoteLoader(server.url, "numbers")) == 100


@pytest.mark.parametrize(("host", "ca"), [("127.0.0.1", None), ("127.0.0.1", "other.pem"), ("localhost", "ca.pem")])
def test_a_certificate_from_another_authority_or_for_another_name_is_refused(server, files, host, ca):
    message = "is not trusted.*" + ("subjectAltName" if host == "localhost" else "ca=")
    with pytest.raises(AuthError, match=message):
        len(RemoteLoader(f"https://{host}:{server.port}", "numbers", ca=ca and files / ca))
    with pytest.raises(AuthError, match=message):
        stream_from(Connection(f"https://{host}:{server.port}", ca=ca and files / ca))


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
    with pytest.raises(LimitError, match="max_request_mb=1"):
        stream_from(Connection(server.url, ca=files / "ca.pem"), filler="x" * 2**24)
    assert decryptors()


@pytest.mark.parametrize(("cert", "key"), [("cert.pem", None), ("other.pem", "key.pem"), ("absent.pem", "key.pem")])
def test_a_bad_certificate_stops_the_start(files, cert, key):
    settings = ServerSettings(port=0, tls_cert=str(files / cert), tls_key=key and str(files / key))
    with pytest.raises(SettingsError, match=f"Cannot load a PEM certificate.*{cert}"):
        run_server({}, settings, print)


def test_one_other_process_decrypts_for_all_loaders_and_lets_go_when_they_close(server, files, caplog):
    with RemoteLoader(server.url, "large", ca=files / "ca.pem", prefetch=1) as loader:
        assert len(loader) == 100
        assert not decryptors()
        with pickle.loads(pickle.dumps(loader)) as other:
            loops = iter(loader), iter(other)
            for batches in loops:
                assert_next_of_large(batches, range(2))
            (decryptor,) = decryptors()
            assert len(sockets_to(server.port, decryptor)) == 2
            wait_until(lambda: not sockets_to(server.port, psutil.Process()))  # A report takes one for a moment.
            assert len(pickle.loads(pickle.dumps(loader))) == 100
    wait_until(lambda: not decryptor.net_connections() and decryptor.num_threads() == 1)
    assert not caplog.records


def test_a_long_request_passes_through_the_decryptor(server, files):
    indices = torch.randperm(1_000_000, generator=torch.Generator().manual_seed(0))[:60_000].tolist()
    with RemoteLoader(server.url, "many", sampler=indices, batch_size=30_000, ca=files / "ca.pem") as loader:
        assert torch.cat([batch for (batch,) in loader]).tolist() == indices
    assert decryptors()


def test_the_authority_is_read_once_and_by_the_trainer_alone(server, files, tmp_path, caplog):
    (ca := tmp_path / "ca.pem").write_bytes((files / "ca.pem").read_bytes())
    with RemoteLoader(server.url, "numbers", ca=ca) as loader:
        assert len(loader) == 100
        ca.unlink()
        assert torch.cat(list(loader)).tolist() == list(range(1000))
    assert decryptors()
    assert not caplog.records


@contextmanager
def serving_in_turn(*certificates):
    """A TLS port that shows each certificate to one connection. Yields its URL, and what each connection sent."""

    def serve():
        for certificate in certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            requests.append(b"")
            with suppress(OSError), context.wrap_socket(listener.accept()[0], server_side=True) as connection:
                requests[-1] = connection.recv(65_536)
                connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: application/msgpack\r\n\r\nx")

    requests = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        (thread := threading.Thread(target=serve)).start()
        yield f"https://127.0.0.1:{listener.getsockname()[1]}", requests
        thread.join()


def test_the_decryptor_sends_nothing_to_a_certificate_that_the_trainer_did_not_verify(tmp_path, caplog):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    good, bad = authority.issue_cert("127.0.0.1"), trustme.CA().issue_cert("127.0.0.1")
    with serving_in_turn(good, bad, bad) as (url, requests), pytest.raises(AuthError, match="is not trusted"):
        stream_from(Connection(url, ca=ca, token="secret"))
    assert requests == [b"", b"", b""]

    with serving_in_turn(good, bad, good) as (url, requests):
        assert stream_from(Connection(url, ca=ca, token="secret")) == 1
    assert requests[:2] == [b"", b""]
    assert b"Bearer secret" in requests[2]
    assert "another certificate" in caplog.text


@pytest.mark.parametrize("kind", ["cut", "reset"])
def test_a_stream_that_ends_early_is_an_outage(proxy, files, kind):
    proxy.drains = True
    proxy.arm(kind, 2_500_000)
    with RemoteLoader(proxy.url, "large", ca=files / "ca.pem", retry_for=0) as loader:
        batches = iter(loader)
        assert_next_of_large(batches, range(1))
        with pytest.raises(UnavailableError, match="cut"):
            assert_next_of_large(batches, range(1, 3))


def test_a_silent_server_times_out_and_the_decryptor_hangs_up(proxy, files):
    connection = Connection(proxy.url, ca=files / "ca.pem")
    assert stream_from(connection)
    connection.timeout, stall = 1, proxy.stall(100_000)

    def times_out():
        with pytest.raises(UnavailableError) as raised:  # noqa: SIM117
            with connection.stream({"dataset": "large"}, Interrupt()) as readinto:
                while readinto(memoryview(bytearray(2**20))):
                    pass
        return stall.happened and str(raised.value)

    assert "nothing came for 1 seconds" in wait_until(times_out)
    (decryptor,) = decryptors()
    wait_until(lambda: not decryptor.net_connections() and decryptor.num_threads() == 1)


def test_a_decryptor_that_dies_is_reaped_and_replaced_and_no_batch_is_lost(server, files):
    with RemoteLoader(server.url, "large", ca=files / "ca.pem", prefetch=1) as loader:
        batches = iter(loader)
        assert_next_of_large(batches, range(2))
        (first,) = decryptors()
        first.kill()
        assert_next_of_large(batches, range(2, 30))
        batches.close()
        assert loader.stats().reconnects == 1
    assert not first.is_running()


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("frozen", True, "no Python interpreter"),
        ("executable", "", "no Python interpreter"),
        ("executable", "/absent/python", "/absent/python did not start: No such file"),
        ("executable", "/bin/true", "/bin/true did not start: it ended at once"),
    ],
)
def test_without_a_decryptor_the_trainer_decrypts_and_says_why(server, files, monkeypatch, caplog, name, value, reason):
    monkeypatch.setattr(sys, name, value, raising=False)
    monkeypatch.setattr(relay, "_process", relay._Process())
    before = set(psutil.Process().children())
    with RemoteLoader(server.url, "numbers", ca=files / "ca.pem") as loader:
        for _ in range(2):
            assert torch.cat(list(loader)).tolist() == list(range(1000))
    (record,) = caplog.records
    assert reason in record.getMessage()
    assert set(psutil.Process().children()) <= before


TRAINER = """
import ctypes, os, signal, sys
from batchwire.transport.connection import Connection
from batchwire.transport.socket import Interrupt

def stream():
    return Connection(sys.argv[1], ca=sys.argv[2]).stream({"dataset": "large"}, Interrupt())

def take(readinto, size):
    while size > 0:
        assert (count := readinto(memoryview(bytearray(2**20))))
        size -= count

for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: None)
with stream() as readinto:
    if not (child := os.fork()):  # It streams by itself, and exits in good order.
        with stream() as own:
            sys.exit(take(own, 1))
    assert os.waitpid(child, 0)[1] == 0
    if not ctypes.PyDLL(None).fork():  # It keeps every descriptor, until the test is over.
        os.close(1), os.close(2), os.read(int(sys.argv[3]), 1), os._exit(0)
    print("streaming", flush=True)
    ending = input()
    take(readinto, 24 * 2**20)  # More than the sockets hold.
    exec(ending)
"""


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("os._exit(3)", 3), ("os.kill(os.getpid(), 9)", -9)])
def test_the_decryptor_lives_as_long_as_its_trainer(server, files, ending, status):
    held, release = os.pipe()
    command = [sys.executable, "-W", "error", "-W", "ignore::DeprecationWarning", "-c", TRAINER]
    command += [server.url, files / "ca.pem", str(held)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with (
        open(held, "rb"),
        open(release, "wb"),
        subprocess.Popen(command, pass_fds=[held], process_group=0, text=True, **pipes) as trainer,
    ):
        assert trainer.stdout.readline() == "streaming\n", trainer.stderr.read()
        (decryptor,) = decryptors(trainer.pid)
        assert not [one for one in Path(f"/proc/{decryptor.pid}/fd").iterdir() if one.is_fifo()]
        os.killpg(trainer.pid, signal.SIGINT)
        decryptor.terminate()
        assert (*trainer.communicate(ending + "\n"), trainer.returncode) == ("", "", status)
        assert status or not decryptor.is_running()
        wait_until(lambda: is_gone(decryptor))
