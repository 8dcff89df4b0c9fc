"""The README's code runs."""

import json
import re
import runpy
import shlex
import shutil
import subprocess

import pytest

from tests.support import ROOT, Server

README = (ROOT / "README.md").read_text()


def block(start):
    return re.search(rf"```\w+\n({re.escape(start)}.*?)```", README, re.DOTALL)[1]


def test_two_machines(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BATCHWIRE_TOKEN", "key")
    (tmp_path / "app.py").write_text(block("# app.py"))
    arguments = shlex.split(block("batchwire serve app.py").replace("0.0.0.0", "127.0.0.1"), comments=True)[2:]
    with Server(*arguments, cwd=tmp_path, cold=True) as server:
        trainer = block("# train.py").replace("http://cpu-box:8470", server.url).replace('"cuda"', '"cpu"')
        (tmp_path / "train.py").write_text(trainer)
        runpy.run_path(str(tmp_path / "train.py"))["loader"].close()
        assert capsys.readouterr().out.startswith("96 batches")
        if not shutil.which("curl"):
            pytest.skip("needs curl")
        command = block("curl").replace("http://cpu-box:8470", server.url).replace("curl", "curl --noproxy '*'")
        batch = json.loads(subprocess.run(command, shell=True, capture_output=True, check=True, timeout=60).stdout)
        assert [field["shape"] for field in batch["fields"].values()] == [[2, 8], [2]]


def test_the_opening_diff_is_the_examples():
    example = (ROOT / "docs/examples/offload_lightning.py").read_text()
    written = re.findall(r"(?m)^(.*)  # batchwire$", example)
    assert re.findall(r"(?m)^\+(.*)", diff := block("+import")) == written
    assert f"{written[-1]}  # batchwire\n{diff.splitlines()[-1].strip()}\n" in example
