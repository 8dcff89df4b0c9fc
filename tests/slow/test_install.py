"""The wheel, in environments that hold only what it declares. Dependencies are linked in, so nothing is downloaded."""

import os
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, Server

pytestmark = pytest.mark.timeout(600)


def run(*command, cwd):
    """Without PYTHONPATH, which could put a checkout in front of the wheel."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    built = run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    (path,) = folder.glob("*.whl")
    return path


def dependencies(distribution, extras, found):
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker is None or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            key = requirement.name, *sorted(requirement.extras)
            if key not in found:
                found[key] = metadata.distribution(requirement.name)
                dependencies(found[key], requirement.extras, found)
    return found


def install(wheel, folder, *extras):
    """Gives the new environment's folder of programs."""
    venv.create(folder, symlinks=True)
    programs, (packages,) = folder / "bin", folder.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    installed = run(*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel, cwd=folder)
    assert installed.returncode == 0, installed.stderr
    (own,) = metadata.distributions(name="batchwire", path=[str(packages)])
    for distribution in dependencies(own, extras, {}).values():
        for name in {file.partition("/")[0] for file in distribution.read_text("RECORD").splitlines()}:
            name = name.partition(",")[0]
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return programs


def test_the_wheel_holds_every_file_of_both_packages(wheel):
    sources = {
        path.relative_to(ROOT / side).as_posix()
        for side in ("client", "server")
        for path in (ROOT / side).glob("batchwire*/**/*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


def test_the_demo_runs_from_another_folder(wheel, tmp_path):
    demo = run(install(wheel, tmp_path / "env", "server") / "batchwire", "demo", "--epochs", 1, cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    assert "accuracy" in demo.stdout


CLIENT = """
import importlib.util, sys
import batchwire, batchwire_server
assert not any(map(importlib.util.find_spec, ["fastapi", "pydantic", "pyarrow", "rich"]))
print(batchwire.__file__)
with batchwire.RemoteLoader(sys.argv[1], "lines", batch_size=2) as loader:
    print([batch["input_ids"].tolist() for batch in loader])
try:
    batchwire_server.serve_locally
except ImportError as error:
    print(error)
"""


def test_the_client_alone_reads_batches_and_names_the_missing_extra(wheel, tmp_path):
    programs = install(wheel, tmp_path / "env")
    refused = run(programs / "batchwire", "demo", cwd=tmp_path)
    assert (refused.returncode, "[server]" in refused.stderr, "Traceback" in refused.stderr) == (1, True, False)
    (tmp_path / "lines.txt").write_text("a\nb\n")
    with Server(tmp_path / "lines.txt", "--workers", 1) as server:
        client = run(programs / "python", "-c", CLIENT, server.url, cwd=tmp_path)
    assert client.returncode == 0, client.stderr
    module, batches, missing = client.stdout.splitlines()
    assert Path(module).is_relative_to(tmp_path)
    assert batches == "[[[97], [98]]]"
    assert "[server]" in missing
