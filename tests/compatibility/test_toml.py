"""The release's TOML files serve the same batches today. `dataset_keys.toml` is served in all the other tests too."""

import os
import shutil
import ssl
import subprocess

import pytest
import trustme

from tests.support import batchwire_command, free_port, http
from tests.support.release import catalog
from tests.support.release.programs import training
from tests.support.release.servers import assert_runs, running


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    authority = trustme.CA()
    authority.path = str(tmp_path_factory.mktemp("authority") / "ca.pem")
    authority.cert_pem.write_to_path(authority.path)
    return authority


@pytest.fixture(scope="module")
def options(authority):
    return {"token": "from-the-file", "ca": authority.path}


@pytest.fixture(scope="module")
def files(released):
    """Those in the release's own tree."""
    catalog.write_photos(released.code.root / "docs/examples/data/grocery_photos")
    found = [path for path in sorted(released.code.root.rglob("*.toml")) if "datasets" in catalog.read_toml(path)]
    assert len(found) >= 2
    return found


@pytest.fixture(scope="module")
def urls(versions, files, data, authority, options, tmp_path_factory):
    """The release's server and today's. Each serves those files and `server_keys.toml`, whose settings come last."""
    servers = []
    for version in versions:
        folder = shutil.copytree(data, tmp_path_factory.mktemp("toml"), dirs_exist_ok=True)
        catalog.write_certificate(folder, authority)
        servers.append(version.code.server(*files, folder / "server_keys.toml"))
    with running(*servers):
        for version, server in zip(versions, servers, strict=True):
            assert_runs(version.code, server.url, **access(options))
        yield [server.url for server in servers]


def access(options):
    headers = {"Authorization": f"Bearer {options['token']}"}
    return {"headers": headers, "verify": ssl.create_default_context(cafile=options["ca"])}


def test_the_same_batches_over_tls_in_each_pairing(released, today, urls, files, options):
    names = ["own", *(name for path in files for name in catalog.read_toml(path)["datasets"])]
    expected = released.python.call(training.first_steps, urls[0], names, options)
    assert released.python.call(training.first_steps, urls[1], names, options) == expected
    assert today.python.call(training.first_steps, urls[0], names, options) == expected


def test_the_same_refusals_in_each_pairing(released, today, urls, options):
    expected = released.python.call(training.refusals, urls[0], "own", options)
    assert released.python.call(training.refusals, urls[1], "own", options) == expected
    assert today.python.call(training.refusals, urls[0], "own", options) == expected


def test_the_same_datasets_in_the_same_order(urls, options):
    def names(url):
        with http(url, **access(options)) as client:
            return [dataset["name"] for dataset in client.get("/v1/datasets").json()]

    assert names(urls[1]) == names(urls[0])


def test_the_ray_key_names_the_cluster(today, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    (tmp_path / "batchwire.toml").write_text(f'[server]\nport = 0\nray = "{address}"\n[datasets.a]\nsource = "a.py:a"')
    (tmp_path / "a.py").write_text("a = range(3)")
    env = {**os.environ, **today.code.env}
    done = subprocess.run(batchwire_command("serve"), cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert address in done.stderr
