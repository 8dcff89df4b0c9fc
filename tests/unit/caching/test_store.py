"""The store of samples: sharing, damage, kills, full disks and the bound."""

import errno
import logging
import os
import random
import resource
import shutil
import signal
import time

import numpy as np
import pytest

from batchwire_server.caching import entry, folder
from batchwire_server.caching.store import SampleStore, file_stamp
from batchwire_server.forking import Forked

SIZE = 200
MB = 2**20


def opened(cache, identity="a", origin=None):
    return SampleStore(cache, name="photos", origin=origin or identity, identity=identity, size=SIZE)


def record(index):
    return random.Random(index).randbytes(10_000 + index)


def fill(store, order=range(SIZE)):
    return [index for index in order if store.get(index) is not None or store.put(index, [record(index)])]


def kept(store):
    """The indices that hit. Each must have its own bytes."""
    found = {index: one for index in range(SIZE) if (one := store.get(index)) is not None}
    assert all(one == record(index) for index, one in found.items())
    return list(found)


def on_disk(cache):
    return sum(path.stat().st_size for path in cache.glob("samples/*/records"))


@pytest.fixture
def bound(tmp_path, monkeypatch):
    return lambda most_mb: monkeypatch.setitem(folder.bounds, tmp_path, most_mb)


class Writer:
    def __init__(self, store):
        self.store = store

    def fill(self, seed):
        return fill(self.store, random.Random(seed).sample(range(SIZE), SIZE))

    def churn(self):
        while True:
            self.store.forget(index := random.randrange(SIZE))
            fill(self.store, [index])

    def fill_up_to(self, size):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        logging.disable()  # The tests' output is a file too.
        return fill(self.store)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(60, dtype=np.uint8).reshape(4, 5, 3),
        np.arange(60, dtype=">f4").reshape(4, 15).T,
        np.zeros((0, 3)),
        np.array(True),
    ],
)
def test_an_array_comes_back_after_a_restart_as_a_read_only_view(tmp_path, array):
    assert opened(tmp_path).put_array(7, array)

    store = opened(tmp_path)
    found = store.get_array(np.int64(7))

    np.testing.assert_array_equal(found, array, strict=True)
    assert not found.flags.writeable and found.ctypes.data == store.get_array(7).ctypes.data
    assert store.get_array(6) is None and opened(tmp_path, "b").get_array(7) is None


def test_a_file_that_changes_is_a_miss_even_with_its_size_and_time_put_back(tmp_path):
    (path := tmp_path / "photo").write_bytes(b"old")
    store, before, stamp = opened(tmp_path), path.stat(), file_stamp(path)
    store.put(0, [b"o", b"ld"], stamp)
    view = store.get(0, stamp)

    time.sleep(0.02)  # The clock of files has ticks.
    path.write_bytes(b"new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert store.get(0, file_stamp(path)) is None
    store.put(0, [b"new"], file_stamp(path))
    assert (store.get(0, file_stamp(path)), view) == (b"new", b"old")


def test_processes_that_fill_it_at_once_write_each_sample_once(tmp_path):
    store = opened(tmp_path)
    writers = [Forked(lambda: Writer(store)) for _ in range(3)]
    for seed, writer in enumerate(writers):
        writer.call("fill", seed)
    for writer in writers:
        assert writer.answer(60)
        writer.close()

    assert len(kept(store)) == SIZE
    assert on_disk(tmp_path) < store.held()[1] + SIZE * 100
    assert "holds 200 of 200 samples, in 1.9 MB" in store.summary()


def test_a_writer_may_be_killed_at_any_moment(tmp_path):
    store = opened(tmp_path)
    for pause in range(10):
        writer = Forked(lambda: Writer(store))
        writer.call("churn")
        time.sleep(0.01 + pause / 1000)
        writer.close()
        kept(store)

    assert fill(store) == kept(store) == list(range(SIZE))


@pytest.mark.parametrize("seed", range(12))
def test_what_a_power_cut_leaves_is_a_miss_and_is_filled_again(tmp_path, seed):
    fill(opened(tmp_path))
    rng, path = random.Random(seed), next(tmp_path.glob("samples/*/records"))
    with path.open("r+b") as file:
        for start in [rng.randrange(6400), *rng.sample(range(on_disk(tmp_path)), 10)]:
            file.seek(start)
            file.write(rng.choice([bytes(512), rng.randbytes(rng.randrange(1, 100))]))
        file.truncate(rng.choice([on_disk(tmp_path), rng.randrange(on_disk(tmp_path)), rng.randrange(6400)]))
    path.with_name(folder.MARKER).write_bytes(rng.choice([b"", bytes(32)]))

    store = opened(tmp_path)

    assert len(kept(store)) < SIZE
    assert fill(store) == kept(store) == list(range(SIZE))


def test_a_write_that_fails_halfway_keeps_what_came_before(tmp_path):
    store = opened(tmp_path)
    writer = Forked(lambda: Writer(store))
    writer.call("fill_up_to", 105_000)

    assert writer.answer(60) == kept(store) == list(range(9))
    writer.close()
    assert on_disk(tmp_path) < 100_000


def test_it_leaves_some_of_the_disk_free_and_first_removes_unused_samples(tmp_path, monkeypatch, caplog):
    fill(opened(tmp_path, "unused"))
    usage = shutil.disk_usage(tmp_path)._replace(total=20 * MB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(2.5 * MB) - on_disk(tmp_path)))

    assert 140 < len(fill(opened(tmp_path))) < 160
    assert "since the disk is nearly full" in caplog.text


def test_a_folder_that_cannot_be_made_is_a_warning(tmp_path, caplog):
    (tmp_path / "samples").write_text("")

    assert fill(opened(tmp_path)) == []
    assert caplog.text.count("no samples are cached") == 1 and str(errno.ENOTDIR) in caplog.text


def test_a_stopped_writer_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(entry, "_LOCK_SECONDS", 0.01)
    fill(store := opened(tmp_path), [0])

    with entry.open_file(store.path / "records") as file, entry.locked(file):
        assert fill(store) == [0]


def test_a_bound_smaller_than_the_data_keeps_the_first_and_does_not_churn(tmp_path, bound, caplog):
    bound(1)
    first = fill(opened(tmp_path))
    before = next(tmp_path.glob("samples/*/records")).read_bytes()

    assert sorted(fill(opened(tmp_path), range(SIZE)[::-1])) == first == list(range(103))
    assert next(tmp_path.glob("samples/*/records")).read_bytes() == before
    assert "holds 103 of 200 samples" in caplog.text and "--cache-mb is 1" in caplog.text

    bound(0.5)
    assert kept(opened(tmp_path)) == list(range(51))
    assert on_disk(tmp_path) <= MB / 2


def test_stores_share_the_bound_and_only_unused_ones_make_room(tmp_path, bound):
    bound(3)
    fill(opened(tmp_path, "unused"))
    used, other = opened(tmp_path, "used"), opened(tmp_path, "other")

    assert len(fill(used)) == SIZE and 80 < len(fill(other)) < 120
    folder.trim(tmp_path, 0)

    assert len(kept(used)) == SIZE and on_disk(tmp_path) <= 3 * MB
    assert set(tmp_path.glob("samples/of-*")) == {used.path, other.path}


def test_a_new_identity_replaces_the_old_once_nobody_uses_or_wants_it(tmp_path):
    path = (old := opened(tmp_path, "old", "train")).path
    opened(tmp_path, "old", "variant")
    del old
    opened(tmp_path, "new", "train")
    assert path.exists()

    old = opened(tmp_path, "old", "variant")
    new = opened(tmp_path, "new", "variant")
    assert path.exists()

    del old
    fill(new)
    assert not path.exists()


def test_the_space_of_replaced_records_comes_back_at_the_next_start(tmp_path, bound):
    bound(1)
    fill(store := opened(tmp_path))
    assert all(store.get(index, b"changed") is None for index in range(SIZE))
    del store

    assert len(fill(opened(tmp_path))) == 103
