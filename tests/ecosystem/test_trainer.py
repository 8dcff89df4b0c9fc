"""The Hugging Face Trainer, on real ranks. An epoch's 13 batches make 5 updates."""

import pytest

from tests.support.frameworks.history import STREAMED, STREAMED_SIZE, assert_resumed, assert_whole_epochs
from tests.support.frameworks.launcher import EXAMPLES, JobFailed, Killed, Launcher, accuracy
from tests.support.frameworks.server import serve_with


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """With the example's data in place of the demo's."""
    with serve_with(EXAMPLES / "with_trainer_data.py", tmp_path_factory.mktemp("served")) as served:
        yield served


@pytest.fixture(scope="module")
def launcher():
    with Launcher("tests.support.frameworks.trainer_jobs") as launcher:
        yield launcher


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def unbroken(launcher, served, checkpoints):
    return launcher.run("train", 2, served.url, checkpoints)


def test_ranks_share_each_epoch_once(unbroken):
    assert_whole_epochs(unbroken, range(3))
    assert unbroken[0].batches[0][1] != unbroken[0].batches[13][1]


@pytest.mark.parametrize("kind", ["RemoteTrainer", "Overriding"])
def test_a_killed_job_ends_with_the_same_weights(launcher, served, unbroken, tmp_path, kind):
    with pytest.raises(Killed):
        launcher.run("train", 2, served.url, tmp_path, kind=kind, die_at=21)
    served.loads()
    resumed = launcher.run("train", 2, served.url, tmp_path, kind=kind, resume=tmp_path / "checkpoint-7")
    assert_resumed(resumed, unbroken, 19, served.loads())
    for history in resumed:
        assert [metrics["eval_seen"] for metrics in history.evaluations[:2]] == [list(range(25))] * 2


@pytest.mark.parametrize(("updates", "batches"), [(5, 13), (9, 25)], ids=["epoch's end", "one batch left"])
def test_resuming_round_an_epochs_end(launcher, served, unbroken, checkpoints, tmp_path, updates, batches):
    served.loads()
    options = {"resume": checkpoints / f"checkpoint-{updates}", "restore_callback_states_from_checkpoint": True}
    assert_resumed(launcher.run("train", 2, served.url, tmp_path, **options), unbroken, batches, served.loads())
    served.loads()
    again = launcher.run("train", 2, served.url, tmp_path, resume=tmp_path / "checkpoint-11")
    assert_resumed(again, unbroken, 29, served.loads())


def test_a_plain_trainers_checkpoint_resumes(launcher, served, unbroken, tmp_path):
    launcher.run("train", 2, served.url, tmp_path, kind="Overriding")
    served.loads()
    resumed = launcher.run("train", 2, served.url, tmp_path, resume=tmp_path / "checkpoint-7")
    assert_resumed(resumed, unbroken, 19, served.loads())


@pytest.mark.parametrize(
    ("ranks", "options", "message"),
    [
        (3, {}, "at step 6 of epoch 0, with world_size=2 .* with world_size=3"),
        (2, {"gradient_accumulation_steps": 2}, "at step 6 of epoch 0.* would go on at step 4"),
        (2, {"dataset": "other"}, "fingerprint: the loader's state has"),
    ],
    ids=["world size", "accumulation", "data"],
)
def test_a_resume_that_would_miss_samples_is_refused(
    launcher, served, unbroken, checkpoints, tmp_path, ranks, options, message
):
    with pytest.raises(JobFailed, match=message) as caught:
        launcher.run("train", ranks, served.url, tmp_path, resume=checkpoints / "checkpoint-2", **options)
    assert "ignore_data_skip=True" in str(caught.value)


def test_ignore_data_skip_starts_the_epoch_over_on_another_world_size(
    launcher, served, unbroken, checkpoints, tmp_path
):
    resumed = launcher.run("train", 3, served.url, tmp_path, resume=checkpoints / "checkpoint-2", ignore_data_skip=True)
    assert_whole_epochs(resumed, [0, 1])


@pytest.mark.parametrize(
    ("ranks", "loading", "taken"),
    [
        (None, {"batch_size": 8}, {1: 3, 2: 5, 3: 8}),
        (2, {}, {1: 3, 2: 5, 3: 8}),
        (2, {"steps_per_epoch": 4}, {1: 3, 2: 4, 3: 7}),
    ],
    ids=["one rank", "two ranks", "steps_per_epoch"],
)
def test_a_stream_resumes_from_its_place(launcher, served, tmp_path, ranks, loading, taken):
    """An epoch of the data has 5 steps. `taken` has the batches before some of the checkpoints."""
    options = {"loading": STREAMED | loading, "max_steps": 6}
    results = launcher.run("resume_each", ranks, served.url, tmp_path, list(taken), **options)
    for unbroken, runs in results:
        assert [metrics["eval_seen"] for metrics in unbroken.evaluations[:1]] == [list(range(25))]
        for resumed, steps in zip(runs, taken.values(), strict=True):
            assert [own for _, own in resumed.batches] == [own for _, own in unbroken.batches[steps:]] != []
            assert resumed.weights == unbroken.weights
    for steps in slice(5), slice(5, 10):
        drawn = [index for unbroken, _ in results for _, own in unbroken.batches[steps] for index in own]
        assert sorted(drawn) == list(range(STREAMED_SIZE))
    if ranks:
        (alone,) = launcher.run("train", None, served.url, tmp_path, resume=tmp_path / "checkpoint-1", **options)
        before = [index for unbroken, _ in results for _, own in unbroken.batches[:3] for index in own]
        assert sorted(before + [index for _, own in alone.batches[:4] for index in own]) == list(range(STREAMED_SIZE))


@pytest.mark.parametrize("ranks", [None, 3])
def test_evaluation_counts_each_sample_once(launcher, served, ranks):
    fixed = [("held_out", {"batch_size": size}) for size in (4, 1, 11, 30)]
    cases = [*fixed, ("two", {}), ("listed", {}), ("held_out", {"max_tokens": 14})]
    cases += [("streamed_held_out", {"batch_size": size}) for size in (4, 1, 30)]
    for metrics, predictions in launcher.run("evaluate", ranks, served.url, cases):
        assert predictions == list(range(25))
        for number, (dataset, _) in enumerate(cases):
            size = {"two": 2, "listed": 10}.get(dataset, 25)
            assert sorted(metrics[f"eval_{number}_seen"]) == list(range(size))
            assert metrics[f"eval_{number}_losses"] == size
            assert metrics[f"eval_{number}_loss"] == pytest.approx((size - 1) / 2)


def test_it_combines_with_the_seq2seq_trainer(launcher, served):
    for metrics, predictions in launcher.run("evaluate", 2, served.url, [("held_out", {}), ("listed", {})], "Combined"):
        assert metrics["eval_0_seen"] == predictions == list(range(25))
        assert metrics["eval_1_seen"] == list(range(10))
        assert metrics["eval_0_loss"] == pytest.approx(12)


def test_ordinary_datasets_still_work(launcher):
    assert launcher.run("evaluate_local_data", 2) == [list(range(11))] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "Trainer"}, "use batchwire.huggingface.RemoteTrainer"),
        ({"per_device_train_batch_size": 16}, "per_device_train_batch_size is 16, but .* batches of 4"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size cannot"),
        ({"dataset": "tuples"}, "collate_fn returns a list"),
    ],
    ids=["plain Trainer", "batch size", "automatic batch size", "tuples"],
)
def test_what_cannot_work_says_so(launcher, served, tmp_path, options, message):
    with pytest.raises(JobFailed, match=f"SettingsError: .*{message}"):
        launcher.run("train", None, served.url, tmp_path, **options)


def test_the_example_runs(launcher, served, tmp_path):
    output = launcher.example("with_trainer.py", 2, served.url, tmp_path)
    assert accuracy(output) > 0.85
    assert "on 2000 samples" in output
