"""URLs as sources that are not streamed, and on the command line."""

import asyncio
import gc
import io
import logging
import os
import shutil

import pytest
from PIL import Image

from batchwire.errors import SettingsError
from batchwire_server.caching.folder import trim
from batchwire_server.config.logs import _JsonFormatter, _PlainFormatter
from batchwire_server.config.server import ServerSettings
from batchwire_server.config.targets import parse_targets
from batchwire_server.pool.admission import Admission
from batchwire_server.sources.storage.fetched import Fetched
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.worker.runner import Runner
from batchwire_server.worker.targets import load_targets
from tests.support import assert_same, web
from tests.support.files import names, texts, write
from tests.support.inline_server import InlineBackend, InlineWorker


@pytest.fixture
def site(tmp_path):
    with web.web_server(tmp_path / "site") as server:
        yield server


@pytest.fixture
def load(tmp_path):
    def loaded(source, **options):
        (pipeline,) = load_targets(parse_targets([str(source)], options)[0], tmp_path / "cache").values()
        return pipeline

    return loaded


def picture(shade, size=4):
    Image.new("RGB", (size, size), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def copies(tmp_path):
    return sorted(path.name for path in tmp_path.glob("cache/fetched/*/files/**/*.*"))


@pytest.mark.parametrize(
    ("argument", "name"),
    [
        ("s3://bucket/web/*.parquet", "web"),
        ("s3://bucket/web/**/*.parquet", "web"),
        ("s3://bucket/year=2024/part-*.jsonl.gz", "part"),
        ("s3://bucket/year=2024/", "year-2024"),
        ("s3://bucket", "bucket"),
        ("s3://bucket/code.py:train", "code"),
        ("https://user:secret@host:8443/my%20data.csv?sig=secret/more.toml", "my-data"),
        ("https://secret@host", "host"),
        (f"https://host/a.csv?sig={'x' * 5000}", "a"),
        ("own=https://host/a.csv?sig=1", "own"),
    ],
    ids=lambda value: value[:50],
)
def test_a_url_is_an_argument_with_a_name_that_holds_no_secret(argument, name):
    targets, _ = parse_targets([argument], {"text": ["body"]})

    assert {key: target.source for key, target in targets.items()} == {name: argument.removeprefix("own=")}


def test_toml_leaves_urls_alone(tmp_path):
    path = write(tmp_path, "a.toml", '[datasets.a]\nsource = "s3://b/x=1//*.csv"\nlabels_from = "https://h/a.txt?b=c"')

    target = parse_targets([str(path)], {})[0]["a"]

    assert (target.source, target.labels_from) == ("s3://b/x=1//*.csv", "https://h/a.txt?b=c")


def test_a_table_is_fetched_once_for_each_version(site, load, tmp_path, monkeypatch):
    for number in (10, 2):
        write(tmp_path, f"site/part-{number}.csv", f"text,label\nrow {number},c{number}\n")
    remote, local = load(site.with_password), load(tmp_path / "site")
    assert (texts(remote), remote.fingerprint) == (["row 2", "row 10"], local.fingerprint)
    assert not copies(tmp_path)

    with monkeypatch.context() as patch:
        patch.delattr("batchwire_server.sources.storage.stored.StoredFile.copy")
        assert texts(load(site.with_password)) == ["row 2", "row 10"]
    write(tmp_path, "site/part-2.csv", "text,label\nrow 3,c2\n")
    assert texts(load(site.with_password)) == ["row 3", "row 10"]
    assert texts(load(f"file://{tmp_path}/site/*.csv")) == ["row 3", "row 10"]


@pytest.mark.parametrize("labels", ["names.txt", "train.csv"])
def test_labels_come_from_a_url(site, load, tmp_path, labels):
    write(tmp_path, "site/names.txt", "a\nb\nc\n")
    write(tmp_path, "site/train.csv", "text,label\nx,a\ny,b\nz,c\n")
    write(tmp_path, "test.csv", "text,label\nx,c\n")

    pipeline = load(tmp_path / "test.csv", labels_from=f"{site.url}/{labels}?sig={web.SIGNATURE}")

    assert (pipeline.label_names, names(pipeline)) == (["a", "b", "c"], ["c"])


def test_an_image_folder_is_the_same_behind_a_url_and_stays_while_it_is_served(site, load, tmp_path):
    for shade, name in enumerate(["cat/1.png", "cat/deep/2.png", "dog/3.png", "dog/.4.png", "__MACOSX/5.png"]):
        write(tmp_path, f"site/train/{name}", picture(shade))
    write(tmp_path, "test/dog/1.png", picture(9))
    url = f"{site.with_password}/train"
    assert load(tmp_path / "test", labels_from=url).labels.tolist() == [1]
    with pytest.raises(SettingsError, match="holds the splits"):
        load(site.with_password)
    assert not copies(tmp_path)

    remote, local = load(url), load(tmp_path / "site/train")
    trim(tmp_path / "cache", 0)

    assert (remote.fingerprint, remote.label_names) == (local.fingerprint, ["cat", "dog"])
    assert_same(list(remote.dataset), list(local.dataset))
    del remote
    gc.collect()
    trim(tmp_path / "cache", 0)
    assert not list(tmp_path.glob("cache/fetched/*"))


@pytest.mark.parametrize("name", ["../../1.png", "/1.png", "cat//1.png"])
def test_a_key_cannot_put_a_copy_outside_the_cache(tmp_path, name):
    with pytest.raises(SettingsError, match="has a name that no file on a disk can have"):
        Fetched("s3://bucket", [StoredFile(f"s3://bucket/{name}", name, 1)], tmp_path)


def test_errors_and_logs_name_the_url_without_its_secrets(site, load, tmp_path, caplog):
    write(tmp_path, "site/bad.jsonl", '{"text": "a"}\n{"text": \n')
    write(tmp_path, "site/sizes/cat/1.png", picture(1))
    write(tmp_path, "site/sizes/cat/2.png", picture(1, size=8))
    bad = f"{site.with_password}/bad.jsonl?sig={web.SIGNATURE}"
    script = write(tmp_path, "failing.py", f"data = int({bad!r})")
    caplog.set_level(logging.INFO)
    said = []

    for source, options, expected in [
        (bad, {}, f"{site.url}/bad.jsonl, line 2"),
        (bad, {"flip": True}, f"{site.url}/bad.jsonl shows no column of images"),
        (bad, {"pack": 1}, f"the options for {site.url}/bad.jsonl"),
        (bad, {"stream": True, "text": ["other"]}, f"{site.url}/bad.jsonl"),
        (f"{site.with_password}/sizes", {}, f"{site.url}/sizes/cat/2.png is 8x8"),
        (f"{site.with_password}/a.toml", {}, "Download the TOML file"),
        (f"{script}:data", {}, "invalid literal"),
    ]:
        with pytest.raises(SettingsError) as raised:
            load(source, **options)
        said.append(str(raised.value))
        assert expected in said[-1]
    load(bad, on_error="skip")
    load(bad, on_error="skip", stream=True)
    record = logging.makeLogRecord({"msg": f"User code failed on '{bad}'."})
    said += [formatter().format(record) for formatter in (_PlainFormatter, _JsonFormatter)]

    assert f"Bad rows skipped: 1. {site.url}/bad.jsonl, line 2" in caplog.text
    assert not [secret for secret in web.SECRETS if secret in "".join(said) + caplog.text]
    assert not [path for path in (tmp_path / "cache").rglob("*") if any(map(path.name.__contains__, web.SECRETS))]


def test_a_worker_that_lists_a_replaced_shard_is_refused_and_one_with_copies_is_not(load, tmp_path, monkeypatch):
    for number in range(3):
        write(tmp_path, f"shards/{number}.txt", "some words\n" * 200)
    monkeypatch.setattr(InlineWorker, "load", None)  # As with spawn and on Ray, where each loads for itself.
    backend = InlineBackend(load(tmp_path / "shards", stream=True), ServerSettings(), probe=True)
    admission = Admission(backend, ["data"], 60)

    def admit(folder):
        backend.runner = Runner({"data": load(folder, stream=True, pack=16)}, ServerSettings())
        asyncio.run(admission.new_worker())

    admit(tmp_path / "shards")
    admit(shutil.copytree(tmp_path / "shards", tmp_path / "copies", copy_function=shutil.copy))
    os.utime(write(tmp_path, "shards/2.txt", "more words\n" * 200), (0, 0))

    with pytest.raises(SettingsError, match="a shard of 'data' has changed since it was listed"):
        admit(tmp_path / "shards")
