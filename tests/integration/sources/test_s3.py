"""Everything that needs a real S3 server, which starts once for this file."""

import gzip
import io
import json
import multiprocessing
import os
import pickle
import random
import re
import runpy
import shlex
import subprocess
import sys
import threading
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwire import RemoteLoader
from batchwire.errors import DataError, SettingsError
from batchwire_server.caching.folder import trim
from batchwire_server.sources.storage.listing import list_files
from batchwire_server.sources.storage.stores import base
from batchwire_server.sources.storage.stores.s3 import disconnect
from tests.support import ROOT, Server, assert_same, get_json, s3

pytestmark = pytest.mark.skipif(not s3.weed(), reason=s3.MISSING)

BYTES = random.Random(0).randbytes(12 * 2**20)


@pytest.fixture(scope="module")
def store():
    pytest.importorskip("s3fs")
    with s3.s3_server() as running:
        yield running


@pytest.fixture(scope="module")
def _proxy(store):
    with s3.FaultyProxy(store.port) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in store.environment(proxy.url).items():
            patch.setenv(name, value)
        yield proxy
        disconnect()


@pytest.fixture(autouse=True)
def proxy(_proxy):
    _proxy.reset()
    yield _proxy
    _proxy.reset()  # The module's fixtures start before this one, and a server would sit out any faults that are left.


@pytest.fixture
def reconnect():
    """For a test that changes what a client reads as it starts."""
    disconnect()
    yield
    disconnect()


@pytest.fixture(scope="module")
def large(store, _proxy):
    return list_files(store.put("large.bin", BYTES))[0]


def names(source):
    return [file.name for file in list_files(source)]


def test_a_listing_is_one_request_and_follows_the_rules_of_a_disk(store, proxy, tmp_path):
    keys = ["part-10.csv", "part-2.csv", "_SUCCESS", ".part-2.csv.crc", "README.md", "year=2024/a b+c.csv", "[x]/1.csv"]
    for key in keys:
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).write_text(key)
    url = store.upload(tmp_path, "listed")

    files = list_files(f"{url}/*.csv")

    assert len(proxy.requests) == 1
    assert [(file.url, file.size) for file in files] == [(f"{url}/part-2.csv", 10), (f"{url}/part-10.csv", 11)]
    for tail in [
        "",
        "/",
        "/*",
        "/**",
        "/**/*.csv",
        "/part-?.csv",
        "/part-[0-2]*",
        "/*=*/*",
        "/[x]/*.csv",
        "/[x]/1.csv",
    ]:
        assert names(url + tail) == names(f"{tmp_path}{tail}"), tail
    assert list_files(f"{url}/year=2024")[0].read(0, 99) == b"year=2024/a b+c.csv"


def test_a_long_listing_goes_on_from_the_page_that_failed(store, proxy, monkeypatch, reconnect):
    for number in range(12):
        store.put(f"many/{number}.txt", b"")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"s3_additional_kwargs": {"MaxKeys": 5}})
    proxy.reset([None, 503, "cut"])

    assert names("s3://data/many/*.txt") == [f"{number}.txt" for number in range(12)]
    assert len(proxy.requests) == 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("s3://data/nothing/*.csv", r"No file matches 's3://data/nothing/\*.csv'"),
        ("s3://data/nothing.csv", "There is no file 's3://data/nothing.csv'"),
        ("s3://nowhere/*.csv", "Cannot list s3://nowhere/: there is no such bucket"),
        ("s3://*/a.csv", "names no single bucket"),
    ],
)
def test_a_source_that_is_not_there_is_named(source, message):
    with pytest.raises((SettingsError, DataError), match=message):
        list_files(source)


def test_a_read_outlasts_cuts_stalls_and_throttling_and_fetches_no_byte_twice(large, proxy, monkeypatch, reconnect):
    monkeypatch.setattr(base, "STALL_SECONDS", 1)
    proxy.reset([503, "cut", "drop", "stall", 500, 429, "cut"])

    assert large.read(1000, 9_000_000) == BYTES[1000:9_000_000]
    assert not proxy.faults
    assert proxy.fetched < 1.1 * 9_000_000


def test_a_store_that_stays_away_is_an_error(large, proxy, monkeypatch):
    monkeypatch.setattr(base, "PATIENCE_SECONDS", 0.5)
    proxy.reset([503] * 100)

    with pytest.raises(DataError, match=r"Cannot read s3://data/large\.bin: the store answered 503 SlowDown, after"):
        large.read(0, 10)


def test_an_open_file_fetches_little_more_than_is_read(large, proxy):
    with large.open() as file:
        assert file.read(10) == BYTES[:10]
        file.seek(-10, io.SEEK_END)
        assert file.read() == BYTES[-10:]
    assert proxy.fetched < 100_000
    proxy.reset()

    with large.open() as file:
        assert b"".join(iter(lambda: file.read(10_000), b"")) == BYTES

    assert proxy.fetched == len(BYTES)
    assert len(proxy.requests) <= 10


@pytest.mark.parametrize("replacement", [b"other bytes", b"few", b"many more bytes than before", None])
def test_a_file_that_changed_or_vanished_is_an_error(store, replacement):
    (file,) = list_files(store.put("changing.txt", b"first bytes"))
    store.put("changing.txt", replacement) if replacement else store.delete("changing.txt")

    with pytest.raises(DataError, match=r"changing\.txt: it has (changed|been removed) since it was listed"):
        file.read(5, 11)


def test_a_file_uploaded_in_parts_has_one_version_in_listings_and_reads(store):
    target = {"Bucket": s3.BUCKET, "Key": "parts/large.bin"}
    target["UploadId"] = store.client.create_multipart_upload(**target)["UploadId"]
    parts = [
        {"PartNumber": number, "ETag": store.client.upload_part(**target, PartNumber=number, Body=body)["ETag"]}
        for number, body in enumerate([BYTES[: 6 * 2**20], BYTES[6 * 2**20 :]], 1)
    ]
    store.client.complete_multipart_upload(**target, MultipartUpload={"Parts": parts})

    assert list_files("s3://data/parts/*")[0].read(6_000_000, 7_000_000) == BYTES[6_000_000:7_000_000]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")  # Of the proxy's threads.
def test_threads_forks_and_pickles_read_what_was_listed_before(large):
    def read_in_threads(file):
        with ThreadPoolExecutor(4) as pool:
            assert b"".join(pool.map(lambda at: file.read(at, at + 1000), range(0, 16_000, 1000))) == BYTES[:16_000]

    read_in_threads(large)
    child = multiprocessing.get_context("fork").Process(target=read_in_threads, args=[large])
    child.start()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("batchwire-s3")]
    read_in_threads(pickle.loads(pickle.dumps(large)))
    child.join()

    assert child.exitcode == 0


def test_no_error_holds_a_key_that_the_store_quotes(large, proxy, monkeypatch, reconnect):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a-session-token")
    proxy.reset([403])

    with pytest.raises(DataError, match=r"403 SignatureDoesNotMatch\. Check the credentials") as raised:
        large.read(0, 10)

    text = "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None
    assert not [secret for secret in (s3.KEY, s3.SECRET, "a-session-" + "token") if secret in text]
    assert len(proxy.requests) == 1


def test_wrong_keys_are_refused_by_the_store_at_once(proxy, monkeypatch, reconnect):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")

    with pytest.raises(DataError, match=r"Cannot list s3://data/: the store answered 403 \w+\. Check the credentials"):
        list_files("s3://data/*.csv")
    assert len(proxy.requests) == 1


def test_a_file_in_an_archive_in_a_bucket_is_read(store):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr("inner/a.csv", "text\nhello\n")
    url = store.put("archive.zip", archive.getvalue())

    (file,) = list_files(f"zip://inner/*.csv::{url}")

    assert (file.url, file.name, file.read(5, 10)) == (f"zip://inner/a.csv::{url}", "a.csv", b"hello")


def parquet(shard, word="word"):
    """A shard of 0.8 MB whose `text` is a third of it. Another word of four letters gives one of the same size."""
    draw = random.Random(shard)
    texts = [f"{word} {shard} {row} " + draw.randbytes(draw.randrange(20, 300)).hex() for row in range(800)]
    table = pa.table({"text": texts, "unused": [draw.randbytes(640) for _ in texts]})
    pq.write_table(table, file := io.BytesIO(), row_group_size=200, compression="none")
    return file.getvalue()


def json_lines(shard):
    draw = random.Random(shard)
    return "".join(
        json.dumps({"text": draw.randbytes(draw.randrange(20, 300)).hex()}) + "\n" for _ in range(1200)
    ).encode()


def run_script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "docs/examples" / name), run_name="__main__")


@pytest.fixture(scope="module")
def corpus(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for shard in range(6):
        (folder / f"part-{shard}.parquet").write_bytes(parquet(shard))
        (folder / f"part-{shard}.jsonl.gz").write_bytes(gzip.compress(json_lines(shard), 1))
        (folder / f"part-{shard}.jsonl").write_bytes(json_lines(shard))
        store.put(f"replaced/part-{shard}.parquet", parquet(shard))
    store.upload(folder, "web")
    return folder


@pytest.fixture(scope="module")
def server(store, _proxy, corpus):
    """It has the datasets of a TOML file, and those of the example's own command."""
    upload = [sys.executable, ROOT / "docs/examples/upload_shards.py", "s3://corpus/python"]
    subprocess.run(upload, env=os.environ | store.environment(), check=True)
    streamed = {"replaced": "s3://data/replaced/*.parquet", "local": f"{corpus}/*.parquet"}
    streamed |= {ending: f"s3://data/web/*.{ending}" for ending in ("parquet", "jsonl", "gz")}
    options = 'stream = true\ntext = ["text"]\npack = 512\non_error = "skip"\nshuffle_mb = 2'
    tables = [f'[datasets.{name}]\nsource = "{source}"\n{options}\n' for name, source in streamed.items()]
    tables.append('[datasets.converted]\nsource = "s3://data/web/part-0.parquet"\ntext = ["text"]\n')
    tables.append('[datasets.photos]\nsource = "s3://data/photos"\n')
    for shade, name in enumerate(["cat/1.png", "dog/2.png"]):
        Image.new("RGB", (2, 2), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
        store.put(f"photos/{name}", file.getvalue())
    (toml := corpus / "batchwire.toml").write_text("\n".join(tables))
    command = re.search(r"batchwire serve (.*)", (ROOT / "docs/examples/stream_from_s3.py").read_text())[1]
    short_stalls = {"FSSPEC_S3": json.dumps({"config_kwargs": {"read_timeout": 2}})}
    arguments = [toml, *shlex.split(command), "--workers", 2, "--log-level", "debug", "--cache-mb", 0]
    with Server(*arguments, env=short_stalls) as running:
        yield running


def epoch(server, name, seed):
    with RemoteLoader(server.url, name, batch_size=64, shuffle=True, seed=seed) as loader:
        return list(loader)


def test_a_stream_through_a_faulty_network_gives_the_batches_of_local_files(server, proxy):
    proxy.reset(["cut", None, 503, "stall", None, "drop", 503, None, "cut", 500])

    assert_same(epoch(server, "parquet", seed=1), epoch(server, "local", seed=1))
    assert not proxy.faults


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "gz"])
def test_an_epoch_fetches_little_more_than_it_needs(server, proxy, corpus, ending):
    def needed(path):
        if ending != "parquet":
            return path.stat().st_size
        footer = pq.read_metadata(path)
        return sum(footer.row_group(at).column(0).total_compressed_size for at in range(footer.num_row_groups))

    proxy.reset()
    epoch(server, ending, seed=2)

    assert 0.5 < proxy.fetched / sum(map(needed, corpus.glob(f"*.{ending}"))) <= 1.1


def test_a_shard_replaced_in_an_epoch_is_an_error_even_when_bad_samples_are_skipped(server, store):
    with RemoteLoader(server.url, "replaced", batch_size=64) as loader:
        next(batches := iter(loader))
        store.put("replaced/part-5.parquet", parquet(5, "ward"))

        with pytest.raises(DataError, match=r"s3://data/replaced/part-5\.parquet: it has changed since it was listed"):
            # What was read ahead before the change is still served, so the error may wait for the next epoch.
            for batch in chain(batches, loader):
                assert b"ward" not in bytes(batch["input_ids"].flatten().tolist())


def test_no_key_reaches_the_log_the_api_a_state_or_a_trainers_error(server, proxy):
    with RemoteLoader(server.url, "converted", batch_size=4) as table, RemoteLoader(server.url, "gz") as stream:
        assert len(table.dataset) == 800
        next(iter(stream))
        said = [table.state_dict(), stream.state_dict()]
        said += [get_json(server.url, f"/v1/{route}") for route in ("datasets", "datasets/gz", "sessions")]
    proxy.reset([403] * 1000)
    with pytest.raises(DataError, match="403 SignatureDoesNotMatch") as raised:
        epoch(server, "jsonl", seed=3)

    text = repr(said) + str(raised.value) + server.output
    assert s3.KEY not in text and s3.SECRET not in text
    assert "more than --cache-mb 0" in server.output


def test_fetched_images_outlast_another_servers_bound(server):
    trim(Path(os.environ["XDG_CACHE_HOME"], "batchwire"), 0)

    with RemoteLoader(server.url, "photos", batch_size=2) as loader:
        (batch,) = loader
    assert batch["pixel_values"][:, 0, 0, 0].tolist() == batch["labels"].tolist() == [0, 1]


def test_the_example_learns_from_the_store(server, capsys):
    run_script("stream_from_s3.py", server.url)

    losses = [float(loss) for loss in re.findall(r"loss over 20 steps: (.*)", capsys.readouterr().out)]
    assert len(losses) == 3
    assert losses[-1] < min(0.8 * losses[0], 2.8)  # Byte frequencies alone give 3.1.
