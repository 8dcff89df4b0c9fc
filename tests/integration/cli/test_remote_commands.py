"""`peek`, `status` and `bench`, and what `serve` prints, against a real server."""

import json
import re
import subprocess
import sys

import pytest

from batchwire import DataError, RemoteLoader, SettingsError
from tests.support import free_port, http, wait_until
from tests.support.apps.inspected import MARKUP
from tests.support.commands import has_no_controls, invoke, run
from tests.support.jobs import looping
from tests.support.loading import serve_inspected
from tests.support.proxy import Proxy

TOKEN = "command-token"


@pytest.fixture(scope="module")
def server():
    with serve_inspected("augmented words pictures odd marked skipping failing slow empty", "--token", TOKEN) as server:
        yield server


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("BATCHWIRE_TOKEN", TOKEN)


def test_the_snippet_printed_at_start_up_runs_as_pasted(server):
    assert re.search(r"^  words +60 samples +int64, int64, int64$", server.output, re.MULTILINE)
    assert "\nexport BATCHWIRE_TOKEN=" in server.output
    assert TOKEN not in server.output
    scope = {}
    exec(server.output.partition("In the training script:")[2].partition("Inspect it")[0], scope)
    with scope["loader"] as loader:
        assert [len(batch["labels"]) for batch in loader] == [32, 18]


def test_peek_prints_structure_values_and_text(server):
    output = invoke("peek", server.url, "words", "--step", 1, "--batch-size", 3)
    assert "epoch 0, step 1 of 20: a tuple of 3 samples" in output
    assert re.search(r"^0 +int64 +3 x 7 +0 +7 +0 +14.3%$", output, re.MULTILINE)
    for line in ("indices  3 4 5", "  1 2 3 4 5 0 0", "  the cat sat on a mats", "  plain, fourth, plain"):
        assert line in output.split("\n")
    assert "the cat sat\n" in invoke("peek", server.url, "words", "--sample", 1)
    assert "NaN Infinity" in invoke("peek", server.url, "odd")


def test_peek_cuts_a_large_batch_and_says_so(server):
    output = invoke("peek", server.url, "pictures")
    assert len(output) < 3000
    assert "(cut;" in output
    assert f"and {64 * 3 * 224 - 4:,} more rows" in output


def test_peek_shows_any_part_of_a_field(server):
    output = invoke("peek", server.url, "pictures", "--field", "pixel_values", "--window", "61:62,1:2,223:,220:")
    assert "pixel_values  [61:62, 1:2, 223:224, 220:224]\n  255 255 255 255\n" in output


def test_peek_json_is_the_trainers_batch(server):
    flags = "--batch-size 4 --shuffle --seed 3 --rank 1 --world-size 2 --step 2 --json".split()  # noqa: SIM905
    document = json.loads(invoke("peek", server.url, "augmented", *flags))
    with RemoteLoader(server.url, "augmented", batch_size=4, shuffle=True, seed=3, rank=1, world_size=2) as loader:
        expected = {path: values.tolist() for path, values in loader.peek(2).items()}
    assert {path: field["values"] for path, field in document["fields"].items()} == expected


def test_peek_passes_neither_control_characters_nor_markup(server):
    output = invoke("peek", server.url, "marked", "--limit", 100)
    assert has_no_controls(output)
    assert f"  {MARKUP}\\x1b[2J\\x07\\x9b\\u202e\\r\\udc80\n" in output


def test_a_failure_is_one_safe_message_and_an_exit_code(server):
    failed = run("peek", server.url, "failing")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr.startswith(f"error: Sample 3 of 'failing' raised ValueError: unreadable {MARKUP}\\x1b")
    assert has_no_controls(failed.stderr)
    assert "BATCHWIRE_TOKEN" in run("status", server.url, "--token", "wrong").stderr
    assert run("status", f"http://127.0.0.1:{free_port()}").stderr.startswith("error: Cannot reach")
    with pytest.raises(SettingsError, match="Leave out"):
        invoke("peek", server.url, "words", "--sample", 1, "--step", 2)


def is_measured(client, dataset):
    loaders = [loader for job in client.get("/v1/jobs").json()["jobs"] for loader in job["loaders"]]
    return any(loader["dataset"] == dataset and loader["bottleneck"] and loader["step"] for loader in loaders)


def test_status_lists_jobs_with_their_errors_and_skips(server):
    assert "No trainer is connected." in invoke("status", server.url)
    with (
        http(server.url, headers={"Authorization": f"Bearer {TOKEN}"}) as client,
        RemoteLoader(server.url, "failing") as failing,
        RemoteLoader(server.url, "slow") as slow,
        looping(slow),
    ):
        client.post("/v1/sessions", json={"id": "dirty", "dataset": "skipping"})
        client.get("/v1/sessions/dirty/epochs/5")
        with pytest.raises(DataError):
            list(failing)
        wait_until(lambda: is_measured(client, "slow"), what="the second report")
        output, document = invoke("status", server.url), json.loads(invoke("status", server.url, "--json"))
    assert re.search(r"^dirty +\w+ +127.0.0.1 +skipping +1 +5 +2/2 sent .* 0 +1 +dirty *$", output, re.MULTILINE)
    assert re.search(r" slow .* [1-9]\d*/100,000 .* [1-9]\d*% +workers", output), output
    assert f"skipped  sample 3 raised ValueError: unreadable {MARKUP}\\x1b" in output
    assert "error    Sample 3 of 'failing'" in output
    assert has_no_controls(output)
    assert (document["server"]["workers"], len(document["sessions"])) == (2, 3)


def test_plain_logs_escape_what_they_quote(server):
    with RemoteLoader(server.url, "skipping") as loader:
        loader.peek()
    assert re.search(r"^\d\d:\d\d:\d\d WARNING skipping: skipped sample 3, .*\\x1b\[2J", server.output, re.MULTILINE)
    assert has_no_controls(server.output)


def test_bench_blames_slow_workers(server):
    output = invoke("bench", server.url, "slow", "--seconds", 0.5)
    assert re.search(r"bottleneck +workers", output)
    assert "--workers" in output


def test_bench_counts_across_epochs_and_replicas(server):
    with Proxy(server.port) as replica:
        urls = f"{server.url},{replica.url}"
        result = json.loads(invoke("bench", urls, "words", "--batch-size", 30, "--seconds", 1, "--json"))
        assert replica.passed
    assert result["samples"] == 30 * result["batches"] > 0
    assert result["batches_per_second"] == pytest.approx(result["batches"] / result["seconds"])


def test_bench_does_not_count_a_training_step_as_waiting(server):
    result = json.loads(invoke("bench", server.url, "words", "--seconds", 0, "--step-ms", 300, "--json"))
    assert result["batches"] == 1
    assert result["seconds"] - result["waited_seconds"] >= 0.3


def test_bench_refuses_an_empty_epoch(server):
    with pytest.raises(SettingsError, match="no batch"):
        invoke("bench", server.url, "empty")


def test_only_bench_imports_torch(server):
    script = f"""
import sys
from batchwire_server.cli.commands import app
for arguments in ["--help"], ["serve", "--help"], ["status", "{server.url}"], ["peek", "{server.url}", "words"]:
    app(arguments, standalone_mode=False)
sys.exit(" ".join(sys.modules.keys() & {{"torch", "fastapi", "pyarrow", "ray"}}) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
