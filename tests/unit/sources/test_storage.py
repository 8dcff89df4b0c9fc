"""Listing and reading files on a disk, a web server and fsspec's own stores. tests/integration has those of S3."""

import logging
import os
import random
import shutil
import sys
import threading
import traceback

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from batchwire.errors import BatchwireError, DataError, SettingsError
from batchwire_server.sources.storage.listing import list_files
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.sources.storage.stores import base
from batchwire_server.sources.storage.urls import shown
from tests.support import web
from tests.support.s3 import FaultyProxy

TREE = ["part-10.csv", "part-2.csv", "_SUCCESS", ".hidden.csv", "README.md", "a=1/x y.csv", ".git/b.csv", "[x]/1.csv"]


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def names(source):
    return [file.name for file in list_files(source)]


@pytest.fixture
def site(tmp_path):
    with web.web_server(tmp_path) as server:
        yield server


@pytest.fixture(params=["disk", "file", "memory", "http"])
def place(request, tmp_path):
    """A function that gives the URL under which a store has what `tmp_path` holds now."""

    def in_memory():
        memory = fsspec.filesystem("memory")
        if memory.exists(str(tmp_path)):
            memory.rm(str(tmp_path), recursive=True)
        memory.pipe({str(path): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()})
        return f"memory:/{tmp_path}"

    if request.param == "http":
        url = request.getfixturevalue("site").with_password
        return lambda: url
    return {"disk": lambda: str(tmp_path), "file": lambda: f"file://{tmp_path}", "memory": in_memory}[request.param]


def test_every_store_lists_by_the_same_rules(place, tmp_path):
    write(tmp_path, *TREE)
    url = place()
    expected = {
        "": ["part-2.csv", "part-10.csv"],
        "/*": ["README.md", "part-2.csv", "part-10.csv"],
        "/**/*.csv": ["[x]/1.csv", "a=1/x y.csv", "part-2.csv", "part-10.csv"],
        "/part-[!1]*": ["part-2.csv"],
        "/a=1": ["x y.csv"],
        "/[x]/1.csv": ["1.csv"],
        "/[x]/*.csv": ["1.csv"],
        "/.h*": [".hidden.csv"],
    }

    assert {tail: names(url + tail) for tail in expected} == expected
    for file in list_files(f"{url}/**/*.csv"):
        assert (file.size, file.read(0, 99), file.read(2, 4)) == (
            len(file.name),
            file.name.encode(),
            file.name[2:4].encode(),
        )
        assert file.url == f"{shown(url).removeprefix('file://')}/{file.name}"
    with pytest.raises(SettingsError, match="No file matches"):
        list_files(f"{url}/*.parquet")


@pytest.mark.parametrize("replacement", ["other", "longer than it was", "x", None])
def test_a_file_that_changed_or_vanished_is_an_error(place, tmp_path, replacement):
    write(tmp_path, "a.txt", "b.txt")
    os.utime(tmp_path / "a.txt", (0, 0))
    (file,) = list_files(f"{place()}/a.txt")
    (tmp_path / "a.txt").write_text(replacement) if replacement else (tmp_path / "a.txt").unlink()
    place()

    with pytest.raises(DataError, match=r"a\.txt: it has (changed|been removed) since it was listed"):
        file.read(2, 5)
    with pytest.raises(DataError, match="since it was listed"), file.open() as opened:
        opened.read(1)


def test_names_stay_when_the_data_moves_and_when_files_or_sources_are_added(tmp_path):
    write(tmp_path / "old", "en/1.txt", "de/1.txt", "de/2.txt")
    before = names([f"{tmp_path}/old/en/*", f"{tmp_path}/old/de"])
    write(moved := shutil.move(tmp_path / "old", tmp_path / "new"), "en/2.txt", "other/fr/1.txt")

    after = list_files([f"{moved}/en/*", f"{moved}/de", f"{moved}/other/fr/1.txt"])

    assert before == ["1.txt", "../de/1.txt", "../de/2.txt"]
    assert [file.read(0, 99) for file in after if file.name in before] == [b"en/1.txt", b"de/1.txt", b"de/2.txt"]
    assert len({file.name for file in after}) == 5


def test_a_file_named_twice_and_a_folder_of_splits_are_refused(tmp_path):
    write(tmp_path, "train.txt", "test.txt")

    with pytest.raises(SettingsError, match=r"train\.txt is named twice"):
        list_files([f"{tmp_path}/*.txt", f"{tmp_path}/train.txt"])
    with pytest.raises(SettingsError, match="do not look like shards of one dataset"):
        list_files(str(tmp_path))


class Remote(base.Store):
    """Bytes in memory, which an open file takes for remote ones."""

    data = random.Random(0).randbytes(10 * 2**20)
    url = stat = entries = None

    def fetch(self, entry, start, stop, sink):
        sink(self.data[start:stop])


@given(
    st.lists(
        st.tuples(st.none() | st.integers(0, 11 * 2**20), st.sampled_from([1, 999, 70_000, 2**21, -1])), max_size=8
    )
)
def test_an_open_file_gives_the_bytes_of_any_seeks_and_reads(moves):
    with StoredFile("url", "name", len(Remote.data), store=Remote("")).open() as file:
        for place, size in moves:
            at = file.tell() if place is None else file.seek(place)
            assert file.read(size) == Remote.data[at : None if size < 0 else at + size]
    assert not [thread for thread in threading.enumerate() if "read-ahead" in thread.name]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_read_from_the_web_outlasts_faults(site, tmp_path, monkeypatch, caplog, has_ranges):
    (tmp_path / "a.bin").write_bytes(data := Remote.data[:500_000])
    site.has_ranges = has_ranges
    monkeypatch.setattr(base, "STALL_SECONDS", 0.3)
    with FaultyProxy(site.server_port) as proxy:
        proxy.reset([503, None, "cut", "drop", "stall", 429])
        (file,) = list_files(f"{proxy.url}/a.bin?sig={web.SIGNATURE}")

        assert file.read(100, 400_000) == data[100:400_000]
        assert not proxy.faults


class Flaky(MemoryFileSystem):
    protocol = "flaky"
    faults = ()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2].removeprefix("flaky://").partition("?")[0])

    def cat_file(self, *arguments, **options):
        if isinstance(fault := next(iter(self.faults), None), Exception):
            raise fault
        if fault:
            fault.wait()
        return super().cat_file(*arguments, **options)


def test_a_plug_in_that_fails_or_hangs_is_tried_again(monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    Flaky().pipe("/retried/a.txt", b"hello")
    (file,) = list_files("flaky://retried/*.txt")
    monkeypatch.setattr(base, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(Flaky, "faults", iter([ConnectionResetError(), released := threading.Event()]))

    assert file.read(1, 4) == b"ell"
    released.set()


def test_a_missing_plug_in_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    for module in ("s3fs", "gcsfs"):
        monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(SettingsError, match=r"s3:// needs a plug-in .* pip install 'batchwire\[s3\]'"):
        list_files("s3://bucket/*.csv")
    with pytest.raises(SettingsError, match=r"gs:// needs a plug-in .*gcsfs"):
        list_files("simplecache::gs://bucket/*.csv")
    with pytest.raises(SettingsError, match="No installed fsspec plug-in reads s4://"):
        list_files("s4://bucket/*.csv")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("https://user:secret@host:8443/a.csv?sig=secret#x", "https://host:8443/a.csv"),
        ("https://secret@host/a.csv?secret", "https://host/a.csv"),
        ("https://me@mail.example:se@cret@host/a.csv", "https://host/a.csv"),
        ("s3://key:se/cr+et@bucket/year=2024/*.csv", "s3://bucket/year=2024/*.csv"),
        ("s3://key:/secret@bucket/a.csv", "s3://bucket/a.csv"),
        ("s3://key:7/secret@bucket/a.csv", "s3://bucket/a.csv"),
        ("ftp://user:/secret@host/a.csv", "ftp://host/a.csv"),
        ("az://box/a.csv?sv=1&sig=secret", "az://box/a.csv"),
        ("zip://*.csv::ftp://user:secret@host/a.zip", "zip://*.csv::ftp://host/a.zip"),
        ("s3://bucket/year=202?/day=1/part-?.csv", None),
        ("hf://datasets/some/name@main/a.csv", None),
        ("http://[::1]:80/a@b.csv", None),
        ("data/what?a=b.csv", None),
    ],
)
def test_a_url_is_shown_without_its_secrets(source, expected):
    assert shown(source) == (expected or source)


def test_no_secret_reaches_a_file_an_error_or_the_log(site, tmp_path, monkeypatch, caplog):
    write(tmp_path, "a.txt")
    caplog.set_level(logging.INFO)
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    Flaky().pipe("/secret/a.txt", b"hello")
    monkeypatch.setenv("STORE_ACCESS_KEY", key := "key-in-a-" + "variable")
    monkeypatch.setattr(Flaky, "faults", [PermissionError(f"{web.USER} with {web.PASSWORD} or {key} may not")])
    user, query = f"{web.USER}:{web.PASSWORD}@", f"?sig={web.SIGNATURE}"
    files = list_files(f"{site.with_password}/*.txt") + list_files(f"{site.url}/a.txt{query}")
    assert [file.read(0, 9) for file in files] == [b"a.txt"] * 2
    texts = [repr(files), repr([file.store for file in files])]

    for source in [
        f"{site.with_password}/missing.txt{query}",
        f"{site.url}/a.txt?wrong={web.SIGNATURE}",
        f"flaky://{user}secret/a.txt{query}",
        f"s3://{user}bucket/a.txt",
        f"unknown://{user}host/a.txt{query}",
    ]:
        with pytest.raises(BatchwireError) as raised:
            list_files(source)[0].read(0, 1)
        texts += traceback.format_exception(raised.value)

    assert "may not" in "".join(texts)
    assert not [secret for secret in (*web.SECRETS, key) if secret in "".join(texts) + caplog.text]
