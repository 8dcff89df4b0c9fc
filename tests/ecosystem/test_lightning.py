"""Lightning, on real ranks."""

import pytest

from tests.support.frameworks.history import SIZE, STREAMED, STREAMED_SIZE, assert_resumed, assert_whole_epochs, samples
from tests.support.frameworks.launcher import JobFailed, Killed, Launcher, accuracy


@pytest.fixture(scope="module")
def launcher():
    with Launcher("tests.support.frameworks.lightning_jobs") as launcher:
        yield launcher


@pytest.fixture(scope="module")
def unbroken(launcher, served):
    return launcher.run("fit", 2, served.url)


def killed(launcher, served, folder, ranks, updates, die_at, **options):
    """The checkpoint, made after that many updates, of a job that was then killed."""
    saving = [{"dirpath": folder, "filename": "{step}", "every_n_train_steps": updates}]
    with pytest.raises(Killed):
        launcher.run("fit", ranks, served.url, saving=saving, die_at=die_at, **options)
    served.loads()
    return folder / f"step={updates}.ckpt"


def test_ranks_share_each_epoch_once(unbroken):
    assert_whole_epochs(unbroken, range(3))
    assert unbroken[0].batches[0][1] != unbroken[0].batches[13][1]


def test_validation_and_prediction_see_each_sample_once(launcher, served, unbroken):
    assert len(unbroken[0].evaluations) == 3
    for (first, total), (second, _) in zip(unbroken[0].evaluations, unbroken[1].evaluations, strict=True):
        assert sorted(first + second) == list(range(25))
        assert total == sum(range(25))
    first, second = launcher.run("predict", 2, served.url)
    assert sorted(first + second) == list(range(25))


def test_a_killed_job_ends_with_the_same_weights(launcher, served, unbroken, tmp_path):
    checkpoint = killed(launcher, served, tmp_path, 2, updates=18, die_at=21)
    resumed = launcher.run("fit", 2, served.url, resume=checkpoint)
    assert_resumed(resumed, unbroken, 18, served.loads())


def test_likewise_with_gradient_accumulation(launcher, served, tmp_path):
    unbroken = launcher.run("fit", 2, served.url, accumulate_grad_batches=3)
    # An epoch's 13 batches make 5 updates, so 7 updates are 19 batches.
    checkpoint = killed(launcher, served, tmp_path, 2, updates=7, die_at=22, accumulate_grad_batches=3)
    resumed = launcher.run("fit", 2, served.url, resume=checkpoint, accumulate_grad_batches=3)
    assert_resumed(resumed, unbroken, 19, served.loads())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"val_check_interval": 2},
        {"limit_train_batches": 2},
        {"style": "scheduled"},
        {"style": "two loaders"},
        {"max_steps": 8},
    ],
    ids=str,
)
def test_every_kind_of_checkpoint_resumes_exactly(launcher, served, tmp_path, options):
    loading = {"batch_size": 34}
    ((unbroken, runs),) = launcher.run("resume_each", None, served.url, tmp_path, loading, loading, **options)
    assert {name.split("-")[0] for name in runs} == {"batch", "validation", "epoch"}
    for name, resumed in runs.items():
        assert resumed.batches == unbroken.batches[int(name.split("=")[1]) :], name
        assert resumed.weights == unbroken.weights, name


@pytest.mark.parametrize(("before", "after"), [(34, 20), (26, 60)])
def test_every_kind_of_checkpoint_resumes_with_another_batch_size(launcher, served, tmp_path, before, after):
    sizes = {"batch_size": before}, {"batch_size": after}
    ((unbroken, runs),) = launcher.run("resume_each", None, served.url, tmp_path, *sizes)
    for name, resumed in runs.items():
        epochs = {epoch for epoch, _ in resumed.batches}
        assert len(resumed.evaluations) >= len(epochs), name
        resumed.batches[:0] = unbroken.batches[: int(name.split("=")[1])]
        assert [samples([resumed], epoch) for epoch in range(3)] == [list(range(SIZE))] * 3, name


@pytest.mark.parametrize(("before", "after", "style"), [(2, 3, "plain"), (3, 2, "plain"), (3, 2, "data module")])
def test_a_job_finishes_its_epoch_on_another_world_size(launcher, served, unbroken, tmp_path, before, after, style):
    checkpoint = killed(launcher, served, tmp_path, before, updates=6, die_at=8, style=style)
    resumed = launcher.run("fit", after, served.url, resume=checkpoint, style=style)
    done = samples(unbroken, 0, slice(6 * before // 2))  # The order does not depend on the world size.
    assert sorted(done + samples(resumed, 0)) == list(range(SIZE))
    assert not served.loads() & {(0, index) for index in done}
    assert_whole_epochs(resumed, [1, 2])


@pytest.mark.parametrize(
    ("ranks", "loading", "options"),
    [
        (None, {"batch_size": 13}, {"style": "data module"}),
        (None, {"batch_size": 13}, {"accumulate_grad_batches": 2}),
        (2, {"batch_size": 10}, {}),
        (2, {"batch_size": 7, "steps_per_epoch": 2}, {"style": "scheduled"}),
    ],
    ids=["data module", "accumulation", "two ranks", "steps_per_epoch"],
)
def test_every_kind_of_checkpoint_resumes_a_stream_exactly(launcher, served, tmp_path, ranks, loading, options):
    loading = STREAMED | loading
    results = launcher.run("resume_each", ranks, served.url, tmp_path, loading, loading, **options)
    for unbroken, runs in results:
        assert len(runs) >= 6
        for name, resumed in runs.items():
            updates = int(name.split("=")[1])
            steps = updates // 2 * 3 + updates % 2 * 2 if "accumulate_grad_batches" in options else updates
            assert resumed.batches == unbroken.batches[steps:], name
            assert resumed.weights == unbroken.weights, name
    drawn = [
        index for step in zip(*(one.batches for one, _ in results), strict=True) for _, own in step for index in own
    ]
    epochs = [drawn[start : start + STREAMED_SIZE] for start in range(0, len(drawn), STREAMED_SIZE)]
    assert [sorted(one) for one in epochs] == [list(range(STREAMED_SIZE))] * (2 if "steps_per_epoch" in loading else 3)
    assert epochs[0] != epochs[1]
    totals = [total for _, total in results[0][0].evaluations]
    assert totals == [sum(range(25))] * 3 * (options.get("style") != "data module")


def test_a_stream_among_several_training_loaders_needs_a_length(launcher, served):
    with pytest.raises(JobFailed, match=r"SettingsError: With several training loaders.*steps_per_epoch"):
        launcher.run("fit", None, served.url, loading=STREAMED, style="two loaders")


def test_epochs_of_varying_length_are_all_whole(launcher, served):
    (history,) = launcher.run("fit", None, served.url, loading={"sampler": "varying"})
    assert [len(samples([history], epoch)) for epoch in range(3)] == [8, 16, 12]
    assert len(history.evaluations) == 3


def test_two_training_loaders_refuse_another_batch_size_mid_epoch(launcher, served, tmp_path):
    sizes = {"batch_size": 34}, {"batch_size": 20}
    with pytest.raises(JobFailed, match="StateError: With several training loaders"):
        launcher.run("resume_each", None, served.url, tmp_path, *sizes, style="two loaders")


@pytest.mark.parametrize("ranks", [None, 2])
def test_seed_everything_gives_other_batches_as_it_does_locally_unless_a_seed_was_chosen(
    launcher, served, tmp_path, ranks
):
    for runs in launcher.run("seeds", ranks, served.url, tmp_path / "saved.ckpt"):
        for kind in ("local", "served", "reused", "wrapped"):
            assert runs[kind, 1][0] != runs[kind, 2][0], kind
        for seed in (1, 2):
            assert runs["served", seed] == runs["reused", seed] == runs["wrapped", seed] == runs["given", seed]
        assert runs["served", 1] == runs["given 1", 2] == runs["rank added", 1]
        assert runs["chosen by the server", 1] == runs["chosen by the server", 2]
        assert runs["resumed", 2] == runs["resumed", 1] != runs["served", 2]
        (order, noise), (same_order, other_noise) = runs["unshuffled", 1], runs["unshuffled", 2]
        assert order == same_order
        assert noise != other_noise


@pytest.mark.parametrize(
    ("ranks", "where", "max_steps"),
    [
        (2, "start", -1),
        (None, "start", 99),
        (None, "end", -1),
        (None, "train_dataloader", -1),
        (None, "new loader", -1),
    ],
)
def test_parameters_change_an_epochs_length_and_every_checkpoint_resumes(
    launcher, served, tmp_path, ranks, where, max_steps
):
    results = launcher.run("resize", ranks, served.url, tmp_path, where, max_steps=max_steps)
    for epoch, size in enumerate((8, 12, 12, 4)):
        local, remote = (samples([result[kind] for result in results], epoch) for kind in (0, 1))
        assert local == remote == list(range(size))
    for _, unbroken, runs in results:
        assert {name.split("-")[0] for name in runs} == {"batch", "epoch"}
        for name, (resumed, said) in runs.items():
            if where == "end" and name in ("batch-step=2", "batch-step=5", "batch-step=8"):  # An epoch's last batch.
                assert ["Call set_params in on_train_epoch_start" in message for message in said] == [True]
                continue
            assert (resumed.batches, said) == (unbroken.batches[int(name.split("=")[1]) :], []), name
            assert resumed.weights == unbroken.weights, name


def test_parameters_change_the_length_of_a_validation(launcher, served):
    (evaluations,) = launcher.run("resize_validation", None, served.url)
    assert [sorted(seen) for seen, _ in evaluations] == [list(range(size)) for size in (8, 12, 12, 4)]


def test_ranks_are_the_calling_trainers(launcher, served):
    first, second = launcher.run("other_trainers", 2, served.url)
    assert first["alone"] == first["alone, local"] == list(range(25))
    assert sorted(first["together"] + second["together"]) == list(range(25))
    assert first["split model"] == second["split model"] == first["split model, local"] == list(range(25))


def test_the_deepspeed_strategy_finds_the_batch_size(launcher, served):
    ((local, remote, refusal),) = launcher.run("deepspeed_batch_sizes", None, served.url)
    assert local == remote == 4
    assert "logging_batch_size_per_gpu" in refusal


def test_the_example_runs_under_lightnings_own_launcher_and_resumes(launcher, served, tmp_path):
    first = launcher.example("with_lightning.py", None, served.url, tmp_path)
    assert accuracy(first) > 0.9
    second = launcher.example("with_lightning.py", 2, served.url, tmp_path)
    assert "Restored all states" in second
    assert accuracy(second) == accuracy(first)
