"""The two offloading examples, unchanged: with no server, on two ranks with one, and resumed."""

import numpy as np
import pytest
from PIL import Image

from tests.support import Server, get_json
from tests.support.frameworks.launcher import EXAMPLES, Launcher

IMAGENET, LIGHTNING = "offload_imagenet.py", "offload_lightning.py"
SIZE = 24  # Training photos. Each is a class of its own, so a label names its sample.


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split in ("train", "val"):
        for number in range(SIZE):
            (folder := root / split / f"{number:02}").mkdir(parents=True)
            Image.fromarray(generator.integers(0, 256, (16, 16, 3), np.uint8)).save(folder / "photo.png")
    return root


@pytest.fixture(scope="module")
def launcher():
    with Launcher("tests.support.frameworks.offload_jobs") as launcher:
        yield launcher


@pytest.fixture(scope="module")
def url(launcher, photos):
    """The data module's arguments are fixed, which saves a variant and its import of Lightning."""
    targets = f"{EXAMPLES / IMAGENET}:make_loaders", f"{EXAMPLES / LIGHTNING}:Photos"
    fixed = "--arg", f"root={photos}", "--arg", "size=8", "--arg", "batch_size=3"
    with Server(*targets, *fixed, "--workers", 1) as server:
        yield server.url


@pytest.fixture
def run(launcher, photos, url):
    def run(name, ranks, url, *arguments):
        own = ["--workers", 0] if name == IMAGENET else ["--devices", ranks or 1]
        return launcher.run("script", ranks, name, url, photos, "--size", 8, "--batch-size", 3, *own, *arguments)

    return run


def assert_whole_epochs(runs, epochs):
    steps = SIZE // 3 // len(runs)
    orders = np.array([run.labels for run in runs]).swapaxes(0, 1).reshape(epochs, -1).tolist()
    assert all(sorted(order) == list(range(SIZE)) for order in orders)
    assert len(set(map(tuple, orders))) == epochs
    assert [(len(run.batches), run.weights) for run in runs] == [(epochs * steps, runs[0].weights)] * len(runs)


def assert_resumed(resumed, unbroken, step):
    for after, whole in zip(resumed, unbroken, strict=True):
        assert (after.labels, after.batches) == (whole.labels[step:], whole.batches[step:])
        assert after.weights == whole.weights and after.local_loaders == whole.local_loaders == 0


def variants(url, name):
    return next(target["variants"] for target in get_json(url, "/v1/variants") if target["name"] == name)


@pytest.mark.parametrize("name", [IMAGENET, LIGHTNING])
def test_at_most_five_lines_are_written_and_the_script_still_runs_alone(run, name):
    lines = (EXAMPLES / name).read_text().split('"""', 2)[2].splitlines()
    marked = [line for line in lines if line.endswith("  # batchwire")]
    assert 2 <= len(marked) <= 5 and marked == [line for line in lines if "batchwire" in line.lower()]
    (local,) = run(name, None, "", "--epochs", 2)
    assert_whole_epochs([local], 2)
    assert local.local_loaders == 2


@pytest.mark.parametrize("ranks", [2, None])
def test_the_imagenet_trainer_resumes_exactly(run, launcher, url, tmp_path, ranks):
    before = len(variants(url, "make_loaders"))
    unbroken = run(IMAGENET, ranks, url, "--epochs", 3)
    assert_whole_epochs(unbroken, 3)
    assert f"of {SIZE}\n" in launcher.output and "Warning" not in launcher.output
    run(IMAGENET, ranks, url, "--epochs", 1, "--output", tmp_path / "saved.pt")
    resumed = run(IMAGENET, ranks, url, "--epochs", 3, "--resume", tmp_path / "saved.pt")
    assert_resumed(resumed, unbroken, SIZE // 3 // (ranks or 1))
    assert len(variants(url, "make_loaders")) == before + 1


def test_ranks_that_ask_for_different_builds_are_warned(launcher, url, photos):
    (warning,) = (one for rank in launcher.run("agreement", 2, url, photos) for one in rank)
    assert warning.startswith("Another rank has called make_loaders with other values")


def test_the_data_module_resumes_exactly_in_mid_epoch(run, url, tmp_path):
    unbroken = run(LIGHTNING, 2, url, "--epochs", 3, "--output", tmp_path, "--save-every", 5)
    assert_whole_epochs(unbroken, 3)
    assert_resumed(run(LIGHTNING, 2, url, "--epochs", 3, "--resume", tmp_path / "step=5.ckpt"), unbroken, 5)
    assert variants(url, "Photos") == []
