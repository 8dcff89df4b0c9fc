"""The same table gives the same samples however it was saved, or a message with the file, line and cause."""

import bz2
import csv
import gzip
import io
import json
import logging
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire.errors import SettingsError
from batchwire_server.sources.files import MAX_ROW_SIZE
from batchwire_server.sources.registry import DatasetConfig
from batchwire_server.sources.tables.discovery import open_table
from batchwire_server.sources.tables.formats import json_scanner
from tests.support.files import load, names, texts, write

ROWS = [("un café noir", "drink"), ("Well, where is my card?", "card"), ('She said "no" twice', "drink")]
RUSSIAN = "жизнь"
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def table(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows] if header else rows)
    return out.getvalue()


def arrow_bytes(write_to):
    sink = pa.BufferOutputStream()
    write_to(sink, pa.Table.from_pylist(RECORDS))
    return sink.getvalue().to_pybytes()


def ipc(new):
    def write_to(sink, data):
        with new(sink, data.schema) as writer:
            writer.write_table(data, max_chunksize=2)

    return arrow_bytes(write_to)


CSV = table()
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
PARQUET = arrow_bytes(lambda sink, data: pq.write_table(data, sink, row_group_size=2))
SAVED = {
    "plain.csv": CSV,
    "CAPITALS.CSV": CSV,
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "raw.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "crlf.csv": table(lineterminator="\r\n"),
    "cr.csv": table(lineterminator="\r"),
    "no-last-line-end.csv": CSV.rstrip(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-no-bom.csv": CSV.encode("utf-16-be"),
    "cp1252.csv": CSV.encode("cp1252"),
    "blank-rows.csv": "\n" + CSV.replace("card\n", "card\n\n   \n,\n") + ",\n\n",
    "title.csv": "Support export,\n\nMade on Monday\n" + CSV,
    "two-row-header.csv": "Details,Values\n" + CSV,
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "header-case.csv": table(header=(" TEXT ", "Label ")),
    "trailing-separator.csv": CSV.replace("\n", ",\n"),
    "reordered.csv": table([(at, *row[::-1]) for at, row in enumerate(ROWS)], ("", "label", "text")),
    "label-spaces.csv": CSV.replace(",card", ", card "),
    "a.csv.gz": gzip.compress(CSV[:30].encode()) + gzip.compress(CSV[30:].encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "a.jsonl": JSONL,
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "utf16.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(RECORDS),
    "a.parquet": PARQUET,
    "a.parquet.gz": gzip.compress(PARQUET),
    "parquet-without-extension": PARQUET,
    "file.arrow": ipc(pa.ipc.new_file),
    "stream.arrow": ipc(pa.ipc.new_stream),
}


@pytest.mark.parametrize("options", [{}, {"text": "text", "label": "label"}], ids=["chosen", "named"])
@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_samples(tmp_path, name, options):
    pipeline = load(tmp_path, name, SAVED[name], **options)
    assert list(zip(texts(pipeline), names(pipeline), strict=True)) == ROWS
    assert pipeline.fingerprint == load(tmp_path, "clean.csv", CSV).fingerprint


def test_a_spreadsheets_tab_separated_txt_is_a_table_when_columns_are_named(tmp_path):
    pipeline = load(tmp_path, "a.txt", table(delimiter="\t").encode("utf-16"), text="text", label="label")
    assert names(pipeline) == ["drink", "card", "drink"]


def test_text_lines_are_kept_as_they_are(tmp_path, caplog):
    caplog.set_level(logging.INFO, "batchwire")
    assert texts(load(tmp_path, "a.txt", ' one, "1"\r\n\ntwo\u2028too\rthree')) == [
        ' one, "1"',
        "two\u2028too",
        "three",
    ]
    assert "blank lines left out: 1" in caplog.text


@pytest.mark.parametrize("options", [{}, {"text": 0, "label": 1}, {"header": False}])
@pytest.mark.parametrize("above", ["", "sep=,\n"])
def test_a_file_with_no_header_keeps_its_first_row(tmp_path, above, options):
    assert texts(load(tmp_path, "a.csv", above + table(header=None), **options)) == [text for text, _ in ROWS]


def test_positions_do_not_turn_a_header_into_data(tmp_path):
    assert len(load(tmp_path, "a.csv", table(header=("question", "intent")), text=0, label=1).dataset) == 3


def test_a_first_row_that_could_be_either_asks(tmp_path):
    content = "apple,red\npear,green\nplum,blue\n"
    with pytest.raises(SettingsError, match=r"line 1: cannot tell .* --header or --no-header"):
        load(tmp_path, "a.csv", content, text=0)
    assert texts(load(tmp_path, "a.csv", content, text=0, header=True)) == ["pear", "plum"]
    assert texts(load(tmp_path, "a.csv", content, text=0, header=False, skip_lines=2)) == ["plum"]


def test_words_for_nothing_stay_text(tmp_path):
    words = ["NA", "null", "None", "", "007", "nan"]
    pipeline = load(tmp_path, "a.csv", table([(word, word or "NA") for word in words]), text="text", label="label")
    assert texts(pipeline) == words
    assert pipeline.label_names == ["007", "NA", "None", "nan", "null"]
    assert texts(load(tmp_path, "b.csv", table([(word,) for word in words], ("text",)))) == words


def test_a_200_kb_field_loads(tmp_path):
    long = 'word, "quoted"\n' * 14_000
    assert texts(load(tmp_path, "a.csv", table([(long, "a"), ("short", "b")]))) == [long, "short"]


@pytest.mark.parametrize(
    "rows",
    [['"never closed', "plain", "last"], ['"opens here', "plain", 'closes at 5"'], ['"Yes" he said', "plain", '"']],
)
def test_stray_quotes_in_a_tsv_swallow_no_row(tmp_path, rows):
    assert texts(load(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{row}\ta\n" for row in rows))) == rows


def test_quoted_line_ends_in_a_tsv_stay_in_their_field(tmp_path):
    assert texts(load(tmp_path, "a.tsv", table([("a\nb", "x"), ("c", "y")], delimiter="\t"))) == ["a\nb", "c"]


def test_prose_with_a_comma_on_each_line_is_one_row(tmp_path):
    assert texts(load(tmp_path, "a.csv", table([("Hi, you\nthere", "x"), ("c", "y")]))) == ["Hi, you\nthere", "c"]


def test_quotes_can_be_declared_plain_text(tmp_path):
    assert texts(load(tmp_path, "a.csv", 'text,label\n"one,a\ntwo",a\n', quotes=False)) == ['"one', 'two"']


FAULTS = [
    (
        "a.tsv",
        'text\tlabel\n"one\ta\ntwo\n',
        r"a.tsv, line 2: a quote .* line 3 fails: the number of fields is 1, not 2",
    ),
    ("a.csv", 'text,label\n"a\nb",x\nc, d,y\n', r"a.csv, line 4: the number of fields is 3, not 2"),
    ("a.csv", 'text,label\nok,a\n"open,a\nnext,b\n', r"line 3: a quote opens .* never closed"),
    ("a.csv", 'text,label\nok,a\n"open,a\nnext,b\n5",b\n', r"line 3: a quote opens here and closes on line 5"),
    ("a.csv", 'text,label\n"Yes" he said,a\n', r"line 2: .* closes in the middle of a field"),
    ("a.csv", CSV + CSV, r"line 5: the header is repeated"),
    ("a.csv", CSV + "no label,\n", r"line 5: column 'label': expected a label but found no value"),
    ("a.csv", CSV.encode() + "thé,a\n".encode("cp1252"), r"line 5: the text is not valid utf-8"),
    ("a.csv", f"text,label\nok,a\n{RUSSIAN},a\n".encode("cp1251"), r"line 3: .* set --encoding"),
    ("a.csv", "text,text,label\na,b,c\n", r"2 columns named 'text'"),
    ("a.csv", "body,label\na,b\n", r"no column 'text'. Its columns are 'body', 'label'"),
    ("a.csv", "text,label\n", r"has no rows"),
    ("a.csv", "", r"has no rows"),
    ("a.csv", b"PK\x03\x04rest", r"spreadsheet or a zip"),
    ("a.csv", b"\x00\x01\x00\x00" * 50, r"not a text, Parquet or Arrow file"),
    ("a.csv.gz", gzip.compress(CSV.encode())[:-12], r"damaged or cut short"),
    ("a.jsonl.zst", SAVED["a.jsonl.zst"][:-5], r"damaged or cut short"),
    ("a.parquet", PARQUET[:-20], r"Cannot read .*a.parquet as Parquet"),
    ("a.jsonl", JSONL + '{"text": "cut', r"line 4: not valid JSON"),
    ("a.jsonl", JSONL + '{"label": "a"}', r"line 4: column 'text': expected text but found no value"),
    ("a.jsonl", JSONL + '{"text": 3.10, "label": "a"}', r"line 4: column 'text': .* 3.1, .* Save it as a string"),
    ("a.jsonl", JSONL + '{"text": "\\ud83d", "label": "a"}', r"line 4: .* surrogate"),
    ("a.jsonl", JSONL + '{"x": ' + "[" * 70 + "]" * 70 + "}", r"line 4: .* limit of 64 levels"),
    ("a.json", "[" * 100_000, r"line 1: .* limit of 64 levels"),
    ("a.json", json.dumps(RECORDS, indent=1)[:-2], r"line 13: the array is never closed"),
    ("a.json", json.dumps(RECORDS, indent=1).replace('"card"', "card"), r"line 8: not valid JSON"),
    ("a.json", '{"text": ["a", "b"], "label": [0, 1]}', r"line 1: found an object that is not a row"),
    ("a.json", "// exported\n" + json.dumps(RECORDS), r"line 1: '// exported' is not JSON"),
    ("a.json", json.dumps({"data": RECORDS}, indent=1), r"set --records data\."),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[message for *_, message in FAULTS])
def test_a_fault_names_its_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(SettingsError, match=message) as caught:
        load(tmp_path, name, content, text="text", label="label")
    assert name in str(caught.value)


@pytest.mark.parametrize(("name", "start"), [("a.txt", ""), ("a.csv", "text\n"), ("a.json", '["')])
def test_a_row_past_the_limit_is_refused(tmp_path, name, start):
    with pytest.raises(SettingsError, match=r"line [12]: .*limit of 16,777,216"):
        load(tmp_path, name, start + "x" * (MAX_ROW_SIZE + 10))


def test_another_encoding_can_be_named(tmp_path):
    assert texts(load(tmp_path, "a.csv", f"text\n{RUSSIAN}\n".encode("cp1251"), encoding="cp1251")) == [RUSSIAN]


def test_the_only_accent_may_come_after_the_first_block(tmp_path):
    assert texts(load(tmp_path, "a.txt", (("x" * 99_999 + "\n") * 11 + "café").encode("cp1252")))[-1] == "café"


def test_bad_rows_are_skipped_only_on_request_and_counted_on_every_start(tmp_path, caplog):
    write(tmp_path, "a.csv", "text,label\none,a\ntwo\nthree,\nfour,b\n")
    for _ in range(2):
        caplog.clear()
        assert texts(load(tmp_path, "a.csv", on_error="skip")) == ["one", "four"]
        assert "Bad rows skipped: 2" in caplog.text
        assert "line 3" in caplog.text


def test_shards_are_read_in_natural_order_and_may_differ_in_layout(tmp_path):
    write(tmp_path, "data [v1]/part-10.csv", "Label;Text\nb;ten\n")
    write(tmp_path, "data [v1]/part-2.csv", "text,label\ntwo,c\n")
    write(tmp_path, "data [v1]/part-3.csv", "")
    write(tmp_path, "data [v1]/part-1.csv", "text,label\n")
    write(tmp_path, "data [v1]/README.txt", "Not data")
    for source in ("data [v1]", "data [v1]/*.csv"):
        pipeline = load(tmp_path, source)
        assert (texts(pipeline), names(pipeline)) == (["two", "ten"], ["c", "b"])


def test_a_folder_never_merges_training_and_test_files(tmp_path):
    write(tmp_path, "data/train.csv", CSV)
    write(tmp_path, "data/test.csv", CSV)
    with pytest.raises(SettingsError, match="do not look like shards"):
        load(tmp_path, "data")


@pytest.mark.parametrize(("source", "message"), [("none.csv", "There is no file"), ("*.csv", "No file matches")])
def test_a_missing_source_is_named(tmp_path, source, message):
    with pytest.raises(SettingsError, match=message):
        load(tmp_path, source)


def read_back(folder, name, content):
    found = open_table(write(folder, name, content), DatasetConfig(), ["text", "label"], print)
    return [tuple(cells) for _, cells in found.rows([0, 1], lambda _: None)]


CELLS = st.lists(
    st.tuples(st.text(',;"\t\r\n é\\[]{}', max_size=8), st.sampled_from(["a", "b"])), min_size=1, max_size=6
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(CELLS, st.sampled_from(",;|"))
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator):
    content = table(rows, delimiter=separator, lineterminator="\r\n")
    assert read_back(tmp_path_factory.getbasetemp(), "written.csv", content) == rows


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(CELLS, st.integers(8, 60), st.sampled_from([None, 1]))
def test_a_json_array_may_be_cut_into_blocks_anywhere(tmp_path_factory, rows, block, indent):
    content = json.dumps([{"text": text, "label": label, "n": -1.5e10} for text, label in rows], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_scanner, "BLOCK_BYTES", block)
        assert read_back(tmp_path_factory.getbasetemp(), "written.json", content) == rows
