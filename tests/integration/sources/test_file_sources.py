"""Every format and kind of field, from one batchwire.toml through a real server."""

import csv
import gzip
import io
import json

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from batchwire import RemoteLoader
from batchwire.errors import DataError, StateError
from tests.support import Server, assert_same, http, wait_until
from tests.support.commands import run
from tests.support.files import word_piece, write
from tests.support.images import encoded
from tests.support.loading import describe
from tests.support.shards import tar

ROWS = [
    {"body": "NA", "stars": "good"},
    {"body": 'a "café", cheap', "stars": "bad"},
    {"body": "two\nlines", "stars": "fair"},
    {"body": "007", "stars": "good"},
]
NAMES = ["bad", "fair", "good"]
TABLE = pa.Table.from_pylist(ROWS)


def delimited(rows=ROWS, separator=",", header=True):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([rows[0]] * header + [row.values() for row in rows])
    return text.getvalue()


def saved(save):
    sink = pa.BufferOutputStream()
    save(sink)
    return sink.getvalue().to_pybytes()


def arrow(new_writer):
    def save(sink):
        with new_writer(sink, TABLE.schema) as writer:
            writer.write_table(TABLE, 3)

    return saved(save)


LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
# Each dataset's source, and the files that make it.
FORMATS = {
    "csv": ("a.csv", {"a.csv": delimited()}),
    "tsv": ("a.tsv", {"a.tsv": delimited(separator="\t")}),
    "jsonl": ("a.jsonl", {"a.jsonl": LINES}),
    "json": ("a.json", {"a.json": json.dumps(ROWS, indent=2)}),
    "parquet": ("a.parquet", {"a.parquet": saved(lambda sink: pq.write_table(TABLE, sink, row_group_size=3))}),
    "arrow": ("a.arrow", {"a.arrow": arrow(pa.ipc.new_file)}),
    "arrow-stream": ("b.arrow", {"b.arrow": arrow(pa.ipc.new_stream)}),
    "gzip": ("a.csv.gz", {"a.csv.gz": gzip.compress(delimited().encode())}),
    "zstd": ("a.jsonl.zst", {"a.jsonl.zst": pa.compress(LINES, "zstd", asbytes=True)}),
    "glob": ("part-*.csv", {"part-2.csv": delimited(ROWS[:1]), "part-10.csv": delimited(ROWS[1:])}),
    "folder": ("shards", {"shards/0.jsonl": ROWS[:3], "shards/1.jsonl": ROWS[3:], "shards/_SUCCESS": ""}),
    "utf-16": ("b.txt", {"b.txt": delimited(separator="\t").encode("utf-16")}),
    "spreadsheet": (
        "b.csv",
        {"b.csv": ("Reviews;\r\n;\r\n Body ;STARS\r\n" + delimited(ROWS, ";", False)).encode("cp1252")},
    ),
}


def ones(*lengths):
    return [[1] * length + [0] * (max(lengths) - length) for length in lengths]


WORDS = {"tokenizer": "tokenizer"}
# Each dataset's file, its content, its options, and its one batch.
FIELDS = {
    "lines": ("lines.txt", "ab\n\nc\n", {}, {"input_ids": [[97, 98], [99, 0]], "attention_mask": ones(2, 1)}),
    "chosen": (
        "chosen.csv",
        "id,text,label\n1,ab,y\n2,c,n\n",
        {},
        {"input_ids": [[97, 98], [99, 0]], "attention_mask": ones(2, 1), "labels": [1, 0]},
    ),
    "positions": (
        "positions.csv",
        "1,ab\n0,c\n",
        {"text": 1, "label": 0},
        {"input_ids": [[97, 98], [99, 0]], "attention_mask": ones(2, 1), "labels": [1, 0]},
    ),
    "cut": (
        "cut.txt",
        "new york is big\na\n",
        {**WORDS, "max_length": 4},
        {"input_ids": [[1, 4, 5, 2], [1, 9, 2, 3]], "attention_mask": ones(4, 3)},
    ),
    "pair": (
        "pair.csv",
        "a,b,score\nnew york,big,0.5\nis,a,4.25\n",
        {**WORDS, "text": ["a", "b"], "label": "score"},
        {
            "input_ids": [[1, 4, 5, 2, 8, 2], [1, 7, 2, 9, 2, 3]],
            "attention_mask": ones(6, 5),
            "token_type_ids": [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]],
            "labels": [0.5, 4.25],
        },
    ),
    "triplets": (
        "triplets.csv",
        "anchor,positive,negative\na,bb,c\naa,b,c\n",
        {"text": ["anchor", "positive", "negative"]},
        {
            "anchor_input_ids": [[97, 0], [97, 97]],
            "anchor_attention_mask": ones(1, 2),
            "positive_input_ids": [[98, 98], [98, 0]],
            "positive_attention_mask": ones(2, 1),
            "negative_input_ids": [[99], [99]],
            "negative_attention_mask": ones(1, 1),
        },
    ),
    "ids": (
        "ids.csv",
        'ids,label\n"[70000, 2]",1\n[3],0\n',
        {"tokens": "ids"},
        {"input_ids": [[70000, 2], [3, 0]], "attention_mask": ones(2, 1), "labels": [1, 0]},
    ),
    "tags": (
        "tags.jsonl",
        [{"tokens": ["new", "yorker"], "tags": ["B", "I"]}, {"tokens": ["is"], "tags": ["O"]}],
        WORDS,
        {
            "input_ids": [[1, 4, 5, 6, 2], [1, 7, 2, 3, 3]],
            "attention_mask": ones(5, 3),
            "labels": [[-100, 0, 1, -100, -100], [-100, 2, -100, -100, -100]],
        },
    ),
    "numbers": (
        "numbers.csv",
        "x1;x2;price\n1,5;2;0,25\n3;4,5;7\n",
        {"features": "x*", "label": "price"},
        {"features": [[1.5, 2.0], [3.0, 4.5]], "labels": [0.25, 7.0]},
    ),
    "multi": (
        "multi.jsonl",
        [{"text": "a", "labels": ["x", "z"]}, {"text": "b", "labels": []}, {"text": "c", "labels": ["y"]}],
        {},
        {
            "input_ids": [[97], [98], [99]],
            "attention_mask": ones(1, 1, 1),
            "labels": [[1.0, 0.0, 1.0], [0.0, 0.0, 0.0], [0.0, 1.0, 0.0]],
        },
    ),
    "validation": (
        "validation.csv",
        "body,stars\na,good\nb,fair\n",
        {"text": "body", "label": "stars", "labels_from": "a.csv"},
        {"input_ids": [[97], [98]], "attention_mask": ones(1, 1), "labels": [2, 1]},
    ),
}


STREAMED = ["parquet", "folder", "zstd", "spreadsheet"]


def toml(tables):
    lines = []
    for name, options in tables.items():
        lines += [f"[datasets.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in options.items())]
    return "\n".join(lines) + "\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    word_piece(folder)
    tables = {"photos": {"source": "photos", "resize": 4}}
    for name, size in (("red", (8, 12)), ("blue", (20, 6))):
        (folder / "photos" / name).mkdir(parents=True)
        Image.new("RGB", size, name).save(folder / "photos" / name / "0.png")
    write(folder, "torn/red/0.png", (folder / "photos/red/0.png").read_bytes())
    write(folder, "torn/red/1.png", (folder / "photos/red/0.png").read_bytes()[:45])
    tables.update({policy: {"source": "torn", "on_error": policy} for policy in ("raise", "skip")})
    for name, (source, files) in FORMATS.items():
        tables[name] = {"source": source, "text": "body", "label": "stars"}
        for file, content in files.items():
            write(folder, file, content)
    for name, (file, content, options, _) in FIELDS.items():
        tables[name] = {"source": write(folder, file, content).name, **options}
    write(folder, "names.json", json.dumps(NAMES))
    for name in STREAMED:
        tables[f"streamed-{name}"] = {**tables[name], "stream": True, "labels_from": "names.json"}
    photos = [(folder / "photos" / name / "0.png").read_bytes() for name in ("blue", "red")]
    write(folder, "photos.tar", tar([("0.cls", "0"), ("0.png", photos[0]), ("1.cls", "1"), ("1.png", photos[1])]))
    tables["tar"] = {"source": "photos.tar", "resize": 4}
    for number in range(12):
        data = encoded(Image.new("RGB", (40 + number, 50), (20 * number, 0, 0)), quality=100)
        write(folder, f"shades/red/{number:02}.jpg", data[: -20 if number == 7 else None])
    tables["recipe"] = {"source": "shades", "random_resized_crop": 400, "flip": True, "on_error": "skip"}
    tables["cached-recipe"] = {**tables["recipe"], "cache_samples": True}
    write(folder, "rough/1.jsonl", '{"text": "a"}\n' * 8 + '{"text": null}\n{"text": "b"}\n')
    write(folder, "rough/2.jsonl.gz", gzip.compress(b'{"text": "c"}\n')[:-9])
    tables.update(
        {f"rough-{each}": {"source": "rough", "stream": True, "on_error": each} for each in ("raise", "skip")}
    )
    write(folder, "ids.bin", b"".join(token.to_bytes(2, "little") for token in range(40)))
    tables["flat"] = {"source": "ids.bin", "format": "tokens", "dtype": "uint16", "pack": 4, "holdout": 0.2}
    write(folder, "split.jsonl", [{"ids": [row] * (1 + row % 9), "label": row % 2} for row in range(60)])
    tables.update({f"split-{share}": {"source": "split.jsonl", "holdout": share / 100} for share in (25, 50)})
    write(folder, "captions.csv", "file_name,caption\nred/0.png,a red one\nblue/0.png,blue\n")
    tables["captions"] = {"source": "captions.csv", "images": "photos", "resize": 4}
    rest = '[datasets.both]\nmix = {csv = 3, validation = 1}\nepoch_size = 24\n[server]\ncache_dir = "cache"\n'
    with Server(write(folder, "batchwire.toml", toml(tables) + rest)) as server:
        yield server


def whole(server, name):
    with RemoteLoader(server.url, name, batch_size=100) as loader:
        (batch,) = loader
        return batch, loader.label_names


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_batch_and_fingerprint(server, name):
    texts = [list(row["body"].encode()) for row in ROWS]
    expected = {
        "input_ids": torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True),
        "attention_mask": torch.tensor(ones(*map(len, texts))),
        "labels": torch.tensor([2, 0, 1, 2]),
    }
    assert_same(whole(server, name), (expected, NAMES))
    assert describe(server.url, name)["fingerprint"] == describe(server.url, "csv")["fingerprint"]


@pytest.mark.parametrize("name", STREAMED)
def test_a_stream_gives_the_converted_tables_batch(server, name):
    assert_same(whole(server, f"streamed-{name}"), whole(server, name))


def test_a_tar_gives_the_image_folders_batch(server):
    assert_same(whole(server, "tar")[0], whole(server, "photos")[0])


def test_a_streams_bad_rows_and_damaged_shards_are_named_or_counted(server):
    with pytest.raises(DataError, match=r"1\.jsonl, the line at byte 112: column 'text'|2\.jsonl\.gz: it is damaged"):
        whole(server, "rough-raise")
    with RemoteLoader(server.url, "rough-skip", batch_size=100) as loader, pytest.warns(UserWarning, match="skipped"):
        assert [batch["input_ids"].tolist() for batch in loader] == [[[97]] * 8 + [[98]]]
    with http(server.url) as client:
        assert 'batchwire_skipped_samples_total{dataset="rough-skip"} 2.0' in client.get("/metrics").text


@pytest.mark.parametrize("name", FIELDS)
def test_every_kind_of_field(server, name):
    assert_same(whole(server, name)[0], {key: torch.tensor(values) for key, values in FIELDS[name][3].items()})


def test_photos_of_two_shapes_need_only_resize(server):
    pixels = torch.tensor([[0, 0, 255], [255, 0, 0]], dtype=torch.uint8).view(2, 3, 1, 1).expand(2, 3, 4, 4)
    assert_same(whole(server, "photos"), ({"pixel_values": pixels, "labels": torch.tensor([0, 1])}, ["blue", "red"]))


def test_a_torn_photo_is_named_or_counted(server):
    with pytest.raises(DataError, match=r"Sample 1 .*red/1\.png cannot be read"):
        whole(server, "raise")
    with RemoteLoader(server.url, "skip", batch_size=2) as loader:
        assert [len(batch["labels"]) for batch in loader] == [1]
        assert loader.last.skipped == [1]


@pytest.mark.parametrize("name", ["recipe", "cached-recipe"])
def test_the_standard_recipe_fills_each_batch_with_its_own_images(server, name):
    """The batches are large enough to be made in slots, which the later epochs use again."""
    with RemoteLoader(server.url, name, batch_size=4, shuffle=True) as loader:
        for _ in range(3):
            found = [(batch["pixel_values"], loader.last.indices) for batch in loader]
            assert sorted(index for _, indices in found for index in indices) == [*range(7), *range(8, 12)]
            for pixels, indices in found:
                colours = torch.tensor([[20 * index, 0, 0] for index in indices], dtype=torch.uint8)
                expected = colours[:, :, None, None].expand(-1, 3, 400, 400)
                torch.testing.assert_close(pixels, expected, atol=2, rtol=0)


def test_the_cache_changes_no_preview(server):
    with http(server.url) as client:
        for route in ("samples/3", "batches/1?batch_size=4&rich=true"):
            plain, cached = (client.get(f"/v1/datasets/{name}/{route}") for name in ("recipe", "cached-recipe"))
            assert (plain.status_code, "pixel_values" in plain.text) == (200, True)
            assert cached.json() == {**plain.json(), "dataset": "cached-recipe"}


def test_a_bad_row_stops_the_server_with_its_place(tmp_path):
    path = write(tmp_path, "bad.tsv", 'text\tlabel\n"a\tx\nb\ty\tz\nc\tx\n')
    result = run("serve", "--port", 0, path)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert f"{path}, line " in result.stderr


@pytest.mark.parametrize(
    ("name", "names"),
    [("validation", NAMES), ("both", NAMES), ("tags", ["B", "I", "O"]), ("multi", ["x", "y", "z"]), ("numbers", None)],
)
def test_label_names_are_on_the_route_and_the_loader(server, name, names):
    assert describe(server.url, name)["label_names"] == whole(server, name)[1] == names


def test_the_log_says_what_was_chosen(server):
    assert "chosen.csv: Chose text 'text' and label 'label'" in server.output
    assert "photos: serving the central square" in server.output


def test_a_mix_keeps_its_weights_in_every_prefix_and_finishes_each_lap(server):
    labels = [2, 0, 1, 2, 2, 1]
    draws = []
    with RemoteLoader(server.url, "both", batch_size=5, shuffle=True) as loader:
        for _ in range(2):
            for batch in loader:
                assert batch["labels"].tolist() == [labels[index] for index in loader.last.indices]
                draws += loader.last.indices
    assert len(draws) == 48
    assert all(abs(sum(index < 4 for index in draws[:count]) - 0.75 * count) <= 1 for count in range(49))
    first = [index for index in draws if index < 4]
    laps = [first[start : start + 4] for start in range(0, 36, 4)]
    assert all(sorted(lap) == [0, 1, 2, 3] for lap in laps)
    assert len(set(map(tuple, laps))) > 1


def test_private_memory_stays_flat_over_an_epoch_of_many_texts(tmp_path):
    count = 300_000
    path = write(tmp_path, "many.txt", "".join(f"the text with number {row}\n" for row in range(count)))
    with (
        Server(path, "--workers", 4, "--cache-dir", tmp_path) as server,
        RemoteLoader(server.url, "many", batch_size=1000, shuffle=True) as loader,
    ):
        wait_until(lambda: len(server.workers()) == 4, what="four workers")
        workers = server.workers()
        before = list(map(own_memory, workers))
        seen = torch.zeros(count, dtype=torch.bool)
        for _ in loader:
            seen[loader.last.indices] = True
        after = list(map(own_memory, workers))
    assert seen.all()
    # A worker that held these texts as objects would copy some 24 MB, only by counting references to them.
    assert max(late - early for early, late in zip(before, after, strict=True)) < 10


def own_memory(process):
    """In MB. Mapped files are left out: their pages are the system's cache, even when one process has read them."""
    if not psutil.LINUX:
        pytest.skip("reads /proc")
    return sum(part.private_dirty for part in process.memory_maps() if not part.path.endswith(".arrow")) / 1e6


def test_a_holdout_is_the_same_for_every_seed_and_epoch_and_takes_only_its_own_states(server):
    def rows(name, epoch=0, **settings):
        with RemoteLoader(server.url, name, batch_size=4, **settings) as loader:
            loader.set_epoch(epoch)
            return [row for batch in loader for row in batch["input_ids"][:, 0].tolist()]

    held = rows("split-25.holdout")
    assert len(held) == 15
    assert held == sorted(held) == rows("split-25.holdout", epoch=1, seed=7)
    assert sorted(rows("split-25", epoch=2, shuffle=True, seed=3) + held) == list(range(60))
    assert (rows("flat"), rows("flat.holdout")) == (list(range(0, 32, 4)), [32, 36])
    with RemoteLoader(server.url, "split-50", batch_size=4) as loader:
        next(iter(loader))
        state = loader.state_dict()
    for other in ("split-50.holdout", "split-25"):
        with RemoteLoader(server.url, other, batch_size=4) as loader, pytest.raises(StateError):
            loader.load_state_dict(state)
            next(iter(loader))


def test_images_with_captions(server):
    batch, _ = whole(server, "captions")
    assert batch["pixel_values"][:, :, 0, 0].tolist() == [[255, 0, 0], [0, 0, 255]]
    assert [bytes(row).rstrip(b"\0") for row in batch["input_ids"].tolist()] == [b"a red one", b"blue"]
