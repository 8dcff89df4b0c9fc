"""The examples on public data, run by the commands at the top of each."""

import ast
import re
import runpy
import shlex
import shutil
import sys
from contextlib import ExitStack

import pytest
import torch

from batchwire import RemoteLoader
from tests.support import ROOT, Server, real_data
from tests.support.loading import padding_share

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Gives the example's server, its score, and the baseline that it prints after that."""
    folder = shutil.copytree(ROOT / "docs/examples", tmp_path / "examples", ignore=shutil.ignore_patterns("data"))
    monkeypatch.chdir(folder)

    def run(name):
        (folder / "data").mkdir()
        (folder / "data" / name).symlink_to(real_data(name))
        header = ast.get_docstring(ast.parse((folder / f"{name}.py").read_text()), clean=False)
        server = None
        for program, *arguments in map(shlex.split, re.findall(r"^    (\S.*)", header, re.MULTILINE)):
            if program == "batchwire":
                server = stack.enter_context(Server(*arguments[1:], cwd=folder))
            else:
                monkeypatch.setattr(sys, "argv", [*arguments, server.url] if server else arguments)
                runpy.run_path(arguments[0], run_name="__main__")
        printed = capsys.readouterr().out
        print(printed)
        return server, *map(float, re.findall(r": (\d+\.\d+)$", printed, re.MULTILINE))

    with ExitStack() as stack:
        yield run


def test_banking77_is_learnt_and_buckets_leave_little_padding(run_example):
    server, accuracy, _ = run_example("banking77")
    assert accuracy >= 0.85
    with RemoteLoader(server.url, "train", batch_size=32, shuffle=True, bucket=True) as loader:
        bucketed = [padding_share([batch["attention_mask"] for batch in loader]) for _ in range(3)]
    with RemoteLoader(server.url, "train", batch_size=32, shuffle=True) as loader:
        plain = padding_share([batch["attention_mask"] for batch in loader])
    print(f"padding: {bucketed} with buckets, {plain} without")
    assert max(bucketed) <= 0.03
    assert plain > 0.5


def test_wnut17_is_learnt_and_every_word_has_a_label(run_example):
    server, score, baseline = run_example("wnut17")
    assert score > 2 * baseline
    for name, words in (("train", 62_730), ("dev", 15_733)):
        with RemoteLoader(server.url, name, max_tokens=8192) as loader:
            assert sum(int((batch["labels"] != -100).sum()) for batch in loader) == words
            assert len(loader.label_names) == 13


def test_gsm8k_is_learnt_from_rows_that_are_nearly_full(run_example):
    pytest.importorskip("transformers")
    server, loss, baseline = run_example("gsm8k")
    assert loss < 0.85 * baseline
    with RemoteLoader(server.url, "gsm8k", batch_size=64) as loader:
        rows = torch.cat([batch["input_ids"] for batch in loader])
    print(f"full: {rows.count_nonzero() / rows.numel()}")
    assert rows.shape[1] == 1024
    assert rows.count_nonzero() / rows.numel() >= 0.98


def test_grocery_photos_are_learnt(run_example):
    _, accuracy, chance = run_example("grocery_photos")
    assert accuracy > 3 * chance
