"""From columns to the fields of a batch."""

import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from batchwire.errors import SettingsError
from batchwire_server.sources.tables.table import SAMPLE_ROWS
from tests.support.files import batch, load, names, samples, texts, word_piece, write


@pytest.fixture
def tokenizer(tmp_path):
    return word_piece(tmp_path)


def test_text_and_classes(tmp_path, tokenizer):
    pipeline = load(tmp_path, "a.csv", "text,label\nnew yorker is big,place\na,letter\n", tokenizer=tokenizer)
    assert batch(pipeline) == {
        "input_ids": [[1, 4, 5, 6, 7, 8, 2], [1, 9, 2, 3, 3, 3, 3]],
        "attention_mask": [[1] * 7, [1, 1, 1, 0, 0, 0, 0]],
        "labels": [1, 0],
    }
    collated = pipeline.collate_fn([pipeline.dataset[0], pipeline.dataset[-1]])
    assert type(collated) is dict
    assert {value.dtype for value in collated.values()} == {torch.int64}
    assert (pipeline.lengths.tolist(), pipeline.label_names) == ([7, 3], ["letter", "place"])
    assert pipeline.decode([1, 5, 6, 99]) == ["[CLS]", "york", "##er", "<99>"]
    with pytest.raises(IndexError):
        pipeline.dataset[2]


def test_bytes_need_no_tokenizer(tmp_path):
    pipeline = load(tmp_path, "a.txt", "aé\nb\n")
    assert batch(pipeline) == {"input_ids": [[97, 195, 169], [98, 0, 0]], "attention_mask": [[1, 1, 1], [1, 0, 0]]}
    assert pipeline.decode([97, 195, 169, 195]) == ["a", "é", "", "<C3>"]


def test_cutting_keeps_special_tokens_and_is_counted(tmp_path, tokenizer, caplog):
    caplog.set_level(logging.INFO, "batchwire")
    pipeline = load(tmp_path, "a.txt", "new york is big\nis big\n", tokenizer=tokenizer, max_length=4)
    assert batch(pipeline)["input_ids"] == [[1, 4, 5, 2], [1, 7, 8, 2]]
    assert "cut to 4 tokens: 1." in caplog.text
    with pytest.raises(SettingsError, match="no room beside 2 special tokens"):
        load(tmp_path, "a.txt", tokenizer=tokenizer, max_length=2)


def test_two_texts_and_a_label_are_a_pair(tmp_path, tokenizer):
    write(tmp_path, "a.jsonl", [{"a": "new york", "b": "big", "label": 1}])
    found = batch(load(tmp_path, "a.jsonl", text=["a", "b"], tokenizer=tokenizer))
    assert (found["input_ids"], found["token_type_ids"]) == ([[1, 4, 5, 2, 8, 2]], [[0, 0, 0, 0, 1, 1]])
    assert batch(load(tmp_path, "a.jsonl", text=["a", "b"], max_length=7))["input_ids"] == [list(b"new\xffbig")]


def test_triplets_are_tokenized_and_padded_apart(tmp_path):
    content = "Anchor,positive,negative\na,bb,c\naaa,b,c\n"
    pipeline = load(tmp_path, "a.csv", content, text=["anchor", "positive", "negative"])
    assert batch(pipeline) == {
        "anchor_input_ids": [[97, 0, 0], [97, 97, 97]],
        "anchor_attention_mask": [[1, 0, 0], [1, 1, 1]],
        "positive_input_ids": [[98, 98], [98, 0]],
        "positive_attention_mask": [[1, 1], [1, 0]],
        "negative_input_ids": [[99], [99]],
        "negative_attention_mask": [[1], [1]],
    }
    assert pipeline.lengths.tolist() == [2, 3]


def test_packing_joins_columns_and_ends_each_document(tmp_path, tokenizer):
    write(tmp_path, "a.jsonl", [{"q": "a", "r": "big", "label": 0}, {"q": "is", "r": "a", "label": 1}])
    found = batch(load(tmp_path, "a.jsonl", text=["q", "r"], tokenizer=tokenizer, pack=10))
    (row,) = found["input_ids"]
    assert sorted([row[:5], row[5:]]) == [[1, 7, 9, 2, 10], [1, 9, 8, 2, 10]]


@pytest.mark.parametrize(
    "cell", ["[1, 2, 70000]", "[1 2 70000]", "[    1     2\n 70000]", "1 2 70000", "[1.0, 2, 7e4]"]
)
def test_token_lists_saved_as_text(tmp_path, cell):
    pipeline = load(tmp_path, "a.csv", f'ids,label\n"{cell}",0\n[],1\n', tokens="ids")
    assert batch(pipeline)["input_ids"] == [[1, 2, 70000], [0, 0, 0]]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("[1 2 ... 9]", "shortened with '...'"),
        ("[1, 2.5]", "whole numbers"),
        ("[1, -2]", "token ids from 0"),
        ("[4294967297]", "token ids from 0"),
        ("[1, 2", "flat list"),
        ("[[1], [2]]", "flat list"),
        ("[print(1)]", "whole numbers"),
    ],
)
def test_bad_token_lists(tmp_path, cell, cause):
    with pytest.raises(SettingsError, match=f"line 3: column 'ids': .*{cause}"):
        load(tmp_path, "a.csv", f'ids,label\n[1],0\n"{cell}",0\n', tokens="ids")


def test_saved_padding_is_not_served_as_tokens(tmp_path):
    rows = {
        "input_ids": [[5, 6, 1], [7, 1, 1]],
        "attention_mask": [[1, 1, 0], [1, 0, 0]],
        "labels": [[2, 0, 0], [-100, 0, 0]],
    }
    pq.write_table(pa.table(rows), tmp_path / "a.parquet")
    assert batch(load(tmp_path, "a.parquet")) == {
        "input_ids": [[5, 6], [7, 0]],
        "attention_mask": [[1, 1], [1, 0]],
        "labels": [[2, 0], [-100, -100]],
    }


TAGGED = [{"tokens": ["new", "yorker"], "tags": ["B", "I"]}, {"tokens": ["big"], "tags": ["O"]}]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", TAGGED, {}),
        ("a.jsonl", TAGGED, {"tokens": "tokens", "label": "tags"}),
        ("a.csv", "words,tags\n['new' 'yorker'],\"['B', 'I']\"\n['big'],['O']\n", {}),
        ("a.csv", "words,tags\nnew yorker,B I\nbig,O\n", {"label_kind": "token"}),
    ],
)
def test_a_words_label_goes_on_its_first_token(tmp_path, tokenizer, name, content, options):
    pipeline = load(tmp_path, name, content, tokenizer=tokenizer, **options)
    assert pipeline.label_names == ["B", "I", "O"]
    assert batch(pipeline)["input_ids"] == [[1, 4, 5, 6, 2], [1, 8, 2, 3, 3]]
    assert batch(pipeline)["labels"] == [[-100, 0, 1, -100, -100], [-100, 2, -100, -100, -100]]


def test_word_labels_on_bytes(tmp_path):
    pipeline = load(tmp_path, "a.jsonl", [{"tokens": ["é", "ab", "c"], "tags": [3, 1, 2]}], max_length=5)
    assert (texts(pipeline), batch(pipeline)["labels"]) == (["é ab"], [[3, -100, -100, 1, -100]])


def test_byte_level_tokenizers_see_the_space_before_a_word(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"new": 0, "yorker": 1, "Ġyorker": 2, "big": 3, "Ġnew": 4}, unk_token="big"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    path = write(tmp_path, "t.json", tokenizer.to_str())
    assert batch(load(tmp_path, "a.jsonl", TAGGED[:1], tokenizer=str(path)))["input_ids"] == [[4, 2]]


def test_labels_must_match_their_words(tmp_path):
    with pytest.raises(SettingsError, match=r"line 3: column 'tags': there are 1 labels for 2 words"):
        load(tmp_path, "a.jsonl", [*TAGGED, {"tokens": ["a", "b"], "tags": ["O"]}])


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", [{"text": "x", "label": ["b", "a"]}, {"text": "y", "label": []}], {}),
        ("a.csv", "text,label\nx,b; a\ny,\n", {"label_kind": "multi"}),
        ("a.csv", "text,a,b\nx,1,1\ny,0,0\n", {"label": ["a", "b"]}),
    ],
)
def test_several_classes_a_row(tmp_path, name, content, options):
    pipeline = load(tmp_path, name, content, **options)
    labels = pipeline.collate_fn(samples(pipeline))["labels"]
    assert (labels.tolist(), labels.dtype, pipeline.label_names) == ([[1, 1], [0, 0]], torch.float32, ["a", "b"])


@pytest.mark.parametrize(
    ("cells", "labels", "dtype"),
    [
        (["5", "1"], [5, 1], torch.int64),
        (["1.0", "0.0"], [1, 0], torch.int64),
        (["1", "0.5"], [1, 0.5], torch.float32),
        (["250.0", "31.0"], [250, 31], torch.float32),
        (["café", "cafe\u0301 "], [0, 0], torch.int64),
    ],
)
def test_the_kind_of_label_follows_from_its_values(tmp_path, cells, labels, dtype):
    pipeline = load(tmp_path, "a.csv", "text,label\n" + "".join(f"x,{cell}\n" for cell in cells))
    found = pipeline.collate_fn(samples(pipeline))["labels"]
    assert (found.tolist(), found.dtype) == (labels, dtype)


def test_large_sparse_numbers_are_not_taken_for_classes(tmp_path):
    with pytest.raises(SettingsError, match="do not look like class ids"):
        load(tmp_path, "a.csv", "text,label\nflat,221900\nhouse,538000\n")
    assert batch(load(tmp_path, "a.csv", label_kind="float"))["labels"] == [221900, 538000]


def test_labels_that_look_alike_get_a_warning(tmp_path, caplog):
    assert len(load(tmp_path, "a.csv", "text,label\nx,card\ny,Card.\n").label_names) == 2
    assert "look alike" in caplog.text


def test_a_column_that_changes_in_its_last_row(tmp_path):
    rows = [{"text": "x", "n": 1, "ids": [], "tags": [], "note": None}] * (SAMPLE_ROWS + 5)
    write(tmp_path, "a.jsonl", [*rows, {"text": "x", "n": 1.5, "ids": [4], "tags": ["a"], "note": "late"}])
    assert batch(load(tmp_path, "a.jsonl", features="n", label=""))["features"][-2:] == [[1], [1.5]]
    found = batch(load(tmp_path, "a.jsonl", tokens="ids", label="tags", label_kind="multi"))
    assert (found["input_ids"][-2:], found["labels"][-2:]) == ([[0], [4]], [[0], [1]])
    with pytest.raises(SettingsError, match=f"line {SAMPLE_ROWS + 6}: column 'n': .* --label-kind to float"):
        load(tmp_path, "a.jsonl", text="text", label="n")
    with pytest.raises(SettingsError, match="line 1: column 'note': expected text but found no value"):
        load(tmp_path, "a.jsonl", text="note")


def test_a_validation_file_that_lacks_a_class_shares_the_training_ids(tmp_path):
    train = write(tmp_path, "train.csv", "text,label\nx,c\ny,a\nz,b\n")
    pipeline = load(tmp_path, "val.csv", "text,label\nx,c\ny,b\n", labels_from=str(train))
    assert (pipeline.labels.tolist(), pipeline.label_names) == ([2, 1], ["a", "b", "c"])
    with pytest.raises(SettingsError, match=r"line 2: column 'label': the label 'd' is not among"):
        load(tmp_path, "test.csv", "text,label\nx,d\n", labels_from=str(train))


@pytest.mark.parametrize(("name", "content"), [("names.json", '["z", "y", "x"]'), ("names.txt", "z\ny\nx\n")])
def test_a_list_of_names_fixes_their_order(tmp_path, name, content):
    path = str(write(tmp_path, name, content))
    assert load(tmp_path, "a.csv", "text,label\na,x\nb,z\n", labels_from=path).labels.tolist() == [2, 0]
    assert names(load(tmp_path, "b.csv", "text,label\na,2\nb,0\n", labels_from=path)) == ["x", "z"]


@pytest.mark.parametrize(
    "content",
    [
        "id,x,y,label\n7,1.5,1234.5,a\n8,-2,1200,b\n",
        'id,x,y,label\n7,1.5e0,"1,234.5",a\n8, -2 ,"1,200",b\n',
        "id;x;y;label\n7;1,5;1.234,5;a\n8;-2;1.200;b\n",
        "id;x;y;label\n7;1,5;1\u00a0234,5;a\n8;\u22122;1200;b\n",
    ],
)
def test_numeric_features(tmp_path, content):
    pipeline = load(tmp_path, "a.csv", content)
    assert batch(pipeline) == {"features": [[1.5, 1234.5], [-2, 1200]], "labels": [0, 1]}
    assert pipeline.dataset[0]["features"].dtype == "float32"


def test_features_from_a_pattern_and_from_lists(tmp_path):
    rows = [{"p1": 1, "p2": 2, "meta": {"vector": [0.5, 4]}, "y": [0.25, 1]}]
    found = batch(load(tmp_path, "a.jsonl", rows, features=["p*", "meta.vector"], label="y"))
    assert found == {"features": [[1, 2, 0.5, 4]], "labels": [[0.25, 1]]}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["1", "1,234"], "Set --decimal"),
        (["1", "1.234"], "Set --decimal"),
        (["1,5", "2.5"], "decimal comma"),
        (["1", "nan"], "expected a number"),
        (["1", ""], "no value"),
        (["1", "1e39"], "fits float32"),
        (["1", "[1, 2]"], "found 2 numbers"),
    ],
)
def test_a_doubtful_number_is_never_guessed(tmp_path, cells, cause):
    with pytest.raises(SettingsError, match=f"line 3: column 'x': .*{cause}"):
        load(tmp_path, "a.csv", "x;label\n" + "".join(f"{cell};a\n" for cell in cells), features="x")


def test_the_decimal_mark_can_be_named(tmp_path):
    write(tmp_path, "a.csv", "x;label\n1,250;a\n")
    assert batch(load(tmp_path, "a.csv", decimal="comma"))["features"] == [[1.25]]
    assert batch(load(tmp_path, "a.csv", decimal="point"))["features"] == [[1250]]


def test_a_plain_choice_of_columns_is_made_and_said(tmp_path, caplog):
    caplog.set_level(logging.INFO, "batchwire")
    pipeline = load(tmp_path, "a.csv", "id,message,mood\n1,so good,up\n2,too bad,down\n3,all fine,up\n")
    assert names(pipeline) == ["up", "down", "up"]
    assert "Chose text 'message' and label 'mood'" in caplog.text
    assert "labels" not in batch(load(tmp_path, "a.csv", label=""))


def test_otherwise_the_columns_are_listed(tmp_path):
    with pytest.raises(SettingsError, match=r"Say which columns .* 'title', 'summary'"):
        load(tmp_path, "a.jsonl", [{"title": "why so", "summary": "because"}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "text", "tokens": "text"}, "not both"),
        ({"text": "text", "combine": "pair"}, "exactly two"),
        ({"pack": 8, "label": "label"}, "no --label"),
        ({"crop": 8}, "shows no column of images"),
        ({"tokenizer": "/no/such/tokenizer.json"}, "Cannot read the tokenizer"),
    ],
)
def test_options_that_cannot_work(tmp_path, options, message):
    with pytest.raises(SettingsError, match=message):
        load(tmp_path, "a.csv", "text,label\nx,a\n", **options)
