"""Untidy tables are read with a warning for what is left out, or refused with the cause."""

import csv
import io
import json

import pyarrow as pa
import pytest
from pyarrow import feather

from batchwire_server.pipeline.streams.sharded import DamagedShard
from tests.support.files import write
from tests.support.shards import parquet
from tests.support.tables import both_ways, refusal, served, warnings

QUOTED = [('She said "no", twice', 0), ('5"', 1), ("plain", 0)]


def with_backslashes(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, doublequote=False, escapechar="\\", **dialect).writerows([("text", "label"), *rows])
    return out.getvalue()


def texts_of(*arguments, **options):
    return [row[0] for row in served(*arguments, **options)]


@both_ways
@pytest.mark.parametrize("dialect", [{"quoting": csv.QUOTE_ALL}, {"quoting": csv.QUOTE_NONNUMERIC, "delimiter": "\t"}])
def test_a_backslash_may_escape_a_quote(tmp_path, dialect, stream):
    rows = [*QUOTED, ("C:\\new\\", 1)]
    assert texts_of(tmp_path, "a.csv", with_backslashes(rows, **dialect), stream=stream) == [text for text, _ in rows]


@both_ways
def test_other_backslashes_stay(tmp_path, stream):
    content = 'text,label\n"see \\"it\\" at \\\\host\\new",0\n'
    assert texts_of(tmp_path, "a.csv", content, stream=stream) == ['see "it" at \\\\host\\new']
    assert texts_of(tmp_path, "b.csv", 'text,label\n"C:\\",0\n"a \\""b",1\n', stream=stream) == ["C:\\", 'a \\"b']


@both_ways
def test_an_escape_that_could_be_text_is_kept_with_a_warning(tmp_path, stream, caplog):
    assert texts_of(tmp_path, "a.csv", with_backslashes(QUOTED[1:]), stream=stream) == ['5\\"', "plain"]
    assert "set --escapes" in warnings(caplog)
    assert texts_of(tmp_path, "a.csv", escapes=True, stream=stream) == ['5"', "plain"]


def test_an_escape_far_down_is_found_or_asked_for(tmp_path):
    content = with_backslashes([("x" * 1100, 0)] * 1100 + QUOTED, quoting=csv.QUOTE_ALL)
    assert texts_of(tmp_path, "a.csv", content)[-2] == '5"'
    with pytest.raises(DamagedShard, match=r"line 1102: .* set --escapes"):
        served(tmp_path, "a.csv", stream=True)
    assert texts_of(tmp_path, "a.csv", stream=True, escapes=True)[-2] == '5"'


SPAM = "v1,v2,,,\n0,see you soon,,,\n1,win a prize, call now,, today\n0,on my way,,,\n"


@both_ways
def test_values_under_unnamed_columns_are_left_out_with_a_warning(tmp_path, stream, caplog):
    assert texts_of(tmp_path, "a.csv", SPAM, stream=stream) == ["see you soon", "win a prize", "on my way"]
    assert "unnamed columns after 'v2': 1. Those values are left out: line 3 has ' call now'" in warnings(caplog)
    assert texts_of(tmp_path, "a.csv", stream=stream, on_error="skip") == ["see you soon", "on my way"]


@both_ways
@pytest.mark.parametrize("row", ["well, no,1", "well, no,1,"])
def test_a_row_that_a_comma_has_shifted_is_still_bad(tmp_path, row, stream):
    content = f"text,label,\na,0,\nb,1,\n{row}\n"
    assert "line 4: the number of fields" in refusal(tmp_path, "a.csv", content, stream=stream)


@both_ways
def test_a_text_that_was_saved_as_a_whole_number(tmp_path, stream):
    rows = [{"text": "Emma"}, {"text": 1984}]
    assert texts_of(tmp_path, "a.jsonl", rows, stream=stream) == ["Emma", "1984"]
    assert texts_of(tmp_path, "b.jsonl", [{"words": ["in", 1984]}], stream=stream) == ["in 1984"]


@both_ways
@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("text,label\none,1\ntwo,2\nTotal,3\n", 4),
        ("id,x,label\n1,5,0\n2,6,1\nGRAND TOTAL:,11,1\n\n", 4),
        ("id,x,label\n1,5,0\n2,6,1\nEast Total,11,1\n4,7,0\n", 4),
        ("text,label\none,1\nSubtotal,1\ntwo,2\n", 3),
        ("id,name,x,label\n1,,5,0\n2,,6,1\n,Average,5.5,1\n", 4),
    ],
)
def test_a_row_of_totals_gets_a_warning(tmp_path, content, line, stream, caplog):
    options = {"features": "x"} if "x,label" in content else {}
    served(tmp_path, "a.csv", content, stream=stream, **options)
    assert f"a.csv, line {line}: the row begins with" in warnings(caplog)


def test_a_stream_warns_of_totals_when_it_comes_to_them(tmp_path, caplog):
    for name, last in (("1", "two"), ("late", "Sum")):
        write(tmp_path, f"{name}.csv", f"text,label\none,1\n{last},2\n")
        write(tmp_path, f"{name}.jsonl", [{"text": "one", "label": 1}, {"text": last, "label": 2}])
    for source, stream, place in (
        ("*.csv", True, "line 3"),
        ("*.jsonl", True, "byte 28"),
        ("*.jsonl", False, "line 2"),
    ):
        caplog.clear()
        served(tmp_path, source, stream=stream)
        assert f"{place}: the row begins with 'Sum'" in warnings(caplog)


def test_a_text_about_totals_gets_none(tmp_path, caplog):
    served(tmp_path, "a.csv", "text,label\nsum,0\nfine,1\nTotal waste,0\n")
    assert not warnings(caplog)


@both_ways
def test_a_path_that_ends_in_a_backslash_swallows_no_bad_row(tmp_path, stream):
    content = 'text,label\n"C:\\a\\",0\nfoo,1\nbar,baz,1\nsize 5",1\n'
    assert texts_of(tmp_path, "a.csv", content, on_error="skip", stream=stream) == ["C:\\a\\", "foo", 'size 5"']


def test_escapes_in_a_tab_file_could_be_text_and_get_a_warning(tmp_path, caplog):
    assert texts_of(tmp_path, "a.tsv", 'text\tlabel\n"G\\"odel"\t0\n') == ['G"odel']
    assert "set --no-quotes" in warnings(caplog)
    assert texts_of(tmp_path, "a.tsv", quotes=False) == ['"G\\"odel"']


@both_ways
def test_a_plain_backslash_far_down_keeps_the_doubled_ones(tmp_path, stream):
    content = 'text,label\n"5\\"",0\n' + f"{'x' * 1100},0\n" * 1100 + "\\\\host\\new,1\n"
    assert texts_of(tmp_path, "a.csv", content, stream=stream)[-1] == "\\\\host\\new"


@both_ways
@pytest.mark.parametrize("name", ["first.parquet", "index.parquet", "first.arrow"])
def test_totals_in_parquet_and_arrow(tmp_path, name, stream, caplog):
    table = pa.table({"x": [1, 2, 3], "label": [0, 1, 1], "shop": ["a", "b", "Total"]})
    if name == "index.parquet":
        table = table.add_column(0, "town", [["c", "d", None]])
        table = table.replace_schema_metadata({"pandas": json.dumps({"index_columns": ["shop"]})})
    if name.endswith(".arrow"):
        feather.write_feather(table, tmp_path / name, compression="uncompressed")
    else:
        write(tmp_path, name, parquet(table))
    renamed = (tmp_path / name).rename(tmp_path / f"{stream}-{name}").name  # A process gives each warning once.
    assert served(tmp_path, renamed, features="x", stream=stream) == [([1], 0), ([2], 1), ([3], 1)]
    assert f"{name}, row 3: the row begins with 'Total'" in warnings(caplog)


def test_a_total_of_all_regions(tmp_path, caplog):
    served(tmp_path, "a.csv", "year,region,x,label\n2020,east,2,0\nTotal,All,2,0\n", features="x")
    assert "line 3: the row begins with 'Total'" in warnings(caplog)


FRAMES = {
    "columns": {"x": {"1": 0.5, "0": 1.5}, "label": {"0": 0, "1": 1}},
    "index": {"1": {"x": 0.5, "label": 1}, "0": {"label": 0, "x": 1.5}},
    "split": {"columns": ["x", "label"], "index": [1, 0], "data": [[0.5, 1], [1.5, 0]]},
    "table": {
        "schema": {"fields": []},
        "data": [{"index": 1, "x": 0.5, "label": 1}, {"index": 0, "x": 1.5, "label": 0}],
    },
}


@both_ways
@pytest.mark.parametrize("orient", FRAMES)
def test_a_frame_that_pandas_saved_as_one_object(tmp_path, orient, stream):
    for indent in (None, 2):
        content = json.dumps(FRAMES[orient], indent=indent)
        assert served(tmp_path, f"{indent}.json", content, stream=stream) == [([0.5], 1), ([1.5], 0)]


@pytest.mark.parametrize("frame", [{"x": {"a": 1}, "label": {"a": 0}}, {"0": {"0": 1}}, {"pos": ["a"], "neg": ["b"]}])
def test_an_object_whose_rows_could_lie_either_way_is_refused(tmp_path, frame):
    assert 'orient="records", lines=True' in refusal(tmp_path, "a.json", json.dumps(frame))
