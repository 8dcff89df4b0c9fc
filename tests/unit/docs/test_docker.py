"""What can be checked of docker/ with no container engine."""

import os
import re
import shlex
import subprocess
from fnmatch import fnmatch

import pytest
import typer.main

from batchwire_server.cli.commands import app
from batchwire_server.config.server import ServerSettings
from tests.support import ROOT
from tests.support.docker import DOCKER, services

DOCKERFILE = (DOCKER / "Dockerfile").read_text()


def test_the_image_copies_only_what_exists_and_is_in_the_context():
    allowed = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    sources = [source for line in re.findall(r"^COPY (?!--from)(.*)", DOCKERFILE, re.M) for source in line.split()[:-1]]
    assert {"client", "server"} <= set(sources)
    for source in sources:
        assert list(ROOT.glob(source)) and any(fnmatch(source, pattern) for pattern in allowed), source
    assert re.search(r"^USER [1-9]", DOCKERFILE, re.M)


@pytest.mark.parametrize("has_user", [False, True])
def test_the_image_has_user_1000_whether_or_not_its_base_does(tmp_path, has_user):
    programs = {"getent": f"exit {0 if has_user else 2}", "useradd": f"exit {4 if has_user else 0}", "install": ""}
    for name, ending in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} $*\n{ending}")
        (tmp_path / name).chmod(0o755)
    (step,) = re.findall(r"^RUN (.*useradd.*)", DOCKERFILE, re.M)
    done = subprocess.run(["/bin/sh", "-c", step], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert ("useradd" in done.stdout) != has_user
    assert done.stdout.endswith("install -d -o 1000 -g 1000 /data /cache\n")


@pytest.mark.parametrize("path", sorted(DOCKER.glob("compose*.yaml")), ids=lambda path: path.name)
def test_compose_files_publish_on_loopback_and_use_real_commands_and_settings(path):
    commands, found = typer.main.get_command(app).commands, services(path)
    assert {"server", "trainer"} <= found.keys()
    for service in found.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        for name in service.get("environment", {}):
            prefix, _, setting = name.partition("_")
            assert prefix != "BATCHWIRE" or setting.lower() in ServerSettings.model_fields
        for script in re.findall(r"/opt/batchwire/([\w.-]+)", str(service)):
            assert (DOCKER / script).is_file()
        if service.get("command", "").startswith("demo"):
            urls = commands["demo"].make_context("demo", shlex.split(service["command"])[1:]).params["url"]
            assert urls and all(re.fullmatch(r"http://(.*):8470", url)[1] in found for url in urls)


@pytest.mark.parametrize(
    ("address", "token", "said"),
    [
        ("127.0.0.1", "", "no_auth=true serve a b"),
        ("127.0.0.1", "secret", "no_auth= serve a b"),
        ("0.0.0.0", "secret", "no_auth= serve a b"),
        ("0.0.0.0", "", None),
        ("127.0.0.10", "", None),
    ],
)
def test_a_port_published_beyond_loopback_needs_a_token(tmp_path, address, token, said):
    (tmp_path / "batchwire").write_text('#!/bin/sh\necho "no_auth=$BATCHWIRE_NO_AUTH $*"')
    (tmp_path / "batchwire").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "PUBLISHED_ON": f"{address}:8470", "BATCHWIRE_TOKEN": token}
    done = subprocess.run(["sh", DOCKER / "serve-published.sh", "a", "b"], env=env, capture_output=True, text=True)
    assert (done.stdout.strip() or None, done.returncode) == (said, 0 if said else 1)
    assert said or "set BATCHWIRE_TOKEN" in done.stderr
