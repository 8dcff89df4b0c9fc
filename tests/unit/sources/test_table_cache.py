"""The cache is made once, follows its source, and leaves a process that is safe to fork."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire.errors import SettingsError
from batchwire_server.sources.registry import DatasetConfig, load_source
from batchwire_server.sources.tables import conversion
from batchwire_server.sources.tables.conversion import Conversion
from tests.support.files import batch, load, texts, word_piece, write

CSV = "text,label\nnew york,a\nis big,b\n"


@pytest.fixture
def conversions(monkeypatch):
    runs, run = [], Conversion.run
    monkeypatch.setattr(Conversion, "run", lambda self, writer: runs.append(1) or run(self, writer))
    return runs


def entries(folder):
    return [path for path in (folder / "cache").rglob("*.*") if path.suffix != ".lock"]


def test_many_starts_at_once_convert_once(tmp_path, conversions):
    write(tmp_path, "a.csv", CSV)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: texts(load(tmp_path, "a.csv")), range(4)))
    assert found == [["new york", "is big"]] * 4
    assert texts(load(tmp_path, "a.csv")) == found[0]
    assert len(conversions) == 1


def test_an_edit_of_the_same_size_and_time_replaces_the_entry(tmp_path):
    path = write(tmp_path, "a.csv", CSV)
    before, status = load(tmp_path, "a.csv"), path.stat()
    path.write_text(CSV.replace("big", "old"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = load(tmp_path, "a.csv")
    assert (texts(before)[1], texts(after)[1]) == ("is big", "is old")
    assert before.fingerprint != after.fingerprint
    assert len(entries(tmp_path)) == 1


def test_a_changed_tokenizer_is_noticed(tmp_path):
    folder = word_piece(tmp_path)
    assert batch(load(tmp_path, "a.csv", CSV, tokenizer=folder))["input_ids"][1] == [1, 7, 8, 2]
    path = Path(folder, "tokenizer.json")
    path.write_text(path.read_text().replace('"big"', '"small"'))
    assert batch(load(tmp_path, "a.csv", tokenizer=folder))["input_ids"][1] == [1, 7, 0, 2]


def test_the_cache_may_be_deleted_while_in_use(tmp_path):
    pipeline = load(tmp_path, "a.csv", CSV)
    shutil.rmtree(tmp_path / "cache")
    assert texts(pipeline) == texts(load(tmp_path, "a.csv")) == ["new york", "is big"]


@pytest.mark.parametrize("kept", [0, 200])
def test_a_cut_entry_is_made_again(tmp_path, kept):
    load(tmp_path, "a.csv", CSV)
    os.truncate(entries(tmp_path)[0], kept)
    assert texts(load(tmp_path, "a.csv")) == ["new york", "is big"]


def test_a_failed_import_leaves_nothing(tmp_path):
    with pytest.raises(SettingsError, match="line 5002"):
        load(tmp_path, "a.csv", "text,label\n" + "x,a\n" * 5000 + "y\n")
    assert entries(tmp_path) == []


def test_a_source_that_grows_during_the_import_is_refused(tmp_path, monkeypatch):
    run = Conversion.run
    monkeypatch.setattr(Conversion, "run", lambda *args: (run(*args), write(tmp_path, "a.csv", CSV + "more,a\n"))[0])
    with pytest.raises(SettingsError, match="changed while it was read"):
        load(tmp_path, "a.csv", CSV)


def test_a_cache_that_cannot_be_written_says_so(tmp_path):
    write(tmp_path, "cache", "a file in the way")
    with pytest.raises(SettingsError, match="Cannot write the cache"):
        load(tmp_path, "a.csv", CSV)


def test_the_fingerprint_follows_the_samples_alone(tmp_path):
    first = load(tmp_path, "a.csv", CSV).fingerprint
    assert load(tmp_path / "elsewhere", "b.csv", CSV).fingerprint == first
    assert load(tmp_path, "a.csv", max_length=3).fingerprint != first
    assert load(tmp_path, "c.csv", CSV.replace(",b", ",c")).fingerprint != first
    assert load(tmp_path, "a.csv", fingerprint="v2").fingerprint == "v2"


def test_rows_keep_their_order_across_chunks_and_threads(tmp_path):
    content = "text,label\n" + "".join(f"{'a ' * (at % 7)}big,c{at % 5}\n" for at in range(9000))
    pipeline = load(tmp_path, "a.csv", content, tokenizer=word_piece(tmp_path))
    assert pipeline.lengths.tolist() == [at % 7 + 3 for at in range(9000)]
    assert pipeline.labels.tolist() == [at % 5 for at in range(9000)]
    assert pipeline.dataset[8997]["input_ids"].tolist() == [1, 9, 9, 8, 2]


def test_paths_resolve_against_a_folder_and_names_do_not(tmp_path):
    config = DatasetConfig(source="data/*.csv", labels_from="train.csv", tokenizer="org/name").relative_to(tmp_path)
    assert (config.source, config.labels_from) == (f"{tmp_path}/data/*.csv", f"{tmp_path}/train.csv")
    assert config.tokenizer == "org/name"
    assert DatasetConfig(tokenizer=Path(word_piece(tmp_path)).name).relative_to(tmp_path).tokenizer.startswith("/")
    assert DatasetConfig(source="app.py:train").relative_to(tmp_path).source == f"{tmp_path}/app.py:train"
    assert DatasetConfig(source="pkg.app:train").relative_to(tmp_path).source == "pkg.app:train"


NEW_THREADS = """
import os, sys, threading, time
from pathlib import Path
import batchwire_server.sources.tables.source
from batchwire_server.sources.registry import DatasetConfig, load_source

folder = Path(sys.argv[1])
threads = len(os.listdir("/proc/self/task"))
load_source(DatasetConfig(source=str(folder / "small.parquet"), tokenizer=str(folder / "tokenizer")), folder)
load_source(DatasetConfig(source=str(folder / "many.txt")), folder)
assert threading.active_count() == 1
deadline = time.monotonic() + 10  # A thread that has been joined stays listed until it next gets a core.
while (left := len(os.listdir("/proc/self/task")) - threads) and time.monotonic() < deadline:
    time.sleep(0.01)
print(left)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_converting_leaves_no_thread_for_a_fork_to_lose(tmp_path):
    write(tmp_path, "many.txt", "".join(f"this is text {at}\n" for at in range(100_000)))
    word_piece(tmp_path)
    pq.write_table(pa.table({"text": ["new york"]}), tmp_path / "small.parquet")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    command = [sys.executable, "-c", NEW_THREADS, str(tmp_path)]
    assert subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout == "0\n"


def test_tokenizing_takes_no_more_threads_than_the_quota_allows(tmp_path, monkeypatch):
    sizes, pool = [], conversion.ThreadPoolExecutor
    monkeypatch.setattr("batchwire_server.cpus.cgroup_quotas", lambda _: [0.5])
    monkeypatch.setattr(conversion, "ThreadPoolExecutor", lambda size: sizes.append(size) or pool(size))
    source = write(tmp_path, "a.txt", "new york\n")
    load_source(DatasetConfig(source=str(source), tokenizer=str(word_piece(tmp_path))), tmp_path)
    assert sizes == [1]
