"""Tables of numbers: which columns are features, in which order, and what stands for a category or a gap."""

import json
import logging
import math
from itertools import permutations

import pytest

from batchwire_server.config.targets import parse_targets
from batchwire_server.worker.targets import load_targets
from tests.support.files import load, samples, serve, write
from tests.support.shards import parquet, streamed
from tests.support.tables import advised, both_ways, refusal, served, warnings

INDEX = [7, 2, 9, 0, 4, 1, 8, 3, 6, 5]
FRAME = [{"x": at / 2 + 0.25, "y": at % 3, "label": int(at > 4)} for at in INDEX]
EXPECTED = [([row["x"], row["y"]], row["label"]) for row in FRAME]


def as_csv(rows, header=True):
    lines = [list(rows[0])] * header + [row.values() for row in rows]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def indexed(name, index=INDEX):
    return [{name: at, **row} for at, row in zip(index, FRAME, strict=True)]


def from_pandas(name, index=INDEX):
    return parquet(indexed(name, index), {"pandas": json.dumps({"index_columns": [name]})})


BOOKKEEPING = {
    "unnamed.csv": as_csv(indexed("")),
    "joined.csv": as_csv(indexed("", [0, 1, 2, 3, 4] * 2)),
    "saved-twice.csv": as_csv([{"Unnamed: 0.1": 1, **row} for row in indexed("Unnamed: 0")]),
    "two-levels.csv": as_csv([{"": "a", **row} for row in indexed(" ")]),
    "r.csv": as_csv(indexed('""', [f'"car {at}"' for at in INDEX])),
    "passengers.csv": as_csv(indexed("PassengerId")),
    "counted.csv": as_csv(indexed("No.")),
    "reset.jsonl": [{"level_0": 9 - row["index"], **row} for row in indexed("index")],
    "datasets.jsonl": indexed("__index_level_0__"),
    "unnamed.parquet": from_pandas("__index_level_0__"),
    "named.parquet": from_pandas("visit", [at * 11 for at in INDEX]),
}


@both_ways
@pytest.mark.parametrize("name", BOOKKEEPING)
def test_bookkeeping_is_no_feature_and_is_named(tmp_path, name, stream, caplog):
    caplog.set_level(logging.INFO, "batchwire")
    for options in ({}, {"features": "*"}):
        caplog.clear()
        assert served(tmp_path, name, BOOKKEEPING[name], stream=stream, **options) == EXPECTED
        assert "being row numbers or ids" in caplog.text


def test_an_index_in_a_file_with_no_header_or_by_request(tmp_path):
    assert served(tmp_path, "a.csv", as_csv(indexed(""), header=False), label=3) == EXPECTED
    assert served(tmp_path, "a.parquet", from_pandas("visit"), features=["visit", "y"])[0][0] == [7, 1]


def test_an_index_is_no_label_and_hides_none(tmp_path):
    rows = [{"text": "so", "mood": at % 2, "__index_level_0__": at // 2} for at in range(4)]
    assert served(tmp_path, "a.jsonl", rows)[:2] == [("so", 0), ("so", 1)]
    assert served(tmp_path, "b.csv", ",text\n0,so\n1,it\n0,is\n") == [("so",), ("it",), ("is",)]


@both_ways
def test_a_count_under_another_name_stays_with_a_warning(tmp_path, stream, caplog):
    assert served(tmp_path, "a.csv", as_csv(indexed("sample", range(10))), stream=stream)[0][0] == [0, 3.75, 1]
    assert "'sample' has another whole number in each row" in warnings(caplog)
    assert served(tmp_path, "b.csv", as_csv(indexed("day")), features="*", stream=stream)[0][0] == [7, 3.75, 1]
    assert "'day' has another whole number in each row" in warnings(caplog)


@both_ways
def test_a_shuffled_index_with_a_name_is_left_out_with_a_warning(tmp_path, stream, caplog):
    assert served(tmp_path, "a.csv", as_csv(indexed("visit")), stream=stream) == EXPECTED
    assert "ids: 'visit'" in warnings(caplog)
    part = [{"case": at * 37 % 101, "x": 1, "label": 0} for at in range(60)]
    assert served(tmp_path, "b.csv", as_csv(part), stream=stream)[0] == ([1], 0)
    assert served(tmp_path, "c.csv", as_csv(indexed("area", [at * 90 for at in INDEX])), stream=stream)[0][0][0] == 630


@pytest.mark.parametrize("values", [[2020, 2021] * 5, [at + 0.5 for at in INDEX]])
def test_a_real_column_that_was_made_the_index_stays(tmp_path, values, caplog):
    assert served(tmp_path, "a.parquet", from_pandas("year", values))[0][0] == [values[0], 3.75, 1]
    assert "'year' is the saved index" in warnings(caplog)


def test_numbers_that_are_only_named_like_bookkeeping(tmp_path, caplog):
    rows = [{"x": 1, "NO": at % 25, "heat_index": at % 25, "label": 0} for at in range(30)]
    assert served(tmp_path, "a.csv", as_csv(rows))[5][0] == [1, 5]
    assert "ids: 'heat_index'" in warnings(caplog)


def test_reviews_that_are_called_remarks_are_the_text(tmp_path, caplog):
    content = "remarks,stars,label\na fine old house,5,1\nfar too cold,1,0\n"
    assert served(tmp_path, "a.csv", content) == [("a fine old house", 1), ("far too cold", 0)]
    assert "the numbers are not" in warnings(caplog)


def test_a_measure_that_is_called_an_index_is_a_feature(tmp_path):
    assert served(tmp_path, "a.csv", "heat_index,x,label\n30.5,1,0\n28.25,2,1\n")[0][0] == [30.5, 1]


PASSENGERS = "Survived,Sex,Age\n0,male,22\n1,female,38\n1,female,\n0,male,30\n"
CODED = [([0, 1, 22], 0), ([1, 0, 38], 1), ([1, 0, 30], 1), ([0, 1, 30], 0)]


@both_ways
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label": "Survived"},
        {"label": 0, "features": ["Sex", "Age"]},
        {"label": 0, "features": "*", "on_error": "skip"},
    ],
)
def test_the_error_names_options_for_categories_and_gaps(tmp_path, options, stream):
    message = refusal(tmp_path, "a.csv", PASSENGERS, stream=stream, **options)
    assert "skip" not in message.replace(str(tmp_path), "")
    assert served(tmp_path, "a.csv", stream=stream, **options, **advised(message)) == CODED


@both_ways
def test_the_advice_covers_a_whole_file_with_names_tickets_and_a_rare_category(tmp_path, stream):
    rows = [
        {"PassengerId": at, "Name": f"Mr. No {at}", "Port of call": "Cork" if at % 2 else "'Le Havre, FR'"}
        | {"Ticket": at if at % 4 else f"A/{at}", "Age": 20 if at % 5 else "NA", "Survived": at % 2}
        for at in range(1100)
    ]
    rows[-1]["Port of call"] = "Brest"
    message = refusal(tmp_path, "a.csv", as_csv(rows).replace("'", '"'), label="Survived", stream=stream)
    found = served(tmp_path, "a.csv", label="Survived", stream=stream, **advised(message))
    assert (len(found), found[0], found[-1]) == (1100, ([0, 0, 1, 20], 0), ([1, 0, 0, 20], 1))


@both_ways
def test_a_validation_file_is_coded_as_the_training_file_is(tmp_path, stream):
    options = advised(refusal(tmp_path, "train.csv", PASSENGERS)) | {"stream": stream}
    assert served(tmp_path, "val.csv", "Survived,Sex,Age\n0,male,?\n1,,2\n", **options) == [
        ([0, 1, 30], 0),
        ([0, 0, 2], 1),
    ]
    assert served(tmp_path, "bare.csv", "Survived,Sex,Age\n1,,\n", **options) == [([0, 0, 30], 1)]
    message = refusal(tmp_path, "test.csv", "Survived,Sex,Age\n0,male,1\n1,other,2\n", **options)
    assert "line 3: column 'Sex'" in message
    assert served(tmp_path, "test.csv", **options | advised(message))[1][0] == [0, 0, 1, 2]


@both_ways
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "x,y,label\n1,4,0\nN/A,6,1\n3,,0\n"),
        ("a.jsonl", [{"x": 1, "y": 4, "label": 0}, {"x": None, "y": 6, "label": 1}, {"x": 3, "label": 0}]),
        ("a.parquet", parquet([{"x": x, "y": y, "label": 0} for x, y in ((1, 4), (math.nan, 6), (3, None))])),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_a_gap_is_a_bad_row_until_it_is_filled(tmp_path, name, content, stream):
    message = refusal(tmp_path, name, content, stream=stream)
    assert [row[0] for row in served(tmp_path, name, stream=stream, **advised(message))] == [[1, 4], [2, 6], [3, 5]]
    _, (first, _), (last, _) = served(tmp_path, name, stream=stream, missing=["y=-1", "nan"])
    assert (math.isnan(first[0]), last) == (True, [3, -1])


def test_the_options_as_toml_tables_and_when_they_are_wrong(tmp_path):
    write(tmp_path, "a.csv", PASSENGERS)
    assert served(tmp_path, "a.csv", label=0, categories={"sex": ["female", "male"]}, missing={"Age": 30}) == CODED
    options = {"label": 0, "missing": 30}
    assert (
        served(tmp_path, "a.csv", **options, **advised(refusal(tmp_path, "a.csv", categories="Sex", **options)))
        == CODED
    )
    options = {"label": 0, "categories": "Sex=female,male"}
    assert "takes a number or nan" in refusal(tmp_path, "a.csv", missing="mean", **options)
    assert "not among the features" in refusal(tmp_path, "a.csv", missing="Survived=0", **options)
    assert "'male' twice" in refusal(tmp_path, "a.csv", label=0, categories="Sex=male,male")


@both_ways
def test_free_text_is_no_feature(tmp_path, stream):
    content = "x,name,label\n1,Ann the 1st,0\n2,Bo the 2nd,1\n"
    message = refusal(tmp_path, "a.csv", content, features=["x", "name"], stream=stream)
    assert "line 2: column 'name': expected a number but found 'Ann the 1st'. Most rows" in message
    assert served(tmp_path, "a.csv", features="*", stream=stream) == [([1], 0), ([2], 1)]


def test_skipping_is_advised_only_where_it_leaves_rows(tmp_path):
    assert "--on-error" not in refusal(tmp_path, "a.csv", "ids,label\n[-1],0\n[-2],1\n", tokens="ids")
    message = refusal(tmp_path, "b.csv", "ids,label\n[-1],0\n[97],1\n", tokens="ids")
    assert served(tmp_path, "b.csv", tokens="ids", **advised(message)) == [("a", 1)]


@both_ways
@pytest.mark.parametrize(("name", "remarks"), [("Remarks", "fine by me"), ("Anything else", "")])
def test_remarks_beside_numbers_are_left_out_with_a_warning(tmp_path, name, remarks, stream, caplog):
    rows = [{**row, name: "check this one" if at == 3 else remarks} for at, row in enumerate(FRAME)]
    assert served(tmp_path, "a.csv", as_csv(rows), stream=stream) == EXPECTED
    assert f"The text in {name!r} is left out" in warnings(caplog)


@both_ways
def test_remarks_are_not_taken_for_the_text(tmp_path, stream):
    message = refusal(tmp_path, "a.csv", "x,label,Remarks\n1.5,0,\n2,1,ask Jo again\n", stream=stream)
    assert served(tmp_path, "a.csv", stream=stream, **advised(message)) == [([1.5], 0), ([2], 1)]


@both_ways
def test_lists_of_objects_are_not_passed_over_in_silence(tmp_path, stream, caplog):
    article = {"title": "Oak", "paragraphs": [{"context": "one"}]}
    message = refusal(tmp_path, "a.json", json.dumps({"version": "v2", "data": [article]}), stream=stream)
    assert served(tmp_path, "a.json", stream=stream, text="context", **advised(message, 1)) == [("one",)]
    assert served(tmp_path, "a.jsonl", [article] * 2, stream=stream) == [("Oak",)] * 2
    assert advised(warnings(caplog)) == {"records": "paragraphs"}


@both_ways
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1250.75", "$1,250.50", "-$3", "($4.50)", "$ 5", "6"], [1250.75, 1250.5, -3, -4.5, 5, 6]),
        (["1.250,75 €", "3,50\u00a0€"], [1250.75, 3.5]),
        (["12.5%", "50 %", "0"], [0.125, 0.5, 0]),
    ],
)
def test_amounts_and_percentages_are_numbers(tmp_path, cells, values, stream):
    content = "x,label\n" + "".join(f'"{cell}","{cell}"\n' for cell in cells)
    assert served(tmp_path, "a.csv", content, stream=stream) == [([value], value) for value in values]


@both_ways
@pytest.mark.parametrize("cells", [("$1", "$2", "€3"), ("1%", "2%", "3")])
def test_a_column_has_one_unit(tmp_path, cells, stream):
    content = "x,label\n" + "".join(f"{cell},0\n" for cell in cells)
    assert f"line 4: column 'x': {cells[2]!r} is not in" in refusal(tmp_path, "a.csv", content, stream=stream)


def test_a_few_recurring_prices_stay_classes(tmp_path):
    assert load(tmp_path, "a.csv", "text,label\n" + "so,$9.99\nit,$19.99\n" * 2).label_names == ["$19.99", "$9.99"]


@both_ways
@pytest.mark.parametrize("options", [{}, {"features": ["*"]}])
def test_datasets_of_one_server_share_the_order_of_their_features(tmp_path, options, stream):
    train = write(tmp_path, "train.csv", "b,a,label\n1,2,0\n")
    val = write(tmp_path, "val.jsonl", [{"label": 0, "A": 2, "B": 1}])
    other = write(tmp_path, "other.csv", "a,b,c,label\n1,2,3,0\n")
    targets, _ = parse_targets(list(map(str, (train, val, other))), {"stream": stream, **options})
    loaded = load_targets(targets, tmp_path / "cache")
    found = [(streamed if stream else samples)(pipeline)[0]["features"].tolist() for pipeline in loaded.values()]
    assert found == [[1, 2], [1, 2], [1, 2, 3]]


@both_ways
@pytest.mark.parametrize("label", [1, 0.5])
def test_a_file_served_alone_takes_the_order_of_its_training_file(tmp_path, label, stream):
    options = {"labels_from": str(write(tmp_path, "train.csv", f"b,a,label\n1,2,{label}\n")), "stream": stream}
    assert served(tmp_path, "val.csv", f"a,b,label\n2,1,{label}\n", **options) == [([1, 2], label)]
    assert served(tmp_path, "val.csv", features=["a", "b"], **options) == [([2, 1], label)]


def first_features(folder, *arguments, **options):
    read = streamed if options.get("stream") else samples
    return [read(pipeline)[0]["features"].tolist() for pipeline in serve(folder, *arguments, **options).values()]


@both_ways
def test_an_order_that_rests_on_another_dataset_gets_a_warning(tmp_path, stream, caplog):
    write(tmp_path, "one.csv", "b,a,label\n1,2,0\n")
    write(tmp_path, "two.csv", "a,b,label\n2,1,0\n")
    assert first_features(tmp_path, "one.csv", "two.csv", labels_from="one.csv", stream=stream) == [[1, 2]] * 2
    assert "alone" not in warnings(caplog)
    assert first_features(tmp_path, "one.csv", "two.csv", stream=stream) == [[1, 2]] * 2
    assert "one.csv has them: 'b', 'a'. Served alone, it would differ" in warnings(caplog)


@pytest.mark.parametrize("names", list(permutations(["test", "train", "val"])))
def test_a_file_and_its_training_file_agree_whatever_else_is_served(tmp_path, names, caplog):
    write(tmp_path, "train.csv", "a,b,c,label\n1,2,3,0\n")
    write(tmp_path, "val.csv", "b,c,a,label\n2,3,1,0\n")
    write(tmp_path, "test.csv", "c,a,b,label\n3,1,2,0\n")
    extra = {"val": 'labels_from = "train.csv"\n'}
    write(tmp_path, "a.toml", "".join(f'[datasets.{n}]\nsource = "{n}.csv"\n{extra.get(n, "")}' for n in names))
    found = dict(zip(names, first_features(tmp_path, "a.toml"), strict=True))
    assert found["val"] == found["train"]
    assert found["test"] == found["train"] or "test.csv is not" in warnings(caplog)


@both_ways
def test_a_small_file_keeps_a_feature_that_looks_like_an_id_there(tmp_path, stream):
    rows = [{"x": 0.5, "zoneId": 3 + at % 4, "label": 0} for at in range(8)]
    train = write(tmp_path, "train.csv", as_csv(rows))
    assert served(tmp_path, "val.csv", as_csv(rows[:3]), labels_from=str(train), stream=stream)[0][0] == [0.5, 3]
    assert first_features(tmp_path, "train.csv", "val.csv", stream=stream) == [[0.5, 3]] * 2


@both_ways
@pytest.mark.parametrize("cell", ["50%", "€50"])
def test_a_unit_that_the_first_rows_lack_is_a_bad_row(tmp_path, cell, stream):
    write(tmp_path, "1.csv", "x,label\n50,0\n")
    write(tmp_path, "2.csv", f"x,label\n{cell},0\n")
    assert f"line 2: column 'x': {cell!r} is in" in refusal(tmp_path, "*.csv", stream=stream)


def test_true_and_false_are_the_same_categories_in_any_format(tmp_path):
    rows = [{"paid": True, "label": 0}, {"paid": False, "label": 1}]
    for name, content in (("a.csv", as_csv(rows)), ("a.parquet", parquet(rows))):
        assert served(tmp_path, name, content, categories="paid=False,True") == [([0, 1], 0), ([1, 0], 1)]
