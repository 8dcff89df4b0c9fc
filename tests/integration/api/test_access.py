"""Who may ask: the Host check, the token, and what a request cannot make the server do."""

import copy
import io
import json
import logging
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import traceback
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
from fastapi import routing
from starlette.routing import Mount

from batchwire import AuthError, RemoteLoader, SettingsError
from batchwire_server.api.app import create_app
from batchwire_server.config.server import ServerSettings
from tests.support import ROOT, Server, http, python_path
from tests.support.apps.deployed import targets
from tests.support.raw_http import MSGPACK, raw_request

TOKEN = "t0ken-that-must-stay-secret"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
OPEN_PATHS = {"/healthz", "/readyz", "/", "/static/x"}


@pytest.fixture(scope="module")
def trap(tmp_path_factory):
    """The server's working folder, with a file and a module that it was not told to serve."""
    folder = tmp_path_factory.mktemp("trap")
    (folder / "trap.py").write_text(f"open({str(folder / 'sprung')!r}, 'w').close()\ndata = [1, 2]\n")
    (folder / "private.csv").write_text("text\nnot-for-trainers\n")
    return folder


@pytest.fixture(scope="module")
def plain(trap):
    arguments = "--workers", 1, "--allowed-hosts", "Data.Example.org:8470"
    with Server(*targets("numbers"), *arguments, cwd=trap, env=python_path(ROOT, trap)) as server:
        yield server


@pytest.fixture(scope="module")
def locked():
    with Server(*targets("numbers"), "--workers", 1, "--log-level", "debug", env={"BATCHWIRE_TOKEN": TOKEN}) as server:
        yield server


@pytest.fixture(scope="module")
def routes():
    """Every method and path of the real application, with its parameters filled in."""
    app = create_app(SimpleNamespace(settings=ServerSettings()))
    found = set()
    # Older versions of FastAPI keep a flat list of the routes themselves.
    for route in getattr(routing, "iter_route_contexts", iter)(app.routes):
        mounted = isinstance(getattr(route, "original_route", route), Mount)
        path = re.sub(r"{name}", "numbers", route.path) if route.path.startswith("/v1") else route.path
        path = re.sub(r"{[^}]*}", "0" if path.startswith("/v1") else "x", path) + "/x" * mounted
        found |= {(method, path) for method in (["GET"] if mounted else route.methods) if method != "HEAD"}
    assert {("POST", "/v1/sessions"), ("GET", "/openapi.json"), ("GET", "/v1/datasets/numbers/batches/0")} <= found
    return sorted(found)


def test_every_route_but_health_and_the_page_needs_the_token(locked, routes):
    with http(locked.url) as client:
        for method, path in routes:
            bare, signed = client.request(method, path), client.request(method, path, headers=BEARER)
            assert signed.status_code not in (401, 403, 500), path
            if path in OPEN_PATHS:
                assert bare.status_code == signed.status_code and "numbers" not in bare.text.split('"'), path
            else:
                assert (bare.status_code, bare.headers["www-authenticate"]) == (401, "Bearer"), path
                assert "BATCHWIRE_TOKEN" in bare.json()["message"]


@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", TOKEN, "Bearer \xe9"])
def test_a_wrong_token_is_refused(locked, given):
    with http(locked.url) as client:
        response = client.get("/v1/datasets", params={"token": TOKEN}, headers={"Authorization": given.encode()})
    assert response.status_code == 401 and TOKEN[:-1] not in response.text


@pytest.mark.parametrize(
    "path", ["/static/../v1/datasets", "/static/%2e%2e/v1/datasets", "//v1/datasets", "/healthz/../v1/datasets"]
)
def test_an_open_path_leads_to_no_closed_one(locked, path):
    with raw_request(locked.port, "GET", path) as connection:
        assert connection.recv(12)[-3:] in (b"401", b"404")


def test_the_client_sends_the_token_or_says_what_is_missing(locked, monkeypatch):
    with pytest.raises(AuthError, match=r"is missing.*BATCHWIRE_TOKEN"):
        len(RemoteLoader(locked.url, "numbers"))
    with pytest.raises(AuthError, match="is not this server's"):
        next(iter(RemoteLoader(locked.url, "numbers", token="other")))
    assert len(RemoteLoader(locked.url, "numbers", token=TOKEN)) == 100
    monkeypatch.setenv("BATCHWIRE_TOKEN", f"{TOKEN}\n")
    assert len(RemoteLoader(locked.url, "numbers")) == 100


def test_the_token_reaches_no_log_repr_pickle_or_checkpoint(locked, routes, caplog):
    caplog.set_level(logging.DEBUG)
    with RemoteLoader(locked.url, "numbers", token=TOKEN) as loader, http(locked.url, headers=BEARER) as client:
        loop = iter(loader)
        next(loop)
        checkpoint = io.BytesIO()
        torch.save({"state": loader.state_dict(), "loader": loader}, checkpoint)
        seen = [checkpoint.getvalue(), pickle.dumps(loader), cloudpickle.dumps(copy.deepcopy(loader))]
        seen += [repr(loader), repr(vars(loader)), str(loader.stats()), repr(ServerSettings(token=TOKEN))]
        seen += [client.request(method, path).content for method, path in routes]
        loop.close()
    with raw_request(locked.port, "GET", "/", headers={**BEARER, "not a": "header"}) as connection:
        seen.append(connection.recv(4096))
    for url, name in [(locked.url, "absent"), (f"http://me:{TOKEN}@127.0.0.1", "x"), (f"{locked.url}?t={TOKEN}", "x")]:
        with pytest.raises((LookupError, SettingsError)) as caught:
            len(RemoteLoader(url, name, token=TOKEN))
        seen.append("".join(traceback.format_exception(caught.value)))
    for text in [*seen, caplog.text, locked.output]:
        assert TOKEN.encode() not in (text.encode() if isinstance(text, str) else text)


def test_a_loader_from_a_pickle_takes_the_token_from_the_environment(locked, monkeypatch):
    loader = RemoteLoader(locked.url, "numbers", token=TOKEN)
    assert len(copy.deepcopy(loader)) == 100
    restored = pickle.loads(pickle.dumps(loader))
    with pytest.raises(AuthError, match="is missing"):
        len(restored)
    monkeypatch.setenv("BATCHWIRE_TOKEN", TOKEN)
    assert len(restored) == 100


def test_with_no_token_every_route_but_health_checks_the_host(plain, routes):
    with http(plain.url, headers={"Host": "rebound.example.com:8470"}) as client:
        for method, path in routes:
            response = client.request(method, path)
            assert response.status_code == (200 if path in ("/healthz", "/readyz") else 403), path
            assert response.is_success or "--allowed-hosts" in response.json()["message"]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *[(host, 200) for host in ("localhost:1", "LOCALHOST.", "[::1]:8470", "192.0.2.1", "data.example.org")],
        *[(host, 403) for host in ("", "localhost.example.com", "127.0.0.1.example.com", "example.org", "[")],
    ],
)
def test_host_names(plain, host, status):
    with http(plain.url) as client:
        assert client.get("/v1/datasets", headers={"Host": host}).status_code == status


def test_with_a_token_any_host_name_will_do(locked):
    with http(locked.url, headers={**BEARER, "Host": "any.example.com"}) as client:
        assert client.get("/v1/datasets").status_code == 200


def test_another_sites_page_can_neither_open_a_session_nor_read_an_answer(plain):
    with http(plain.url, headers={"Origin": "https://example.com"}) as client:
        # These are the bodies that a browser sends to another origin without asking it first.
        for headers in ({"Content-Type": "text/plain"}, {}):
            response = client.post("/v1/sessions", content=json.dumps({"dataset": "numbers"}), headers=headers)
            assert response.status_code == 422 and "Content-Type: application/json" in response.text
        assert "access-control-allow-origin" not in client.get("/v1/datasets").headers


def test_no_request_names_a_file_a_module_or_code(plain, trap):
    names = ["trap.py:data", "trap:data", "trap", "private.csv", str(trap / "private.csv"), "__import__('trap')"]
    with http(plain.url) as client:
        for name in names:
            bodies = [{"dataset": name}, {"dataset": "numbers", "sampler": {"kind": name}}]
            bodies += [{"dataset": "numbers", key: name} for key in ("sampler", "collate_fn", "tokenizer", "source")]
            answers = [client.post("/v1/sessions", json=body, headers=MSGPACK) for body in bodies]
            answers += [client.get(f"/v1/datasets/{name}{rest}") for rest in ("", "/samples/0", "/batches/0")]
            answers += [client.get("/v1/datasets/numbers/batches/0", params={"sampler": name})]
            answers += [client.get(f"/static/{way}{name}") for way in ("", "..%2f" * 12, "%2f")]
            assert {answer.status_code for answer in answers} <= {404, 422}, name
        for path in ("..%2fguard.py", "..%2f..%2fguard.py", "..%2f__init__.py"):
            assert client.get(f"/static/{path}").status_code == 404
        pickled = client.post("/v1/sessions", content=b"ctrap\ndata\n.", headers={"Content-Type": "application/pickle"})
        assert pickled.status_code == 422
    assert not (trap / "sprung").exists()


def test_the_client_ignores_proxy_variables(plain, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with RemoteLoader(plain.url, "numbers", retry_for=0) as loader:
            assert (len(list(loader)), loader.label_names) == (100, None)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


_IN_A_NAMESPACE = """
import fcntl, re, socket, struct
from tests.support.apps.deployed import targets
from tests.support import Server, http

with socket.socket() as handle:
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
with Server(*targets("numbers"), "--host", "0.0.0.0", "--workers", 1) as server, http(server.url) as client:
    (token,) = re.findall(r"BATCHWIRE_TOKEN=(\\w{32,})", server.output)
    assert client.get("/v1/datasets").status_code == 401
    assert client.get("/v1/datasets", headers={"Authorization": f"Bearer {token}"}).status_code == 200
"""


def test_any_address_but_loopback_gets_a_token():
    """In a network namespace of its own, where 0.0.0.0 reaches nothing."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    done = subprocess.run([*unshare, sys.executable, "-c", _IN_A_NAMESPACE], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
