"""`batchwire check`, with real workers."""

import re
from typing import get_args

import pytest

from batchwire_server.cli.check.findings import FaultKind
from tests.support.apps.inspected import MARKUP
from tests.support.commands import has_no_controls, run

FAULTY = "refused raising skipping ragged unsendable crashing stuck noisy per_load reordered boxed in_place hopeless"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The lines about each dataset, from one run over them all."""
    targets = [f"tests.support.apps.checked:{name}" for name in FAULTY.split()]
    toml = tmp_path_factory.mktemp("check") / "served.toml"
    toml.write_text('[datasets.pair]\nsource = "tests.support.apps.functions:pair"\nparams = ["size"]')
    targets += [toml, "tests.support.apps.functions:scripted", "--arg", "key=s3cret", "--param", "size=3"]
    done = run("check", *targets, "--workers", 2, "--batch-timeout", 3, "--max-faults", 8)
    assert (done.returncode, done.stderr) == (1, "")
    assert has_no_controls(done.stdout)
    assert re.search(r"\n\d+ faults found.\n$", done.stdout)
    return {part.split()[0]: part for part in re.split(r"\n(?=\S)", done.stdout)}


def faults(text):
    return re.findall(rf"^  ({'|'.join(get_args(FaultKind))})  (.*)", text, re.MULTILINE)


def test_every_bad_sample_is_named_with_one_traceback_for_them_all(report):
    found = faults(report["raising"])
    assert [re.match(r"Sample (\d+)", line)[1] for kind, line in found if kind == "bad sample"] == [
        "5",
        "6",
        "20",
        "30",
    ]
    assert f"ValueError: row 5 {MARKUP}\\x1b" in found[0][1]
    assert report["raising"].count("in _raising") == 1
    # The two good samples of the batch that 5 and 6 spoil do not fit together.
    assert [line[:24] for kind, line in found if kind != "bad sample"] == ["Collating samples [4, 7]"]


def test_samples_that_would_be_skipped_are_reported(report):
    assert [line[:16] for _, line in faults(report["skipping"])] == [f"Sample {index} is None" for index in range(5)]


def test_collation_is_tried_in_real_batches(report):
    ((kind, line),) = faults(report["ragged"])
    assert (kind, "[32, 33, 34, 35," in line, "batches of 32" in report["ragged"]) == ("collation", True, True)
    ((kind, line),) = faults(report["unsendable"])
    assert (kind, "thing" in line) == ("collation", True)


@pytest.mark.parametrize(("name", "ending"), [("crashing", "SIGSEGV"), ("stuck", "batch_timeout=3")])
def test_it_survives_and_names_a_sample_that_kills_or_hangs_a_worker(report, name, ending):
    ((kind, line),) = faults(report[name])
    assert (kind, "sample 13 " in line, ending in line) == ("bad sample", True, True)
    assert f"in _{name}" in report[name]
    assert "batchwire_server" not in report[name]
    assert "tried 10 of 10 batches" in report[name]


def test_what_does_not_repeat_is_named(report):
    assert [line.partition(". Seen")[0] for _, line in faults(report["noisy"])] == [
        "These fields differ: batch['noise']"
    ]
    assert "The fingerprint changes" in report["per_load"]
    assert [line[:31] for _, line in faults(report["reordered"])] == ["The sampler gives another order"]


def test_the_notes_and_warnings_of_start_up_are_shown(report):
    assert re.search(r"^  warning  .*noise", report["noisy"], re.MULTILINE)
    assert "num_workers and pin_memory are ignored" in report["boxed"]


def test_a_collate_that_changes_stored_samples_is_not_taken_for_a_difference(report):
    assert {kind for kind, _ in faults(report["in_place"])} == {"not repeatable"}
    assert "changes stored samples in place" in report["in_place"]


def test_a_difference_is_told_once_with_what_to_do(report):
    ((kind, line),) = faults(report["boxed"])
    assert kind == "differs"
    assert line.startswith(
        "batch['boxes'][0]: the real loader gives type _Box, and a trainer gets a stand-in without area"
    )
    assert "batchwire.register(_Box)" in report["boxed"]
    assert "0 of 3 batches equalled the real loader's" in report["boxed"]
    assert "10 draws in 3 batches, as the real loader has" in report["boxed"]
    assert report["boxed"].count("Harmless: batch: the real loader gives type defaultdict") == 1


def test_a_refused_target_is_a_fault_that_does_not_stop_the_others(report):
    ((kind, line),) = faults(report["refused"])
    assert (kind, "this _Endless has none" in line) == ("refused", True)


def test_each_loader_of_a_function_is_tried_with_the_arguments_given(report):
    assert "pair" not in report
    for name, steps in ("pair.train", 2), ("pair.val", 3):
        assert f"6 samples; tried {steps} of {steps} batches" in report[name]
        assert f"{steps} of {steps} batches equalled the real loader's" in report[name]
        assert faults(report[name]) == []
    assert "s3cret" not in "".join(report.values())


def test_a_function_that_needs_an_argument_does_not_pass_untried(report):
    ((kind, line),) = faults(report["scripted"])
    assert (kind, line.endswith("--arg args=VALUE")) == ("not tried", True)


def test_it_gives_up_on_a_dataset_that_is_all_bad(report):
    assert 8 <= len(faults(report["hopeless"])) <= 12
    assert "Stopped at --max-faults 8" in report["hopeless"]


def test_sound_targets_pass_with_their_cost(tmp_path):
    (table := tmp_path / "reviews.csv").write_text("body,stars\n" + "".join(f"word {n},{n % 2}\n" for n in range(99)))
    done = run(
        "check", table, "tests.support.apps.inspected:augmented", "--text", "body", "--label", "stars", "--batches", 3
    )
    assert (done.returncode, faults(done.stdout)) == (0, [])
    assert "reviews  99 samples; tried 3 of 4 batches (96 samples)" in done.stdout
    assert len(re.findall(r"cost +[\d.]+ m?s a batch .* k?B each.* batches/s per worker", done.stdout)) == 2
    assert "2 of 2 batches came out the same" in done.stdout
    # With the table's short last batch, which --batches does not reach.
    assert re.findall(r"(\d+ of \d+) batches equalled the real loader's", done.stdout) == ["4 of 4", "2 of 2"]
    assert done.stdout.endswith("No faults found.\n")


def test_a_target_that_does_not_load_is_an_error(tmp_path):
    done = run("check", tmp_path / "missing.py:train")
    assert (done.returncode, done.stdout) == (1, "")
    assert "there is no file" in done.stderr
