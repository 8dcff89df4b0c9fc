"""A streamed table gives the samples of the converted one, and settles nothing from what happens to be read."""

import json
import pickle

import pytest

from batchwire import SettingsError
from batchwire_server.pipeline.streams.sharded import DamagedShard, Record
from tests.support import assert_same
from tests.support.files import load, samples, word_piece, write
from tests.support.shards import exactly, faults, parquet, records, streamed, streamed_texts

ROWS = [
    {
        "text": ["new york is big", "a new yorker", "", "is a é"][at % 4],
        "other": "big " * (at % 5),
        "words": ["new", "yorker", "is", "big"][: 1 + at % 4],
        "word_tags": ["B", "I", "O", "O"][: 1 + at % 4],
        "ids": [70_000, at, 5, 0][: 2 + at % 3],
        "attention_mask": [1, 1, 1, 0][: 2 + at % 3],
        "id_tags": [-100, 1, 0, 2][: 2 + at % 3],
        "stars": at % 3 + 1,
        "name": "OBI"[at % 3],
        "topics": ["B", "O"][: at % 3],
        "score": at / 4,
        "spelt": f"{at}.5",
        "flag": at % 2,
        "flag2": at // 2 % 2,
        "meta": {"vector": [at / 3, 1.5]},
    }
    for at in range(12)
]
NAMES = {"labels_from": "names.txt"}
CASES = [
    {"text": "text", "label": ""},
    {"text": "text", "label": "stars", "tokenizer": True, "max_length": 4},
    {"text": "text", "label": "name", **NAMES},
    {"text": "text", "label": "name", "labels_from": "0.data.jsonl"},
    {"text": ["text", "other"], "label": "stars", "tokenizer": True},
    {"text": ["text", "other"], "label": "score", "max_length": 9},
    {"text": ["text", "other"], "label": ""},
    {"text": ["text", "words"], "label": "", "combine": "join", "tokenizer": True},
    {"text": "words", "label": "word_tags", "tokenizer": True, **NAMES},
    {"tokens": "ids", "label": "id_tags", "max_length": 2},
    {"tokens": "4", "label": ""},
    {"text": "text", "label": "topics", **NAMES},
    {"features": ["meta.vector", "spelt"], "label": ["flag", "flag2"]},
    {"features": "flag*", "label": "meta.vector"},
]


def save(folder, ending, shards):
    for at, rows in enumerate(shards):
        write(folder, f"{at}.data.{ending}", parquet(rows, row_group_size=2) if ending == "parquet" else rows)


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize("options", CASES, ids=lambda options: ",".join(map(str, options.values())))
def test_the_samples_are_the_converted_tables(tmp_path, ending, options):
    for each in ("jsonl", "parquet"):
        save(tmp_path, each, [ROWS[:7], [], ROWS[7:]])
    write(tmp_path, "names.txt", "O\nB\nI\nunseen\n")
    options = {**options, "tokenizer": word_piece(tmp_path) if "tokenizer" in options else None}
    if "labels_from" in options:
        options["labels_from"] = str(tmp_path / options["labels_from"])
    table, stream = (load(tmp_path, f"*.data.{ending}", stream=mode, **options) for mode in (False, True))
    assert exactly(streamed(stream)) == exactly(samples(table))
    assert_same(stream.collate_fn(streamed(stream)), table.collate_fn(samples(table)))
    assert (stream.lengths and list(map(stream.lengths, stream.dataset))) == (stream.lengths and list(table.lengths))
    assert (stream.lengths is None, stream.decode is None) == (table.lengths is None, table.decode is None)
    if "labels_from" in options or options["label"] == ["flag", "flag2"]:
        assert stream.label_names == table.label_names


def test_each_whole_shard_has_its_own_dialect_encoding_and_decimal_mark(tmp_path):
    write(tmp_path, "1.csv", 'text,x\n"two\nlines, é",1.5\nb,"1,234"\n')
    write(tmp_path, "2.csv", "Title;\r\nX;Text\r\n2,5;café\r\n1,234;d\r\n".encode("cp1252"))
    write(tmp_path, "3.csv", "text\tx\n".encode("utf-16"))
    table, stream = (load(tmp_path, "*.csv", stream=mode, text="text", label="x") for mode in (None, True))
    assert [float(sample["labels"]) for sample in stream.dataset] == pytest.approx([1.5, 1234, 2.5, 1.234])
    assert exactly(streamed(stream)) == exactly(samples(table))


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [("1", "2.5", 2.5), ("1.5", "1.234", 1.234), ("1,5", "2,25", 2.25)]
    + [(first, later, None) for first, later in [("1", "2,5"), ("1.5", "1,234"), ("1,5", "1.234"), ("1,5", "2.5")]],
)
def test_the_first_shards_decimal_mark_decides_no_doubtful_cell_of_a_part(tmp_path, first, later, expected):
    save(tmp_path, "jsonl", [[{"x": first}], [{"x": later}]])
    pipeline = load(tmp_path, "*.jsonl", stream=True, features="x")
    if expected is None:
        assert "--decimal" in faults(pipeline.dataset)[0]
    else:
        assert streamed(pipeline)[1]["features"].tolist() == pytest.approx([expected])


@pytest.mark.parametrize(
    ("name", "last", "cause"),
    [("a.csv", b"caf\xe9,1\n", "line 1502: the text is not valid utf-8"), ("a.tsv", b'"stray\t1\n', "never closed")],
)
def test_a_late_row_that_contradicts_the_top_is_an_error(tmp_path, name, last, cause):
    separator = "," if name == "a.csv" else "\t"
    content = f"text{separator}label\n" + f"{'a' * 1000}{separator}0\n" * 1500
    with pytest.raises(DamagedShard, match=cause):
        records(load(tmp_path, name, content.encode() + last, stream=True).dataset)


def test_the_width_of_features_comes_from_the_first_shard_whichever_is_read_first(tmp_path):
    save(tmp_path, "jsonl", [[{"x": [1.5, 2]}], [{"x": [1, 2, 3]}]])
    (fault,) = load(tmp_path, "*.jsonl", stream=True, features="x").dataset.read(1, 0, 99)
    assert "found 3 numbers, but the rows above have 2" in fault.message


def with_names(labels, names):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    return parquet([{"text": "a", "label": label} for label in labels], metadata)


def test_saved_names_give_the_classes_and_must_be_every_shards(tmp_path):
    write(tmp_path, "1.parquet", with_names([1, 1, -1], ["no", "yes", "maybe"]))
    write(tmp_path, "2.parquet", with_names([2, 3], ["no", "yes", "maybe"]))
    pipeline = load(tmp_path, "*.parquet", stream=True)
    assert pipeline.label_names == ["no", "yes", "maybe"]
    assert [sample["labels"] for sample in streamed(pipeline)] == [1, 1, -1, 2]
    assert "row 2: column 'label': the label '3' is not among those of 1.parquet" in faults(pipeline.dataset)[0]
    write(tmp_path, "3.parquet", with_names([0], ["yes", "no"]))
    with pytest.raises(DamagedShard, match=r"3\.parquet names its classes 'yes', 'no'"):
        records(load(tmp_path, "*.parquet", stream=True).dataset)


def test_whole_numbers_are_their_own_ids_and_nothing_else_becomes_one(tmp_path):
    save(tmp_path, "jsonl", [[{"text": "a", "label": label} for label in labels] for labels in ([4], [9, "cat", 0])])
    pipeline = load(tmp_path, "*.jsonl", stream=True)
    assert ([sample["labels"] for sample in streamed(pipeline)], pipeline.label_names) == ([4, 9, 0], None)
    assert "expected a class id" in faults(pipeline.dataset)[0]


@pytest.mark.parametrize(
    ("content", "options", "advice"),
    [
        ([{"text": "a", "label": "cat"}], {}, "such as 'cat'.*--labels-from"),
        ([{"text": "a", "label": [1, 4]}], {}, "count the classes.*--labels-from"),
        ([{"text": "a", "label": 250_000}], {}, "do not look like class ids"),
        ([{"text": "a"}], {"text": "body"}, "no column 'body'"),
        ([{"text": None}], {"text": "text"}, "None of the first 1 rows"),
        ([{"text": "a"}], {"resize": 8}, "need a column of image bytes"),
        ([{"text": "a"}], {"stream": None, "shuffle_mb": 8}, "no use for --shuffle-mb.*--stream"),
        ("\n", {}, "has no rows"),
    ],
)
def test_refusals_at_start_up(tmp_path, content, options, advice):
    with pytest.raises(SettingsError, match=advice):
        load(tmp_path, "a.jsonl", content, **{"stream": True, **options})


def test_packing_tokens_refuses_a_mask_in_a_column_that_is_not_named(tmp_path):
    content = parquet([{"input_ids": [1, 2], "completion_mask": [0, 1]}])
    with pytest.raises(SettingsError, match="'completion_mask' leaves out of the loss"):
        load(tmp_path, "a.parquet", content, stream=True, tokens="input_ids", label="", pack=8)


def test_a_damaged_first_shard_stops_the_start_unless_errors_are_skipped(tmp_path):
    write(tmp_path, "1.parquet", (content := parquet([{"text": "a"}]))[:-20])
    write(tmp_path, "2.parquet", content)
    with pytest.raises(SettingsError, match=r"1\.parquet as Parquet: it has no footer"):
        load(tmp_path, "*.parquet", stream=True)
    pipeline = load(tmp_path, "*.parquet", stream=True, on_error="skip")
    assert (pipeline.on_error, len(list(pipeline.dataset.read(1, 0, len(content))))) == ("skip", 1)


def test_a_folder_gives_its_shards_and_the_options_reach_the_stream(tmp_path):
    for name, content in {"2.txt": "two", "10.txt": "ten", "_SUCCESS": "", "stats.yaml": "rows: 2"}.items():
        write(tmp_path, f"shards/{name}", content)
    pipeline = load(tmp_path, "shards", stream=True, shuffle_mb=0.5, fingerprint="v1")
    assert streamed_texts(pipeline) == ["two", "ten"]
    assert (pipeline.dataset.window_bytes, pipeline.fingerprint) == (2**19, "v1")
    assert records(pickle.loads(pickle.dumps(pipeline.dataset))) == records(pipeline.dataset)
    (row,) = load(tmp_path, "shards/2.txt", stream=True, pack=4).dataset
    assert row["input_ids"].tolist() == [*b"two", 0]


def test_the_recipe_follows_what_decides_the_rows_and_not_where_they_are(tmp_path):
    def recipe(folder="a", **options):
        return load(tmp_path / folder, "a.jsonl", ROWS, stream=True, **{"text": "text", **options}).dataset.recipe

    assert recipe() == recipe("b") == recipe(on_error="skip")
    assert len({recipe(), recipe(text="other"), recipe(max_length=99), recipe(tokenizer=word_piece(tmp_path))}) == 4


def test_records_keep_their_bytes_and_weights(tmp_path):
    """Checkpoints count groups of records, which are cut by weight."""

    def first(**options):
        return records(load(tmp_path, "a.jsonl", ROWS[1:2], stream=True, **options).dataset)

    assert first(text="text") == [Record(b"a new yorker", 76)]
    assert first(tokens="ids", features="score", label="stars") == [
        Record(bytes.fromhex("9490c40c70110100010000000500000091cb3fd000000000000002"), 91)
    ]
