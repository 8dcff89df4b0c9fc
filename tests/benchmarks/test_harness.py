"""Keeps the benchmarks runnable. Nothing here depends on speed."""

import json
import pkgutil
import re
import subprocess
import sys
from dataclasses import asdict
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from tests.benchmarks import photos, report
from tests.benchmarks.__main__ import BENCHMARKS
from tests.benchmarks.results import Failed, Result
from tests.benchmarks.suites.shuffle import quality
from tests.benchmarks.workloads import Pad
from tests.support import ROOT


def test_a_quick_race_is_reported_beside_earlier_results(tmp_path):
    earlier = {"title": "Earlier", "rows": [], "targets": [], "skipped": {"gpu": "no device"}, "failed": {}}
    earlier |= {"figures": {}, "hardware": "another machine", "versions": {}, "options": {"quick": False}}
    (tmp_path / "results.json").write_text(json.dumps({"gpu": earlier}))
    arguments = ["large", "--quick", "--only", "batchwire,dataloader", "--out", tmp_path]
    run = subprocess.run([sys.executable, "-m", "tests.benchmarks", *arguments], cwd=ROOT, capture_output=True)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()

    results = json.loads((tmp_path / "results.json").read_text())
    assert results["gpu"] == earlier
    assert set(results["large"]["figures"]["lanes"]) == {"batchwire", "dataloader"}
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "| `large` | against DataLoader with workers |" in text and "Skipped gpu: no device." in text
    assert len(ElementTree.parse(tmp_path / "throughput.svg").findall(".//{*}rect")) == 2


def test_every_benchmark_can_be_imported():
    assert all(callable(pkgutil.resolve_name(f"tests.benchmarks.suites.{target}")) for target in BENCHMARKS.values())


def test_shuffle_figures_tell_sorted_from_shuffled():
    positions = np.arange(64_000)
    assert quality(list(positions.reshape(-1, 64)), len(positions)) == pytest.approx([1, 1, 1], abs=0.07)
    shuffled = np.random.default_rng(0).permutation(positions).reshape(-1, 64)
    expected = [parts * (1 - (1 - 1 / parts) ** 64) for parts in (1000, 64)]
    assert quality(list(shuffled), len(positions)) == pytest.approx([*expected, 0], rel=0.01, abs=0.02)


def test_wrong_data_is_caught():
    data = Pad(1000)
    good = ids, mask, labels = data.load(data.epoch(0)[0])
    data.verify([good])
    for batches, problem in [
        ([good, good], "came twice"),
        ([(ids + 1, mask, labels)], "not in the dataset"),
        ([(ids + 1 - mask, mask, labels)], "wrong values"),
        ([(ids, mask.astype(bool), labels)], "A field is bool"),
        ([(ids[1:], mask[1:], labels[1:])], "31 samples"),
        ([data.load(range(32))], "not shuffled"),
    ]:
        with pytest.raises(Failed, match=problem):
            data.verify(batches)


def test_a_crop_is_traced_to_its_box_and_only_in_its_own_photo(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_SCRATCH", str(tmp_path))
    box = 31, 102, 207, 251
    with Image.open(photos.original(0)) as photo:
        pixels = np.asarray(photo.crop(box).resize((224, 224), Image.Resampling.BILINEAR))
    assert photos.trace(pixels[:, ::-1], 0) == (box, True, 0)
    assert photos.trace(pixels, 1)[2] > 20


def test_targets_range_over_runs_of_the_same_code(tmp_path):
    def row(value, peer="Grain", code="a", failed=()):
        result = Result("", [], failed=dict.fromkeys(failed, "wrong data"))
        result.target("against the fastest", value, "at least", 2, peer=peer)
        entry = {**asdict(result), "code": code, "time": "", "commit": "", "hardware": "", "versions": {}}
        report.save(tmp_path, "gpu", {**entry, "options": {"quick": False}}, BENCHMARKS)
        return re.search(r"\| `gpu` \| against the fastest (.*) \|", (tmp_path / "results.md").read_text("utf-8"))[1]

    assert row(3) == "(Grain) | 3.00x | 1 | at least 2.00x | yes"
    row(9, failed=["SPDL"])
    assert row(10, "SPDL") == "(Grain, SPDL) | 3.00x to 10.00x | 2 | at least 2.00x | yes"
    assert row(1) == "(Grain, SPDL) | 1.00x to 10.00x | 3 | at least 2.00x | **in 2 of 3**"
    assert row(1.5, code="b") == "(Grain) | 1.50x | 1 | at least 2.00x | **no**"
