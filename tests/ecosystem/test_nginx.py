"""Behind a real nginx, with no setting changed but where its files go."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest
import torch
from torch.utils.data import WeightedRandomSampler

from batchwire import AuthError, LimitError, RemoteLoader
from tests.support import Server, free_port, get_json, http, wait_until
from tests.support.apps.deployed import assert_rest_of_large, targets

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
pytestmark = pytest.mark.skipif(NGINX is None, reason="needs nginx")

TOKEN = "through-the-proxy"
ARGUMENTS = *targets("numbers", "many", "large", "gated"), "--workers", 1, "--read-ahead-mb", 16, "--token", TOKEN


@contextmanager
def nginx(folder, locations, upstreams=""):
    port = free_port()
    files = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; error_log error.log info; {'user root;' * (not os.geteuid())}"
        f"events {{}} http {{ access_log off; {files} {upstreams} server {{ listen 127.0.0.1:{port}; {locations} }} }}"
    )

    def listening():
        assert process.poll() is None, "nginx exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            wait_until(listening, what="nginx to listen")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "closed"


@pytest.fixture(scope="module")
def server(gate):
    with Server(*ARGUMENTS, "--root-path", "/data", env={"GATE": str(gate)}) as server:
        yield server


@pytest.fixture
def proxy(server, tmp_path):
    """`/impatient` is the default but for its time-outs, which would otherwise take a minute to test."""
    passing = f"proxy_pass {server.url}/;"
    impatient = f"location /impatient/ {{ {passing} proxy_read_timeout 2s; send_timeout 1s; }}"
    with nginx(tmp_path, f"location / {{ {passing} }} location /data/ {{ {passing} }} {impatient}") as url:
        yield url


@pytest.mark.parametrize("prefix", ["", "/data/"])
def test_an_epoch_arrives_whole_and_nothing_is_spooled(proxy, tmp_path, prefix):
    with RemoteLoader(proxy + prefix, "large", token=TOKEN, prefetch=1, retry_for=0) as loader:
        assert_rest_of_large(loader)
        assert loader.label_names is None
    assert "buffered to a temporary file" not in (tmp_path / "error.log").read_text()


def test_under_a_prefix_the_token_is_checked_and_links_stay_inside(proxy):
    with pytest.raises(AuthError, match="is missing"):
        len(RemoteLoader(f"{proxy}/data", "numbers"))
    with http(f"{proxy}/data") as client:
        assert client.get("/readyz").is_success
        page = client.get("/").text
        assert "static/" in page and '="/' not in page
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        assert "'/data/openapi.json'" in client.get("/docs").text
        assert client.get("/openapi.json").json()["servers"] == [{"url": "/data"}]
        assert client.get("/v1/datasets/").status_code == 404  # A redirect could not know the proxy's address.


def test_small_batches_are_not_held_back_and_heartbeats_outlast_the_read_timeout(proxy, gate):
    gate.touch()
    with RemoteLoader(f"{proxy}/impatient", "gated", token=TOKEN, timeout=2, retry_for=0) as loader:
        try:
            batches = iter(loader)
            assert next(batches).item() == 0
            time.sleep(2.5)
        finally:
            gate.unlink()
        assert [batch.item() for batch in batches] == [1, 2, 3, 4, 5, 6, 7]


def test_a_trainer_that_pauses_past_the_send_timeout_misses_nothing(proxy, tmp_path):
    with RemoteLoader(f"{proxy}/impatient", "large", token=TOKEN, prefetch=1) as loader:
        batches = iter(loader)
        next(batches)
        wait_until(lambda: "client timed out" in (tmp_path / "error.log").read_text(), what="nginx to cut the stream")
        assert_rest_of_large(batches, 1)
        assert loader.stats().reconnects >= 1


def test_the_proxys_own_limit_on_a_request_is_named(proxy):
    sampler = WeightedRandomSampler(torch.ones(1_000_000), 10)
    with pytest.raises(LimitError, match="client_max_body_size"):
        len(RemoteLoader(proxy, "many", sampler=sampler, token=TOKEN, retry_for=0))


def test_a_round_robin_balancer_hides_the_death_of_a_server(server, tmp_path):
    def streams(one):
        return get_json(one.url, "/v1/server", headers={"Authorization": f"Bearer {TOKEN}"})["streams"]

    with Server(*ARGUMENTS) as doomed:
        upstreams = f"upstream replicas {{ server 127.0.0.1:{doomed.port}; server 127.0.0.1:{server.port}; }}"
        with (
            nginx(tmp_path, "location / { proxy_pass http://replicas; }", upstreams) as url,
            RemoteLoader(url, "large", token=TOKEN, prefetch=1) as loader,
        ):
            batches = iter(loader)
            next(batches)
            assert streams(doomed) == 1
            family = doomed.family()
            doomed.kill()
            assert_rest_of_large(batches, 1)
            assert loader.stats().reconnects == 1
            assert_rest_of_large(loader)
        psutil.wait_procs(family, 10)
