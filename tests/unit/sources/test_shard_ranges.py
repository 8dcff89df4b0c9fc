"""Any ranges that tile a shard give each of its records once, and fetch little more than they need."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError
from batchwire_server.pipeline.streams.sharded import DamagedShard
from batchwire_server.sources.shards.memo import Memo
from batchwire_server.sources.storage.stored import StoredFile
from tests.support.files import load, write
from tests.support.shards import faults, parquet, records, streamed_texts, tar


def some_texts(rng, count):
    return [f"{at} " + "".join(rng.choices("ab é漢\u2028", k=rng.choice([0, 3, 40, 900]))) for at in range(count)]


def lines(rng, rows):
    ends = rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n", "\n\n", "\n \n"]])
    text = rng.choice(["", "\ufeff"]) + "".join(row + rng.choice(ends) for row in rows)
    return (text.rstrip("\r\n") if rng.random() < 0.5 else text).encode()


def jsonl(rng, texts):
    return lines(rng, [json.dumps({"text": text}, ensure_ascii=False) for text in texts])


def in_groups(rng, texts):
    table = pa.table({"other": list(range(len(texts))), "text": pa.array(texts, pa.string())})
    return parquet(table, row_group_size=rng.choice([1, 7, 100]), use_dictionary=rng.random() < 0.5)


def webdataset(rng, texts):
    tar_format = rng.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
    folder = rng.choice(["", "./", "long" * 30 + "/"])
    members = []
    for at, text in enumerate(texts):
        own = [("text", text), ("bin", rng.randbytes(rng.choice([0, 512, 20_000]))), ("empty", bytes(2048))]
        members += [(f"{folder}{at}.{ending}", content) for ending, content in rng.sample(own, 3)]
        members[-1:-1] = rng.choice([[], [(f"folder{at}", None)], [(f"._{at}.text", "hidden")]])
    return tar(members, tar_format)


def arrow(new_writer):
    def written(rng, texts):
        table = pa.table({"text": pa.array(texts, pa.string())})
        with new_writer(buffer := io.BytesIO(), table.schema) as writer:
            writer.write_table(table, 7)
        return buffer.getvalue()

    return written


def compressed(compress, writer):
    return lambda rng, texts: compress(writer(rng, texts))


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


WRITERS = {
    "txt": (True, lines),
    "jsonl": (True, jsonl),
    "parquet": (True, in_groups),
    "tar": (True, webdataset),
    "jsonl.gz": (False, compressed(gzip.compress, jsonl)),
    "jsonl.zst": (False, compressed(zstd, jsonl)),
    "txt.bz2": (False, compressed(bz2.compress, lines)),
    "jsonl.xz": (False, compressed(lambda data: lzma.compress(data, preset=0), jsonl)),
    "tar.gz": (False, compressed(lambda data: gzip.compress(data, 1), webdataset)),
    "parquet.gz": (False, compressed(gzip.compress, in_groups)),
    "csv": (False, lambda rng, texts: lines(rng, ["text", *(f'"{text}"' for text in texts)])),
    "json": (False, lambda rng, texts: json.dumps([{"text": text} for text in texts], indent=1).encode()),
    "arrow": (False, arrow(pa.ipc.new_file)),
    "arrows": (False, arrow(pa.ipc.new_stream)),
}


def stream(folder, ending, **options):
    return load(folder, f"*.{ending}", stream=True, **{"text": "text", "label": "", **options})


@pytest.fixture
def fetched(monkeypatch):
    """The size of each request."""
    sizes, copy = [], StoredFile.copy

    def counted(file, sink, start, stop):
        sizes.append(min(stop, file.size) - start)
        copy(file, sink, start, stop)

    monkeypatch.setattr(StoredFile, "copy", counted)
    return sizes


@pytest.mark.parametrize("ending", WRITERS)
def test_any_tiling_gives_each_record_once(tmp_path, ending):
    splits, writer = WRITERS[ending]
    for seed in range(12 if splits else 2):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        shards = [some_texts(rng, count) for count in rng.sample([0, 1, 2, 25], 4)]
        for at, texts in enumerate(shards):
            write(folder, f"{at}.{ending}", writer(rng, texts))
        write(folder, f"{rng.choice(['', '9'])}0-nothing.{ending}", b"")
        pipeline = stream(folder, ending)
        assert {shard.splittable for shard in pipeline.dataset.shards} == {splits}
        assert streamed_texts(pipeline) == [text for texts in shards for text in texts]
        whole = records(pipeline.dataset)
        for count, unit in [(1, 1), (4, 512), (25, 1)]:

            def cuts(size, rng=rng, count=count, unit=unit):
                return [rng.randint(0, size // unit) * unit for _ in range(count)]

            assert records(pipeline.dataset, cuts) == whole, seed


def test_lines_may_be_cut_at_every_byte(tmp_path):
    write(tmp_path, "a.txt", "\ufeffé\r\n\r\nb\rc\n\n\ufeffd\r\nlast")
    dataset = stream(tmp_path, "txt").dataset
    assert [record.data.decode() for record in records(dataset, range)] == ["é", "b", "c", "\ufeffd", "last"]


ROWS = '{"text": "é 1"}\n{"text": "é 2"}\n'


@pytest.mark.parametrize(
    ("ending", "content"),
    [
        ("jsonl", gzip.compress(ROWS.encode())),
        ("jsonl", ROWS.encode("utf-16")),
        ("jsonl", ROWS.encode("utf-16-be")),
        ("jsonl", '[\n{"text": "é 1"},\n{"text": "é 2"}\n]'),
        ("jsonl", parquet([{"text": "é 1"}, {"text": "é 2"}])),
        ("txt", "é 1\né 2".encode("utf-16")),
        ("parquet", gzip.compress(parquet([{"text": "é 1"}, {"text": "é 2"}]))),
        ("tar", gzip.compress(tar([("1.text", "é 1"), ("2.text", "é 2")]))),
    ],
    ids=range(8),
)
def test_a_shard_that_is_not_what_its_name_says_is_read_whole(tmp_path, ending, content):
    write(tmp_path, f"a.{ending}", WRITERS[ending][1](random.Random(0), ["first"]))
    write(tmp_path, f"b.{ending}", content)
    found = records(stream(tmp_path, ending).dataset, lambda size: range(0, size, size // 5))
    assert [record.data.decode() for record in found] == ["first", "é 1", "é 2"]


@pytest.mark.parametrize("ending", [ending for ending in WRITERS if ending not in ("txt", "jsonl", "csv")])
def test_a_shard_that_is_cut_short_is_damaged(tmp_path, ending):
    content = WRITERS[ending][1](rng := random.Random(0), some_texts(rng, 30))
    write(tmp_path, f"a.{ending}", content)
    write(tmp_path, f"b.{ending}", content[: len(content) * 2 // 3])
    with pytest.raises(DamagedShard, match=f"b.{ending}"):
        records(stream(tmp_path, ending).dataset, lambda size: [size // 2])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:2048], "byte 2048: it is cut short, with no mark"),
        (lambda data: data[:2560], "it is cut short"),
        (lambda data: data[:1030] + b"?" + data[1031:], "byte 1024: there is no header"),
        (lambda data: data[:2048] + bytes(3 * 2**20), "megabytes of zeros"),
    ],
)
def test_damage_in_a_tar(tmp_path, damage, cause):
    write(tmp_path, "a.tar", content := tar([(f"{at}.text", "words") for at in range(5)]))
    write(tmp_path, "b.tar", damage(content))
    dataset = stream(tmp_path, "tar").dataset
    for cut in (0, 600, 1024, 1500):
        with pytest.raises(DamagedShard, match=cause):
            records(dataset, lambda size, cut=cut: [cut])


def test_tars_that_were_joined_end_to_end_are_all_read(tmp_path):
    write(tmp_path, "a.tar", tar([("1.text", "one")]) + tar([("2.text", "two"), ("3.text", "three")]))
    found = records(stream(tmp_path, "tar").dataset, lambda size: range(0, size, 700))
    assert [record.data for record in found] == [b"one", b"two", b"three"]


def test_a_tar_inside_a_tar_is_never_split_in_silence(tmp_path):
    inner = tar([(f"inner{at}.text", "no sample") for at in range(40)])
    write(tmp_path, "b.tar", tar([("1.text", "one"), ("1.bin", inner), ("2.text", "two")]))
    assert not stream(tmp_path, "tar").dataset.shards[0].splittable
    write(tmp_path, "a.tar", tar([("0.text", "zero")]))
    with pytest.raises(DataError, match=r"b\.tar cannot be read in parts") as caught:
        list(stream(tmp_path, "tar").dataset.read(1, 0, 20_000))
    assert not isinstance(caught.value, DamagedShard)


@pytest.mark.parametrize("ending", WRITERS)
def test_a_failure_to_fetch_is_never_damage(tmp_path, monkeypatch, ending):
    rng = random.Random(0)
    for name in "ab":
        write(tmp_path, f"{name}.{ending}", WRITERS[ending][1](rng, [rng.randbytes(9000).hex() for _ in range(20)]))
    dataset, copy, away = stream(tmp_path, ending).dataset, StoredFile.copy, DataError("the store is away")

    def failing(file, sink, start, stop):
        if start <= file.size * 3 // 4 < stop:
            raise away
        copy(file, sink, start, stop)

    monkeypatch.setattr(StoredFile, "copy", failing)
    with pytest.raises(DataError) as caught:
        list(dataset.read(1, 0, dataset.shards[1].size))
    assert caught.value is away


def test_parquet_fetches_only_the_wanted_column_in_few_requests(tmp_path, fetched):
    rng = random.Random(0)
    rows = [{"meta": {"raw": rng.randbytes(3000), "text": rng.randbytes(1000).hex()}} for _ in range(400)]
    paths = [write(tmp_path, f"{name}.parquet", parquet(rows, row_group_size=100)) for name in "abc"]
    dataset = stream(tmp_path, "parquet", text="meta.text").dataset
    needed = sum(pq.read_metadata(paths[0]).row_group(at).column(1).total_compressed_size for at in range(4))
    assert sum(fetched) < 1.1 * needed
    fetched.clear()
    chunks = [(at, start, start + 50_000) for at in range(3) for start in range(0, dataset.shards[at].size, 50_000)]
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda chunk: len(list(dataset.read(*chunk))), chunks)) == 1200
    assert sum(fetched) < 1.05 * 3 * needed
    assert len(fetched) == 3 * 4 + 2  # A request a row group, and one for each footer that start-up did not read.


@pytest.mark.parametrize(("ending", "size"), [("jsonl", 2000), ("jsonl.gz", 2000), ("tar", 8000), ("tar", 50_000)])
def test_an_epoch_fetches_little_more_than_the_shards_and_start_up_only_a_top(tmp_path, fetched, ending, size):
    rng = random.Random(0)
    texts = [rng.randbytes(size).hex() for _ in range(5_000_000 // size)]
    if ending == "tar":
        content = tar(
            [(f"{at}.{end}", each) for at, text in enumerate(texts) for end, each in [("cls", "1"), ("text", text)]]
        )
    else:
        content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    write(tmp_path, f"a.{ending}", content := gzip.compress(content, 0) if ending.endswith("gz") else content)
    dataset = stream(tmp_path, ending).dataset
    assert sum(fetched) < 0.5 * len(content)
    fetched.clear()
    assert len(records(dataset, lambda size: range(0, size, 2**21))) == len(texts)
    assert len(content) - 10_240 <= sum(fetched) < 1.05 * len(content)
    assert len(fetched) < 45


def test_bad_rows_are_named_by_their_place(tmp_path):
    write(tmp_path, "a.jsonl", '{"text": "good"}\n')
    write(tmp_path, "b.jsonl", b'{"text": "good"}\n{"text": "caf\xe9"}\n{"text": null}\n{"text": "cut')
    write(tmp_path, "a.parquet", parquet([{"text": "good"}] * 3 + [{"text": None}], row_group_size=2))
    assert [fault.removeprefix(f"{tmp_path}/")[:56] for fault in faults(stream(tmp_path, "jsonl").dataset)] == [
        "b.jsonl, the line at byte 17: the text is not valid utf-",
        "b.jsonl, the line at byte 34: column 'text': expected te",
        "b.jsonl, the line at byte 49: not valid JSON: Unterminat",
    ]
    assert "a.parquet, row 4: column 'text'" in faults(stream(tmp_path, "parquet").dataset)[0]


@pytest.mark.parametrize("ending", WRITERS)
def test_start_up_leaves_no_thread_for_a_fork(tmp_path, ending):
    write(tmp_path, f"a.{ending}", WRITERS[ending][1](random.Random(0), ["one"]))
    before = threading.active_count()
    stream(tmp_path, ending)
    assert threading.active_count() <= before


def test_the_memo_forgets_the_least_recently_used():
    memo, fetches = Memo(25_000), []
    for key in "abacab":
        assert memo.get(key, lambda key=key: fetches.append(key) or key.encode() * 10_000)[:1] == key.encode()
    assert fetches == ["a", "b", "c", "b"]
