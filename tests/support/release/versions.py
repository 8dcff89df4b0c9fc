"""The releases that today's code must work with, and how to run the code of each."""

import io
import os
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import ROOT, Server

# Oldest first, each with its commit in full: .ci/run reads them from here, to fetch those that a clone lacks.
RELEASES = {
    "0.1.0": "e8227fb9f73227314625e9292eafadc9cb267915",
}

# Added to an exported release's pages. No user code runs in the HTTP process, so nothing else can say whose it is.
PAGE_MARK = "<!-- exported release -->"


@dataclass(frozen=True)
class Code:
    """A source tree with a client and a server."""

    root: Path

    @property
    def env(self):
        """Variables under which Python prefers this tree to the installed one."""
        path = os.pathsep.join(str(self.root / part) for part in ("client", "server"))
        return {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}  # Or each of many processes compiles it again.

    def server(self, *arguments):
        """Today's is the installed tree, which needs no variables and so starts warm."""
        return Server(*arguments, env={} if self == TODAY else self.env, cwd=self.root)

    def assert_holds(self, files):
        """That the modules which a process has loaded are all from this tree."""
        assert files, "no module of batchwire was loaded"
        strangers = [file for file in files if not Path(file).resolve().is_relative_to(self.root.resolve())]
        assert not strangers, f"loaded from outside {self.root}"


TODAY = Code(ROOT)


def export(release, folder):
    """Writes a release's tree into a folder. Skips the test where git or the commit is absent."""
    commit = RELEASES[release]
    if shutil.which("git") is None:
        pytest.skip(f"needs git, to export release {release}")
    if subprocess.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"release {release} is not in this copy's history. Run: git fetch origin {commit}")
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tree:
        tree.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4.
        tree.extractall(folder)
    for page in (folder / "server").rglob("*.html"):
        page.write_bytes(page.read_bytes() + PAGE_MARK.encode())
    return Code(folder)
