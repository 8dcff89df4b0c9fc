"""`shards(files, read)`."""

import contextlib
import gzip
import os
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

from batchwire import DataError, SettingsError
from batchwire_server import shards
from batchwire_server.pipeline.streams.sharded import DamagedShard
from batchwire_server.sources.storage.stored import StoredFile
from tests.support.files import write
from tests.support.shards import records


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    url = str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"
    for name, content in {"2.gz": gzip.compress(b"a\nb"), "3.gz": b"", "10.gz": gzip.compress(b"c")}.items():
        with fsspec.open(f"{url}/{name}", "wb") as file:
            file.write(content)
    return url


@pytest.mark.parametrize(
    "contents",
    [
        lambda file: gzip.decompress(file.read()),
        lambda file: gzip.decompress(b"".join(file)),
        lambda file: gzip.decompress(Path(file).read_bytes()),
    ],
)
def test_read_gets_the_stored_bytes_as_a_file_and_as_a_path(folder, contents):
    dataset = shards(folder, lambda file: [(file.name[-4:], line) for line in contents(file).split()])
    assert list(dataset) == [("2.gz", b"a"), ("2.gz", b"b"), ("0.gz", b"c")]
    assert records(dataset, lambda size: [0, size // 2]) == records(dataset)


def test_a_range_names_files_by_their_numbers(tmp_path):
    for name in ("0/08", "0/09", "0/10", "0/11", "1/09", "1/10"):
        write(tmp_path, name, name)
    assert list(shards(tmp_path / "{0..1}/{09..10}", list)) == [b"0/09", b"0/10", b"1/09", b"1/10"]
    with pytest.raises(SettingsError, match=r"There is no file .*0/12"):
        shards(tmp_path / "0/{10..12}", list)
    with pytest.raises(SettingsError, match="must count up"):
        shards(tmp_path / "0/{10..08}", list)


def test_a_copy_lasts_as_long_as_the_reading(folder):
    paths = list(shards([f"{folder}/2.gz"], lambda file: [os.fspath(file)]))
    assert [(Path(path).name, Path(path).exists()) for path in paths] == [("2.gz", "://" not in folder)]


def test_libraries_can_seek_in_the_file(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(6).reshape(3, 2))
    dataset = shards(tmp_path / "*.npz", lambda file: np.load(file)["x"], shuffle_mb=2)
    assert ([row.tolist() for row in dataset], dataset.window_bytes) == ([[0, 1], [2, 3], [4, 5]], 2**21)


def test_a_row_of_a_tensor_does_not_bring_the_others_along(tmp_path):
    dataset = shards(write(tmp_path, "a", "x"), lambda file: torch.arange(40_000).reshape(20, -1))
    assert max(len(record.data) for record in records(dataset)) < 17_000
    assert torch.equal(torch.cat(list(dataset)), torch.arange(40_000))


def raises(error):
    def read(file):
        yield 1
        raise error

    return read


@pytest.mark.parametrize(
    ("read", "kind", "message"),
    [
        (raises(ValueError("odd")), DamagedShard, r"(?s)Reading .*2\.gz raised.*in read.*ValueError: odd"),
        (lambda file: zipfile.ZipFile(file).namelist(), DamagedShard, "BadZipFile"),
        (lambda file: [file.read().decode()], DamagedShard, r"gzip\.open\(file\)"),
        (lambda file: file.endswith(".gz"), DamagedShard, "read gets an open binary file"),
        (raises(MemoryError()), DataError, "MemoryError"),
        (raises(ConnectionResetError()), DataError, "ConnectionResetError"),
        (lambda file: {"text": "a"}, DataError, "read returned a dict"),
        (lambda file: None, DataError, "read returned a NoneType"),
        (lambda file: [{"rows": (row for row in file)}], DataError, "cannot be pickled"),
    ],
)
def test_only_what_any_worker_would_meet_in_a_file_is_damage(folder, read, kind, message):
    with pytest.raises(DataError, match=message) as caught:
        list(shards(folder, read))
    assert type(caught.value) is kind


@pytest.mark.parametrize("caught", [Exception, ()])
def test_a_failure_to_fetch_gets_through_whatever_read_does_with_it(folder, monkeypatch, caught):
    def read(file):
        with contextlib.suppress(caught):
            yield file.read(1)

    def failing(*_):
        raise away

    dataset, away = shards(folder, read), DataError("the store is away")
    monkeypatch.setattr(StoredFile, "copy", failing)
    with pytest.raises(DataError) as error:
        list(dataset)
    assert error.value is away


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [({"read": "csv"}, "read must be a function"), ({"shuffle_mb": 0}, "above 0"), ({"files": []}, "empty")],
)
def test_wrong_arguments(tmp_path, arguments, advice):
    with pytest.raises(SettingsError, match=advice):
        shards(**{"files": write(tmp_path, "a", "x"), "read": list, **arguments})
