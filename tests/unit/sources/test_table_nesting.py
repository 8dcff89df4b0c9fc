"""Rows that lie in nested lists, and columns that lie in the names of folders."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire_server.config.targets import parse_targets
from batchwire_server.sources.tables.formats import json_scanner
from tests.support.files import load, write
from tests.support.shards import parquet
from tests.support.tables import advised, both_ways, refusal, served, warnings


def question(name, *answers):
    return {"id": name, "question": f"{name}?", "answers": [{"text": text} for text in answers]}


ARTICLES = [
    {"title": "Oak", "paragraphs": [{"qas": [question("a", "x", "y"), question("b")], "context": "one", "id": "p"}]},
    {"title": "Elm", "paragraphs": [{"qas": [question("c", "z")], "context": "two", "id": "q"}]},
]
SQUAD = {"data": ARTICLES, "version": "v2"}
QUESTIONS = [("a?", "one", "Oak"), ("b?", "one", "Oak"), ("c?", "two", "Elm")]
NESTED = {
    "one-line.json": (json.dumps(SQUAD), "data.paragraphs.qas"),
    "indented.json": (json.dumps({"version": "v2", "data": ARTICLES}, indent=2), "data.paragraphs.qas"),
    "open-line.json": ('{"data": [\n' + ",\n".join(map(json.dumps, ARTICLES)) + "\n]}", "data[].paragraphs[].qas[]"),
    "wrapped.json": (json.dumps({"result": SQUAD}).encode("utf-16"), "$.result.data[*].paragraphs[*].qas"),
    "array.json": (json.dumps(ARTICLES), "paragraphs.qas"),
    "lines.jsonl": (ARTICLES, "paragraphs.qas"),
    "a.parquet": (parquet(ARTICLES), "paragraphs.qas"),
}


@both_ways
@pytest.mark.parametrize("name", NESTED)
def test_a_record_has_its_parents_fields(tmp_path, name, stream):
    content, path = NESTED[name]
    text = ["question", "context", "title"]
    assert served(tmp_path, name, content, records=path, text=text, stream=stream) == QUESTIONS


@both_ways
def test_the_refusal_names_the_paths(tmp_path, stream):
    for options in ({}, {"records": "data.questions"}):
        message = refusal(tmp_path, "a.json", json.dumps(SQUAD), stream=stream, **options)
        assert advised(message, 2) == {"records": "data.paragraphs.qas"}
    assert served(tmp_path, "a.json", stream=stream, text="title", **advised(message)) == [("Oak",), ("Elm",)]


def test_an_outer_field_never_stands_in_for_an_inner_one(tmp_path):
    options = {"records": "data.paragraphs.qas", "text": ["id", "paragraphs.id", "version"]}
    assert served(tmp_path, "a.json", json.dumps(SQUAD), **options)[2] == ("c", "q", "v2")
    message = refusal(tmp_path, "b.json", json.dumps(SQUAD).replace('"id": "c", ', ""), **options)
    assert "record 3: column 'id': expected text but found no value" in message


def test_an_outer_field_is_no_label_for_repeating(tmp_path):
    options = {"records": "data.paragraphs", "text": ["context", "title"]}
    content = json.dumps({"version": "v2", "data": [{"title": "Oak", "paragraphs": [{"context": "one"}] * 2}]})
    assert served(tmp_path, "a.json", content, **options) == [("one", "Oak")] * 2


@both_ways
def test_objects_with_an_empty_list_are_counted(tmp_path, stream, caplog):
    options = {"records": "data.paragraphs.qas.answers", "text": ["question", "text"], "stream": stream}
    assert served(tmp_path, "a.json", json.dumps(SQUAD), **options) == [("a?", "x"), ("a?", "y"), ("c?", "z")]
    assert "'answers' is empty: 1." in warnings(caplog)


@both_ways
def test_an_object_that_lacks_the_list_is_a_bad_row(tmp_path, stream):
    options = {"records": "paragraphs", "text": "context", "stream": stream}
    assert "in line 3, expected an object with 'paragraphs'" in refusal(tmp_path, "a.jsonl", [*ARTICLES, {}], **options)
    assert served(tmp_path, "a.jsonl", on_error="skip", **options) == [("one",), ("two",)]


def test_the_whole_object_may_be_longer_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(json_scanner, "MAX_ROW_SIZE", 400)
    monkeypatch.setattr(json_scanner, "BLOCK_BYTES", 50)
    content = json.dumps({"images": ARTICLES * 5, "data": ARTICLES * 5, "version": "v2"})
    rows = served(tmp_path, "a.json", content, records="data", text=["title", "version"])
    assert rows == [("Oak", "v2"), ("Elm", "v2")] * 5


def test_a_file_that_is_cut_short_or_flat_is_refused(tmp_path):
    assert "never closed" in refusal(tmp_path, "a.json", json.dumps(SQUAD)[:-1], records="data")
    assert "Leave out --records" in refusal(tmp_path, "a.csv", "text\na\n", records="data")


ROWS = [("one", "a b/c"), ("two", "test"), ("three", "train")]


@both_ways
@pytest.mark.parametrize("source", ["data", "data/**/*.parquet", "data/label=*/*/*"])
@pytest.mark.parametrize("options", [{}, {"text": "text", "label": "label"}], ids=["chosen", "named"])
def test_a_partition_of_parquet_is_a_column(tmp_path, source, options, stream):
    rows = pa.Table.from_pylist([{"text": text, "label": label, "year": 2024} for text, label in ROWS])
    pq.write_to_dataset(rows, tmp_path / "data", ["label", "year"], use_threads=False)
    write(tmp_path, "data/_SUCCESS", "")
    assert served(tmp_path, source, stream=stream, **options) == ROWS


@both_ways
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "Made on Monday\nnote,x\n{},1\n"), ("a.jsonl", '{{"note": "{}"}}\n'), ("a.txt", "{}\n")],
)
def test_so_is_one_of_any_other_format(tmp_path, name, content, stream):
    for stars, text in ((1, "bad"), (4.5, "good")):
        write(tmp_path, f"data/stars={stars}/{name}", content.format(text))
    text = "text" if name == "a.txt" else "note"
    assert served(tmp_path, "data", text=text, label="stars", stream=stream) == [("bad", 1), ("good", 4.5)]


@both_ways
def test_a_partition_is_chosen_only_as_a_label_by_name(tmp_path, stream):
    for year in (2023, 2024):
        write(tmp_path, f"data/year={year}/a.csv", "x,label\n0.5,1\n")
        write(tmp_path, f"words/year={year}/a.csv", "text\nso\n")
    assert served(tmp_path, "data", stream=stream)[1][0] == [0.5]
    assert served(tmp_path, "data", stream=stream, features=["x", "year"])[1][0] == [0.5, 2024]
    assert served(tmp_path, "words", stream=stream) == [("so",), ("so",)]


def test_the_fingerprint_of_partitions_is_that_of_the_same_rows(tmp_path):
    for label in "ab":
        write(tmp_path, f"data/label={label}/a.csv", "text\nso\n")
    assert load(tmp_path, "data").fingerprint == load(tmp_path, "a.csv", "text,label\nso,a\nso,b\n").fingerprint


@both_ways
def test_a_partition_of_nulls_has_bad_rows_and_splits_stay_apart(tmp_path, stream):
    for folder in ("data/label=A", "data/label=__HIVE_DEFAULT_PARTITION__", "all/split=train", "all/split=test"):
        write(tmp_path, f"{folder}/a.csv", "text\nso\n")
    assert "expected a label but found no value" in refusal(tmp_path, "data", stream=stream)
    assert "do not look like shards" in refusal(tmp_path, "all", stream=stream)


@pytest.mark.parametrize(
    ("argument", "name", "source"),
    [
        ("year=2024/*.csv", "year-2024", "year=2024/*.csv"),
        ("year=*/a.csv", "a", "year=*/a.csv"),
        ("year=2024/missing.csv", "missing", "year=2024/missing.csv"),
        ("train=year=2024/*.csv", "train", "year=2024/*.csv"),
        ("year=*.csv", "year", "*.csv"),
        ("year=2023/*.csv", "year", "2023/*.csv"),
        ("year=*/b.csv", "year", "*/b.csv"),
    ],
)
def test_a_target_with_an_equals_sign_is_a_path_if_there_is_one(tmp_path, monkeypatch, argument, name, source):
    write(tmp_path, "year=2024/a.csv", "")
    write(tmp_path, "2023/b.csv", "")
    monkeypatch.chdir(tmp_path)
    assert {key: target.source for key, target in parse_targets([argument], {})[0].items()} == {name: source}


@both_ways
def test_folders_that_only_sort_the_files_change_no_sample(tmp_path, stream, caplog):
    write(tmp_path, "runs/lr=0.1/a.csv", "x,y,label\n1,2,0\n")
    assert served(tmp_path, "runs/*/a.csv", features="*", stream=stream) == [([1, 2], 0)]
    write(tmp_path, "shop/category=books/a.csv", "text,stars\nfine,4\ngood,4\n")
    assert served(tmp_path, "shop/*/a.csv", stream=stream) == [("fine", 4), ("good", 4)]
    assert served(tmp_path, "shop/*/a.csv", stream=stream, **advised(warnings(caplog)))[0] == ("fine", "books")


@both_ways
def test_files_outside_the_partitions_are_named(tmp_path, stream, caplog):
    for name in ("extra/a.csv", "label=1/a.csv", "label=1/old/a.csv", "label=1/_temporary/a.csv"):
        write(tmp_path, f"all/{name}", "text\nso it is\n")
    assert served(tmp_path, "all", stream=stream) == [("so it is", 1)]
    assert all(name in warnings(caplog) for name in ("extra/a.csv", "label=1/old/a.csv"))
    assert "_temporary" not in warnings(caplog)
    assert served(tmp_path, "all/*/a.csv", stream=stream) == [("so it is",)] * 2
    assert "'label' from the names of folders is left out" in warnings(caplog)
