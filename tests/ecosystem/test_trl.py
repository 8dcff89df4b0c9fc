"""TRL's SFTTrainer and DPOTrainer on remote loaders, beside the stock trainers on the same data."""

import json
import re
import shutil

import pytest

from tests.support import Server
from tests.support.frameworks.launcher import EXAMPLES, Launcher

pytest.importorskip("trl")

DPO = {"is_dpo": True}
SCRIPT = EXAMPLES / "offload_trl.py"


@pytest.fixture(scope="module")
def launcher():
    with Launcher("tests.support.frameworks.trl_jobs") as launcher:
        yield launcher


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The server's folder, which alone has the script's data."""
    folder = tmp_path_factory.mktemp("home")
    rows = [{"question": f"w{n} " * (1 + n % 3), "answer": f"w{n + 1} w{2 * n} " * (1 + n % 2)} for n in range(24)]
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture(scope="module")
def server(launcher):
    names = ("texts", "completions", "chats", "tokens", "pairs", "packed", "unsplit", "final")
    with Server(*(f"tests.support.apps.chats:{name}" for name in names), "--workers", 1) as server:
        yield server


@pytest.fixture(scope="module")
def url(models, home):
    """Of the script's server. It starts after the launcher, which has then compiled what both import."""
    environment = {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}
    with Server(f"{SCRIPT}:load_chats", "--workers", 1, env=environment, cwd=home) as server:
        yield server.url


@pytest.fixture(scope="module")
def models(launcher, tmp_path_factory):
    launcher.run("save_models", None, folder := tmp_path_factory.mktemp("models"))
    return folder


def assert_as_stock(launcher, ranks, server, models, folder, cases):
    for results in launcher.run("each_beside_stock", ranks, server.url, models / "plain", folder, cases):
        for case, (remote, stock) in zip(cases, results, strict=True):
            assert len(remote) == 4 // (ranks or 1) + 2
            assert remote == pytest.approx(stock, rel=1e-4), case
        assert len({remote[0] for remote, _ in results}) == len(cases)


def test_losses_on_two_ranks_are_those_of_the_stock_trainers(launcher, server, models, tmp_path):
    assert_as_stock(launcher, 2, server, models, tmp_path, [("completions", {}), ("pairs", DPO | {"max_length": 6})])


def test_each_form_of_data_is_prepared_as_the_stock_trainer_does(launcher, server, models, tmp_path):
    cases = [
        ("texts", {"max_length": 6}),
        ("completions", {"completion_only_loss": False, "padding_free": True, "max_length": None}),
        ("chats", {"assistant_only_loss": True}),
        ("tokens", {"completion_only_loss": True}),
        ("packed", {"padding_free": True, "max_length": None}),
        ("final", {"local": "labelled"}),
    ]
    assert_as_stock(launcher, None, server, models, tmp_path, cases)


def test_a_formatting_function_is_applied(launcher, server, models, tmp_path):
    ((remote, stock),) = launcher.run("formatted", None, server.url, models / "plain", tmp_path)
    assert remote == pytest.approx(stock, rel=1e-4)


def test_a_local_dataloader_goes_where_a_remote_one_does(launcher, models, tmp_path):
    ((local, stock),) = launcher.run("on_a_local_dataloader", None, models / "plain", tmp_path)
    assert local == pytest.approx(stock, rel=1e-4)


def test_dpo_resumes_exactly(launcher, server, models, tmp_path):
    for whole, resumed in launcher.run("resumed", 2, server.url, models / "dropout", tmp_path, "pairs", **DPO):
        assert resumed == whole
        assert len(whole) == 5


def test_an_option_that_cannot_be_applied_is_named(launcher, server, models, tmp_path):
    cases = [
        ("texts", {"packing": True}, "refused: TRL cannot apply packing"),
        ("final", {"packing": True}, "refused: TRL cannot apply packing"),
        ("final", {"padding_free": True, "max_length": None}, "refused: TRL cannot apply padding_free"),
        ("final", {"completion_only_loss": True}, "refused: TRL cannot apply completion_only_loss"),
        ("final", {"assistant_only_loss": True}, "refused: TRL cannot apply assistant_only_loss"),
        ("final", {"max_length": 3}, "warned: TRL cannot apply max_length"),
        ("final", {"eos_token": "w1"}, "warned: TRL cannot apply eos_token"),
        ("unsplit", {}, "have seq_lengths and no position_ids"),
        ("final", DPO, "refused: DPOTrainer needs completion_mask"),
        ("pairs", DPO | {"precompute_ref_log_probs": True}, "refused: precompute_ref_log_probs adds a column"),
        ("completions", {"max_length": 1}, "refused: TRL dropped every sample"),
    ]
    (found,) = launcher.run("complaints", None, server.url, models / "plain", tmp_path, [case[:2] for case in cases])
    for (*_, expected), said in zip(cases, found, strict=True):
        assert expected in said


def run_script(launcher, ranks, url, model, data, folder, *options):
    """The held-out loss that it prints."""
    arguments = ["--model", model, "--data", data, "--output_dir", folder, "--learning_rate", 0.01, *options]
    arguments += ["--use_cpu", "--bf16", "no", "--report_to", "none", "--gradient_checkpointing", "no"]
    launcher.run("script", ranks, SCRIPT, url, folder.parent / "cache", *arguments)
    return float(re.search(r"held-out loss (\S+)", launcher.output)[1])


def test_the_script_goes_remote_with_five_lines_and_runs_the_same_without(launcher, url, models, home, tmp_path):
    code = SCRIPT.read_text().split('"""')[2].splitlines()
    written = [line for line in code if line.endswith("# batchwire")]
    assert len(written) <= 5
    assert written == [line for line in code if re.search("batchwire|Remote", line)]
    # With all 21 samples in each batch, their order does not count.
    options = ("--per_device_train_batch_size", 21, "--num_train_epochs", 2)
    local = run_script(launcher, None, "", models / "plain", home / "sums.jsonl", tmp_path / "local", *options)
    remote = run_script(launcher, None, url, models / "plain", "sums.jsonl", tmp_path / "remote", *options)
    assert remote == pytest.approx(local, abs=2e-4)


def test_the_script_trains_on_two_ranks_and_resumes_exactly(launcher, url, models, tmp_path):
    """An epoch has 3 updates, so the second run begins within the second epoch."""
    options = ("--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2, "--save_steps", 4)
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    loss = run_script(launcher, 2, url, models / "dropout", "sums.jsonl", whole, *options)
    shutil.copytree(whole / "checkpoint-4", resumed / "checkpoint-4")
    saved_at = (state := resumed / "checkpoint-4/trainer_state.json").stat().st_mtime_ns
    assert run_script(launcher, 2, url, models / "dropout", "sums.jsonl", resumed, *options) == loss
    assert state.stat().st_mtime_ns == saved_at, "it began anew"
    final, halfway = (folder / "model.safetensors" for folder in (whole, whole / "checkpoint-4"))
    assert (resumed / "model.safetensors").read_bytes() == final.read_bytes() != halfway.read_bytes()
