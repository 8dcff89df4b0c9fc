"""Plain DDP, torch.distributed.checkpoint and Accelerate, on real ranks."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, free_port
from tests.support.frameworks.history import SIZE, STREAMED, STREAMED_SIZE, assert_resumed, assert_whole_epochs, samples
from tests.support.frameworks.launcher import ENVIRONMENT, EXAMPLES, JobFailed, Killed, Launcher, accuracy


@pytest.fixture(scope="module")
def launcher():
    with Launcher("tests.support.frameworks.torch_jobs") as launcher:
        yield launcher


@pytest.fixture(scope="module")
def unbroken(launcher, served, tmp_path_factory):
    return launcher.run("ddp", 2, served.url, tmp_path_factory.mktemp("ddp") / "none")


@pytest.fixture(scope="module")
def accelerated(launcher, served, tmp_path_factory):
    return launcher.run("accelerate", 2, served.url, tmp_path_factory.mktemp("accelerate") / "none", registered=True)


def test_ranks_share_each_epoch_once(unbroken):
    assert_whole_epochs(unbroken, range(3))
    assert unbroken[0].batches[0][1] != unbroken[0].batches[13][1]
    assert unbroken[0].weights == unbroken[1].weights


@pytest.mark.parametrize("steps", [18, 13], ids=["mid-epoch", "after an epoch's last batch"])
def test_a_killed_job_ends_with_the_same_weights(launcher, served, unbroken, tmp_path, steps):
    with pytest.raises(Killed):
        launcher.run("ddp", 2, served.url, tmp_path / "saved", save_at=steps, die_at=steps + 3)
    served.loads()
    assert_resumed(launcher.run("ddp", 2, served.url, tmp_path / "saved"), unbroken, steps, served.loads())


@pytest.mark.parametrize("use_dcp", [False, True], ids=["torch.load", "dcp"])
def test_a_job_stopped_on_two_ranks_finishes_its_epoch_on_three(launcher, served, unbroken, tmp_path, use_dcp):
    with pytest.raises(Killed):
        launcher.run("ddp", 2, served.url, tmp_path / "saved", use_dcp=use_dcp, save_at=18, die_at=21)
    served.loads()
    resumed = launcher.run("ddp", 3, served.url, tmp_path / "saved", use_dcp=use_dcp)
    before = samples(unbroken, 1, slice(5))
    assert sorted(before + samples(resumed, 1)) == list(range(SIZE))
    assert not served.loads() & {(1, index) for index in before}
    assert_whole_epochs(resumed, [2])


def test_accelerate_shards_once_and_steps_at_each_epochs_end(accelerated):
    assert_whole_epochs(accelerated, range(3))
    for history in accelerated:
        assert history.evaluations == [(epoch, step) for epoch in range(3) for step in (2, 5, 8, 11, 12)]


@pytest.mark.parametrize(
    ("registered", "skip"), [(True, None), (False, (1, 6)), (True, (1, 6))], ids=["state", "skipping", "both"]
)
def test_accelerate_resumes_to_the_same_weights(launcher, served, accelerated, tmp_path, registered, skip):
    with pytest.raises(Killed):
        launcher.run("accelerate", 2, served.url, tmp_path / "saved", registered=registered, save_at=19, die_at=22)
    served.loads()
    resumed = launcher.run("accelerate", 2, served.url, tmp_path / "saved", registered=registered, skip=skip)
    assert_resumed(resumed, accelerated, 19, served.loads())


@pytest.mark.parametrize(
    ("ranks", "loading", "synchronised"),
    [
        (1, {"batch_size": 8}, [2, 4] * 3),
        (2, {}, [2, 4] * 3),
        (2, {"steps_per_epoch": 4}, [2, 3, 1, 2, 0, 1]),
    ],
    ids=["one rank", "two ranks", "steps_per_epoch"],
)
def test_accelerate_steps_at_the_end_of_a_stream_and_resumes_it(
    launcher, served, tmp_path, ranks, loading, synchronised
):
    options = {"registered": True, "loading": STREAMED | loading}
    taken = loading.get("steps_per_epoch", 5) + 3
    unbroken = launcher.run("accelerate", ranks, served.url, tmp_path / "saved", save_at=taken, **options)
    resumed = launcher.run("accelerate", ranks, served.url, tmp_path / "saved", **options)
    for one, whole in zip(resumed, unbroken, strict=True):
        assert [step for _, step in whole.evaluations] == synchronised
        assert (one.batches, one.weights) == (whole.batches[taken:], whole.weights)


def test_dcp_finishes_the_epoch_of_a_stream_on_more_ranks(launcher, served, tmp_path):
    options = {"dataset": "streamed", "use_dcp": True}
    unbroken = launcher.run("ddp", 2, served.url, tmp_path / "saved", save_at=7, **options)
    resumed = launcher.run("ddp", 3, served.url, tmp_path / "saved", **options)
    assert sorted(samples(unbroken, 1, slice(2)) + samples(resumed, 1)) == list(range(STREAMED_SIZE))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_gather_for_metrics_gives_each_sample_once_and_in_order(launcher, served, ranks):
    fixed = [("held_out", {"batch_size": size}) for size in (1, 2, 4, 5, 10, 30)]
    cases = [*fixed, ("two", {}), ("listed", {}), ("held_out", {"max_tokens": 14})]
    cases += [("batched", {}), *(("streamed_held_out", {"batch_size": size}) for size in (1, 4, 30))]
    for results in launcher.run("gather", ranks, served.url, cases):
        for (dataset, options), (tensors, objects) in zip(cases, results, strict=True):
            assert tensors == objects
            size = {"two": 2, "listed": 10}.get(dataset, 25)
            assert (sorted(tensors) if "max_tokens" in options else tensors) == list(range(size)), (dataset, options)


def test_gathering_that_would_hang_or_garble_is_refused(launcher, served):
    with pytest.raises(JobFailed, match="some ranks have no step 2"):
        launcher.run("gather_with_unequal_steps", 2, served.url)
    with pytest.raises(JobFailed, match="some ranks may have no last step"):
        launcher.run("gather_with_unequal_steps", 2, served.url, "streamed")
    with pytest.raises(JobFailed, match=r"shapes \[\[4, 1\], \[4, 2\]\].*pad_across_processes"):
        launcher.run("gather_unpadded", 2, served.url)


def test_a_model_split_over_processes_needs_explicit_ranks(launcher, served):
    with pytest.raises(JobFailed, match="split over 2 processes"):
        launcher.run("split_model", 2, served.url)


def test_a_schedule_ends_with_the_run_as_with_a_local_loader_or_one_warning_says_what_to_change(launcher, served):
    for kinds in launcher.run("schedules", 2, served.url):
        for runs, lowest in zip(kinds, (0, 1e-4), strict=True):
            rates, said = runs["local"]
            assert (rates[-2] > lowest, rates[-1], said) == (True, pytest.approx(lowest), [])
            for name in ("as advised", "multiplied", "stepped by the script"):
                assert runs[name] == (pytest.approx(rates), []), name
            causes = {"before prepare": "too fast", "never prepared": "too fast", "no count of epochs": "has ended"}
            for name, cause in causes.items():
                rates, (message,) = runs[name]
                assert min(rates[: len(rates) // 2 + 1]) < runs["local"][0][-2]
                assert cause in message, name
                assert "len(loader) * accelerator.num_processes" in message


def test_a_schedule_with_no_end_is_warned_of_too(launcher, served):
    launcher.run(ROOT / "tests/support/frameworks/stepwise_script.py", 2, served.url)
    assert launcher.output.count("2 times too fast") == 2


def test_skipping_in_a_later_epoch_that_was_not_named_warns_once(launcher, served):
    ((message,),) = launcher.run("skip_without_naming", None, served.url)
    assert "at epoch 1" in message
    assert "loader.set_epoch(epoch)" in message


def test_what_accelerate_does_with_a_loader_under_deepspeed(launcher, served):
    first, second = launcher.run("under_deepspeed", 2, served.url)
    assert first["batch size"] == first["local batch size"] == 4
    assert sorted(first["ulysses"] + second["ulysses"]) == list(range(25 // 8 * 8))
    assert "drop_last=True" in first["ragged"]
    assert "Leave rank= and world_size= out" in first["unsharded"]
    assert "accelerator.prepare" in first["unadapted"]
    assert "split over 2 processes" in first["tensor parallel"]


def test_the_ddp_example_runs_under_torchrun(launcher, served, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", EXAMPLES / "with_ddp.py", served.url, tmp_path / "saved"]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    for output in (done.stdout, launcher.example("with_ddp.py", 3, served.url, tmp_path / "saved")):
        assert accuracy(output) > 0.9
        assert "on 2000 samples" in output


def test_the_dcp_example_goes_on_with_more_ranks(launcher, served, tmp_path):
    assert "epoch 0: 12000 of 20000" in launcher.example("with_dcp.py", 2, served.url, tmp_path / "saved")
    assert "epoch 0: 20000 of 20000" in launcher.example("with_dcp.py", 3, served.url, tmp_path / "saved")


def test_the_accelerate_example_runs_and_resumes(launcher, served, tmp_path):
    first, second = (launcher.example("with_accelerate.py", 2, served.url, tmp_path / "saved") for _ in range(2))
    assert accuracy(first) == accuracy(second) > 0.9
    assert "on 2000 samples" in first
