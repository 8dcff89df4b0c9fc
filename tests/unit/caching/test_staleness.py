"""What starts a cache afresh, and what keeps it. No change here shows in the samples that start-up tries."""

import ctypes
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from batchwire_server import Pipeline
from batchwire_server.caching.identity import Identity, digest_of
from batchwire_server.config.targets import parse_targets
from batchwire_server.sources.python import pinning
from batchwire_server.worker.targets import load_targets
from tests.support.apps.inspected import Made
from tests.support.caching import Worker

SIZE, UNTRIED = 16, 5

APP = """
import functools, os, re
from batchwire_server import Pipeline
import cached_helpers

LIMIT = 100

class Base:
    offset = 200

class Data(Base):
    def __init__(self, last, scale):
        self.last, self.scale, self.names = last, functools.partial(max, scale), {"a", "b"}
        self.augment = None
        self.pattern, self.rows = re.compile("a+"), [(name, 300) for name in "abc" * 50]

    def __len__(self):
        return 16

    def __getitem__(self, index, most=400):
        if index != 5:
            return index
        from cached_late import late
        return LIMIT + cached_helpers.used() + late() + int(os.environ.get("CACHED_SHIFT", 0))

def augment(sample):
    return sample + cached_helpers.unused() + 500

def build(last=600, strength=1):
    return Pipeline(Data(last, 700), transform=lambda sample: augment(sample) * strength, cache=True)
"""
FILES = {
    "cached_app": APP,
    "cached_helpers": "def used():\n    return 800\n\ndef unused():\n    return 900\n",
    "cached_late": "import functools\n\n@functools.cache\ndef late():\n    return 1000\n",
}


@pytest.fixture
def place_of(tmp_path, monkeypatch):
    """The cache's folder, with one text of the code replaced by another."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", [*sys.argv])
    monkeypatch.setattr(sys, "meta_path", [one for one in sys.meta_path if one is not pinning._Finder])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def place_of(old="", new="", params=None):
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        targets, _ = parse_targets([f"{tmp_path}/cached_app.py:build"], {})
        try:
            return load_targets(targets, tmp_path / "cache", None, params)["build"].dataset.sample_cache[0].store.path
        finally:
            for name in FILES:
                sys.modules.pop(name, None)

    return place_of


def test_an_edit_to_anything_that_the_dataset_can_use_starts_afresh(place_of, monkeypatch):
    edits = [(f" {number}\n", " 1\n") for number in (100, 200, 800, 1000)]
    edits += [("300", "1"), ("400", "1"), ("700", "1"), ('"a+"', '"b+"'), ('"b"}', '"c"}'), ("LIMIT +", "LIMIT -")]

    places = [place_of(), *(place_of(*edit) for edit in edits), place_of(params={"last": 1})]
    monkeypatch.setenv("CACHED_SHIFT", "1")

    assert len({*places, place_of()}) == len(places) + 1


def test_an_edit_to_the_transform_or_a_comment_keeps_it(place_of):
    edits = [("500", "1"), ("900", "1"), ("class Base", "# A comment.\n\nclass Base")]

    assert {*(place_of(*edit) for edit in edits), place_of(params={"strength": 2})} == {place_of()}


def read_in_c(path):
    libc, byte = ctypes.CDLL(None), ctypes.create_string_buffer(1)
    libc.read(descriptor := libc.open(os.fsencode(path), os.O_RDONLY), byte, 1)
    os.close(descriptor)
    return byte.raw[0]


class Files:
    def __init__(self, root, read):
        self.root, self.read = root, read

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        with open(f"{self.root}/loads-{os.getpid()}.csv", "a") as log:
            log.write(f"{index}\n")
        return self.read(self, index)


def in_python(self, index):
    return Path(self.root, f"{index}.bin").read_bytes()[0]


def in_c(self, index):
    return read_in_c(f"{self.root}/{index}.bin")


def in_both(self, index):
    return Path(self.root, f"mask-{index}.bin").read_bytes()[0] + in_c(self, index)


def read_once(self, index):
    if not hasattr(self, "table"):
        self.table = Path(self.root, "all.txt").read_bytes()
    return self.table[index]


def mapped(root):
    values = np.memmap(root / "all.txt", np.uint8, "r")
    return Files(root, lambda _, index: int(values[index]))


def remembered(root):
    (table := functools.lru_cache(lambda: Path(root, "all.txt").read_bytes()))()
    return Files(root, lambda _, index: table()[index])


def among_many_texts(root):
    ids = list(map(str, range(2000)))
    return Files(root.name, lambda self, index: in_c(self, ids[index]))


def in_an_arrow_column(root):
    """As pandas keeps its texts."""
    paths = pa.chunked_array([[f"{root}/{index}.bin" for index in range(SIZE)]])
    return Made(SIZE, lambda index: read_in_c(paths[index].as_py()))


def tiled(root):
    return Made(3 * SIZE, lambda index: in_both(Files(root, None), index % SIZE))


MAKERS = [mapped, remembered, among_many_texts, in_an_arrow_column, tiled]


def write(root, value, names=(f"{UNTRIED}.bin", "all.txt")):
    """With the same sizes and times of change, as a copy that preserves them would leave."""
    time.sleep(0.02)  # The clock of files has ticks.
    for name in names:
        with (root / name).open("r+b") as file:
            os.pwrite(file.fileno(), bytes([value]), UNTRIED if name == "all.txt" else 0)
        os.utime(root / name, (0, 0))


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "data").mkdir()
    for index in range(SIZE):
        (root / f"{index}.bin").write_bytes(bytes([index]))
    (root / "all.txt").write_bytes(bytes(range(SIZE)))
    write(root, UNTRIED)
    return root


@pytest.mark.parametrize("read", [in_python, in_c, in_both, read_once, *MAKERS])
def test_a_restart_keeps_the_cache_until_a_file_changes(root, tmp_path, monkeypatch, read):
    def start(cache=True):
        dataset = read(root) if read in MAKERS else Files(root, read)
        return Worker(Pipeline(dataset, cache=cache), tmp_path / "cache")

    monkeypatch.chdir(tmp_path)
    for index in range(SIZE * (read in (in_both, tiled))):
        (root / f"mask-{index}.bin").write_bytes(b"\1")
    before = start().epoch()
    (root / "notes.md").write_text("No sample reads this.")
    assert (store := start().store).held()[0] == store.size

    write(root, 99, ["all.txt" if read in (read_once, mapped, remembered) else f"{UNTRIED}.bin"])

    assert before != start().epoch() == start(cache=False).epoch()


def test_a_file_that_python_opens_is_followed_while_the_server_runs_and_costs_only_its_sample(root, tmp_path):
    worker = Worker(Pipeline(Files(root, in_python), cache=True), tmp_path / "cache")
    before = worker.epoch()
    (log := root / f"loads-{os.getpid()}.csv").unlink()

    write(root, 99)
    after = worker.epoch()

    assert log.read_text() == f"{UNTRIED}\n"
    assert before != after == Worker(Pipeline(Files(root, in_python)), tmp_path).epoch()
    assert Worker(Pipeline(Files(root, in_python), cache=True), tmp_path / "cache").store.held()[0] == SIZE


@pytest.mark.parametrize("exists", [os.path.exists, os.path.isfile, Path.exists])
def test_a_file_that_a_sample_looked_for_is_followed_when_it_appears(root, tmp_path, exists):
    def label(index):
        return len(path.read_text()) if exists(path := root / f"{index}.txt") else 0

    worker = Worker(Pipeline(Made(SIZE, label), cache=True), tmp_path / "cache")
    before = worker.epoch()

    (root / f"{UNTRIED}.txt").write_text("cat")

    assert before != worker.epoch() == Worker(Pipeline(Made(SIZE, label)), tmp_path).epoch()


def test_labels_in_shared_memory_count():
    with multiprocessing.get_context("fork").Manager() as manager:
        for share in (functools.partial(multiprocessing.Array, "i"), manager.list):
            assert digest_of(share([1, 2])) == digest_of(share([1, 2])) != digest_of(share([1, 3]))


def test_the_full_stop_of_a_vocabulary_names_no_folder():
    assert "." in Identity().add({"root": ".", "split": "train"}).texts
    assert "." not in Identity().add({letter: at for at, letter in enumerate("abcdefghij .,")}).texts


def test_a_temporary_file_of_a_load_is_no_data(tmp_path):
    def converted(index):
        with tempfile.TemporaryDirectory() as folder:
            os.mknod(path := f"{folder}/frame.bin")  # As a command would make it, out of Python's sight.
            return index + len(Path(path).read_bytes())

    (worker := Worker(Pipeline(Made(SIZE, converted), cache=True), tmp_path)).epoch()
    size = (records := worker.store.path / "records").stat().st_size
    Worker(Pipeline(Made(SIZE, converted), cache=True), tmp_path).epoch()

    assert list(tmp_path.glob("samples/*/records")) == [records] and records.stat().st_size == size
