"""The Hugging Face Trainer, on real ranks. An epoch's 13 batches make 5 updates."""

import math
from itertools import chain

import pytest

from tests.support import Server
from tests.support.frameworks.history import STREAMED, STREAMED_SIZE, assert_resumed, assert_whole_epochs, samples
from tests.support.frameworks.launcher import EXAMPLES, JobFailed, Killed, Launcher, accuracy
from tests.support.frameworks.server import Served


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (log := folder / "loads").touch()
    (table := folder / "table.csv").write_text("text,label\n" + "".join(f"row {n},{n % 2}\n" for n in range(20)))
    names = ("points", "other", "held_out", "two", "listed", "tuples", "streamed", "streamed_held_out")
    targets = [f"tests.support.apps.frameworks:{name}" for name in names]
    targets += [f"tests.support.apps.language:{name}" for name in ("even", "ragged", "bare", "seeded")]
    targets += [f"{EXAMPLES / 'with_trainer_data.py'}:{name}" for name in ("train", "test")]
    with Server(*targets, table, "--workers", 1, env={"LOADS": str(log)}) as server:
        yield Served(server.url, log)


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


def test_two_ranks_that_accumulate_two_resume_on_one_that_does_four_as_a_stock_trainer(launcher, served, tmp_path):
    launcher.run("remote_and_stock", 2, served.url, tmp_path, gradient_accumulation_steps=2)
    options = {"gradient_accumulation_steps": 4, "save_strategy": "no"}
    (((remote, warned), (stock, _)),) = launcher.run(
        "remote_and_stock", None, served.url, tmp_path, "checkpoint-1", **options
    )
    assert remote == stock
    assert list(chain(*remote)) == [*range(8, 20), *range(20)]
    assert "This checkpoint" not in warned
    ((was_local, was_remote),) = launcher.run("resume_the_other", None, served.url, tmp_path, **options)
    assert "This checkpoint has no loader's state" in was_local
    assert "This checkpoint's run had a RemoteLoader" in was_remote


@pytest.mark.parametrize(("ranks", "accumulated", "loading"), [(None, 2, {"batch_size": 12}), (3, 2, None)])
def test_a_resume_that_keeps_the_samples_of_an_update_goes_on_at_the_right_one(
    launcher, served, unbroken, checkpoints, tmp_path, ranks, accumulated, loading
):
    """From the middle of epoch 1, and then again from a checkpoint of that run."""
    options = {"gradient_accumulation_steps": accumulated, "loading": loading, "eval_strategy": "no"}
    results = launcher.run("resume_twice", ranks, served.url, tmp_path, checkpoints / "checkpoint-7", 8, **options)
    resumed, again = zip(*results, strict=True)
    for update in range(2):
        now, before = slice(update * accumulated, (update + 1) * accumulated), slice(6 + update * 3, 9 + update * 3)
        assert samples(resumed, 1, now) == samples(unbroken, 1, before)
    assert samples(resumed, 1) == samples(unbroken, 1, slice(6, None))
    assert_whole_epochs(resumed, [2])
    for one, whole in zip(again, resumed, strict=True):
        assert (one.batches, one.weights) == (whole.batches[accumulated:], whole.weights)


def test_steps_per_epoch_goes_on_after_any_change(launcher, served, tmp_path):
    options = {"loading": {"steps_per_epoch": 6}, "eval_strategy": "no"}
    (whole,) = launcher.run("train", None, served.url, tmp_path, **options)
    options |= {"resume": tmp_path / "checkpoint-1", "gradient_accumulation_steps": 2, "save_strategy": "no"}
    (resumed,) = launcher.run("train", None, served.url, tmp_path, **options)
    assert [own for _, own in resumed.batches[:15]] == [own for _, own in whole.batches[3:]]


def test_what_no_one_chose_comes_from_the_arguments(launcher, served):
    size = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 7}
    cases = {
        "csv": ("table", {}, {}),
        "1": ("table", {}, size | {"seed": 1}),
        "2": ("table", {}, size | {"seed": 2}),
        "data seed": ("table", {}, size | {"seed": 2, "data_seed": 1}),
        "dropped": ("bare", {}, size | {"dataloader_drop_last": True}),
        "own": ("table", {"batch_size": 5, "shuffle": False}, {}),
        **{f"own seed {seed}": ("table", {"seed": 1}, size | {"seed": seed}) for seed in (3, 4)},
        **{f"{name} {seed}": (name, {}, {"seed": seed}) for name in ("points", "seeded") for seed in (0, 1, 42)},
    }
    (found,) = launcher.run("batches_by_arguments", None, served.url, cases)
    train, held_out = ({name: both[stage] for name, both in found.items()} for stage in range(2))
    assert [len(batch) for batch in train["csv"]] == [8, 8, 4]
    assert [len(batch) for batch in train["1"]] == [6, 6, 6, 2]
    assert sorted(chain(*train["1"])) == list(range(20)) != list(chain(*train["1"]))
    assert train["1"] == train["data seed"] == train["own seed 3"] == train["own seed 4"] != train["2"]
    assert held_out["1"] == [list(range(7)), list(range(7, 14)), list(range(14, 20))]
    assert [len(batch) for batch in train["dropped"] + held_out["dropped"]] == [6, 6, 6, 7, 7]
    assert train["own"] == [list(range(start, start + 5)) for start in range(0, 20, 5)]
    assert train["points 0"] != train["points 1"] != train["points 42"] != train["points 0"]
    assert train["seeded 0"] == train["seeded 1"] == train["seeded 42"]


def test_a_checkpoint_from_before_the_arguments_counted_keeps_its_order(launcher, served, tmp_path):
    ((whole, resumed, again, warned),) = launcher.run("resume_released", None, served.url, tmp_path)
    assert [own for _, own in whole.batches[:20]] == [[index] for index in range(20)]
    assert (resumed.batches, resumed.weights) == (whole.batches[6:], whole.weights)
    assert (again.batches, again.weights) == (whole.batches[9:], whole.weights)
    assert any("keeps that run's order" in message for message in warned)


def test_losses_by_token_are_those_of_a_stock_trainer(launcher, served):
    for found in launcher.run("language_losses", 2, served.url):
        assert found["zero"] == pytest.approx([math.log(64)] * 4)
        # Each step's tokens count once, on whichever rank they are, and repeats do not count.
        for remote, by_hand in found["ragged"]:
            assert remote == pytest.approx(by_hand)
        for remote, stock in found["whole steps"]:
            assert remote == pytest.approx(stock)
        (loss, norm), (whole_loss, whole_norm) = found["update"]
        assert (loss, norm) == pytest.approx((whole_loss, whole_norm), rel=1e-3)


def test_a_local_dataloader_goes_where_a_remote_one_does(launcher, tmp_path):
    for ranks in None, 2:
        results = launcher.run("train_on_dataloaders", ranks, tmp_path)
        assert sorted(index for history, _ in results for _, own in history.batches for index in own) == [*range(24)]
        assert [metrics["eval_loss"] for _, metrics in results] == pytest.approx([12] * (ranks or 1))


def test_what_is_not_applied_is_named(launcher, served):
    (warned,) = launcher.run("warnings_of_unused", None, served.url)
    for part in "data_collator is not used", "dataloader_drop_last has no effect", "pads with the id 0 on the right":
        assert any(part in message for message in warned), part


def test_under_ulysses_epochs_are_whole_and_a_resume_is_exact(launcher, served, tmp_path):
    ((whole, runs, errors),) = launcher.run("under_ulysses", None, served.url, tmp_path)
    epochs = [[own for number, own in whole.batches if number == epoch] for epoch in range(3)]
    assert [len(batches) for batches in epochs] == [50] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    for resumed, steps in zip(runs, (50, 56), strict=True):
        assert (resumed.batches, resumed.weights) == (whole.batches[steps:], whole.weights)
    assert "lies within one of the loader's steps" in errors[0]
    assert "Leave rank and world_size out" in errors[1]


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


def test_a_stream_resumes_from_its_last_batch(launcher, served, tmp_path):
    options = {"loading": STREAMED | {"batch_size": 8}, "gradient_accumulation_steps": 1, "eval_strategy": "no"}
    ((whole, (resumed,)),) = launcher.run("resume_each", None, served.url, tmp_path, [5], max_steps=12, **options)
    assert [own for _, own in resumed.batches] == [own for _, own in whole.batches[5:]]
    assert resumed.weights == whole.weights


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
