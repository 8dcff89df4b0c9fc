"""Public datasets and the formats' own test files, read by a second method and compared."""

import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from batchwire.errors import SettingsError
from batchwire_server.sources.registry import DatasetConfig
from batchwire_server.sources.tables.discovery import open_table
from tests.support import real_data
from tests.support.files import batch, load, names, samples, texts
from tests.support.shards import exactly, records, streamed


def test_banking77(tmp_path):
    train = real_data("banking77/train.csv")
    for path, options in ((train, {}), (train.with_name("test.csv"), {"labels_from": str(train)})):
        pipeline = load(tmp_path, path, **options)
        with path.open(newline="", encoding="utf-8") as file:
            expected = [tuple(row) for row in csv.reader(file)][1:]
        assert list(zip(texts(pipeline), names(pipeline), strict=True)) == expected
        assert len(pipeline.label_names) == 77


def test_gsm8k_joined_and_packed(tmp_path):
    path = real_data("gsm8k/test.jsonl")
    expected = ["{question}\n{answer}".format(**json.loads(line)) for line in path.read_text().splitlines()]
    assert texts(load(tmp_path, path, text=["question", "answer"], combine="join")) == expected
    rows = np.array(batch(load(tmp_path, path, text=["question", "answer"], pack=1024))["input_ids"])
    assert rows.shape[1] == 1024
    assert np.count_nonzero(rows) == len("".join(expected).encode())


def test_wnut17(tmp_path):
    path = real_data("wnut17/wnut17train.conll")
    sentences = [[]]
    for line in path.read_text().split("\n"):
        if line.strip():
            sentences[-1].append(line.split("\t"))
        else:
            sentences.append([])
    rows = [{"tokens": [w for w, _ in each], "tags": [t for _, t in each]} for each in sentences if each]
    pipeline = load(tmp_path, path)
    assert pipeline.fingerprint == load(tmp_path, "wnut.jsonl", rows).fingerprint
    tags = [[pipeline.label_names[tag] for tag in sample["labels"] if tag != -100] for sample in samples(pipeline)]
    assert (len(tags), len(pipeline.label_names)) == (3394, 13)
    assert tags == [row["tags"] for row in rows]
    # As a table, it has 263 fields that are a bare quote.
    assert texts(load(tmp_path, path, format="tsv", text=0, label=1)) == [w for row in rows for w in row["tokens"]]


def test_csv_spectrum():
    paths = [path for path in real_data("csv_spectrum/csvs").iterdir() if path.stem != "location_coordinates"]
    assert len(paths) == 11
    for path in paths:
        expected = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_text("utf-8"))
        table = open_table(path, DatasetConfig(), [], print)
        assert [dict(zip(table.columns, row, strict=True)) for row in zip(*table.sample(), strict=True)] == expected


def test_every_column_of_the_parquet_test_files_is_served_whole_or_refused(tmp_path):
    served = 0
    for path in sorted(real_data("parquet_testing").glob("*.parquet")):
        for column in open_table(path, DatasetConfig(), [], print).columns:
            for role in ("text", "tokens", "features"):
                try:
                    pipeline = load(tmp_path, path, label="", **{role: column})
                except SettingsError as error:
                    assert f"{path.name}, row " in str(error)
                    assert repr(column) in str(error)
                else:
                    assert len(pipeline.dataset) == pq.ParquetFile(path).metadata.num_rows
                    served += 1
    assert served > 10


def test_parquet_binary_strings_and_null_pages(tmp_path):
    folder = real_data("parquet_testing")
    plain = load(tmp_path, folder / "alltypes_plain.parquet", text="string_col", label="bool_col")
    assert (texts(plain), plain.labels.tolist()) == (["0", "1"] * 4, [1, 0] * 4)
    assert len(load(tmp_path, folder / "int32_with_null_pages.parquet", features=0, on_error="skip").dataset) == 725


def test_an_image_folder_is_recognised(tmp_path):
    assert len(load(tmp_path, real_data("grocery_photos"), resize=32, crop=32).dataset) == 60


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("banking77/train.csv", {"labels_from": "banking77/categories.json"}),
        ("gsm8k/test.jsonl", {"text": ["question", "answer"]}),
        ("wnut17/wnut17train.conll", {"format": "tsv", "text": 0, "label": ""}),
        ("wnut17/emerging.dev.conll", {"format": "text"}),
        ("wnut17/emerging.dev.conll", {"labels_from": "wnut17/wnut17train.conll"}),
    ],
)
def test_a_stream_gives_the_converted_samples(tmp_path, name, options):
    options = {key: str(real_data(value)) if key == "labels_from" else value for key, value in options.items()}
    table, stream = (load(tmp_path, real_data(name), stream=mode, **options) for mode in (False, True))
    assert exactly(streamed(stream)) == exactly(samples(table))
    assert records(stream.dataset, lambda size: range(0, size, 4099)) == records(stream.dataset)


def test_every_column_of_the_parquet_test_files_streams_as_it_converts(tmp_path):
    def served(path, read, **options):
        try:
            return exactly(read(load(tmp_path, path, label="", on_error="skip", **options)))
        except SettingsError:
            return None

    for path in sorted(real_data("parquet_testing").glob("*.parquet")):
        for column in open_table(path, DatasetConfig(), [], print).columns:
            for role in ("text", "tokens", "features"):
                expected = served(path, samples, **{role: column})
                assert served(path, streamed, stream=True, **{role: column}) == expected, (path.name, column, role)
