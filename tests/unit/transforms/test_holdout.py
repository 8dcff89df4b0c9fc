import json
import re

import numpy as np
import pytest
import torch

from batchwire.errors import SettingsError
from batchwire_server import Pipeline
from batchwire_server.transforms.holdout import split
from batchwire_server.worker.batches import flat_batches
from tests.support.chats import assistant, save_tokenizer, user
from tests.support.files import batch, names, samples, serve, texts, write

ROWS = [{"text": f"row {at} " + "x" * (at % 7), "label": "abc"[at % 3]} for at in range(200)]


def held(size, share):
    return list(split("a", Pipeline(range(size), fingerprint="a"), share)["a.holdout"].dataset)


def test_a_table_is_split_with_its_label_ids_and_lengths(tmp_path):
    write(tmp_path, "a.jsonl", ROWS)
    served = serve(tmp_path, "a.jsonl", holdout=0.01)
    assert list(served) == list(served.offers["a"].datasets) == ["a", "a.holdout"]
    train, val = ([*zip(texts(side), names(side), strict=True)] for side in served.values())
    rows = [(row["text"], row["label"]) for row in ROWS]
    assert len(val) == 2
    assert (train, val) == ([row for row in rows if row not in val], [row for row in rows if row not in train])
    for side in served.values():
        assert side.label_names == ["a", "b", "c"]
        assert side.lengths.tolist() == list(map(len, texts(side)))
        assert side.labels.tolist() == batch(side)["labels"]
        assert not side.defaults.shuffle
        ((_, _, labels),) = flat_batches(side).gather([list(range(len(side.dataset)))])
        assert labels.values.tolist() == side.labels.tolist()


def test_the_choice_is_frozen_and_larger_shares_and_sizes_build_on_it():
    assert held(100, 0.05) == [15, 16, 26, 60, 83]
    for size in (2, 7, 1000):
        assert len(held(size, 0.02)) == max(1, round(size * 0.02))
        assert set(held(size, 0.02)) <= set(held(size, 0.3))
    assert len(set(held(1000, 0.1)) & set(held(1100, 0.1))) > 90


def test_no_two_sides_or_shares_have_one_fingerprint(tmp_path):
    write(tmp_path, "a.jsonl", ROWS)

    def fingerprints(**options):
        return [side.fingerprint for side in serve(tmp_path, "a.jsonl", **options).values()]

    found = [
        one
        for given in (None, "v1")
        for share in (None, 0.5, 0.25)
        for one in fingerprints(holdout=share, fingerprint=given)
    ]
    assert len(set(found)) == 10
    assert fingerprints(holdout=0.5) == found[1:3]
    assert len(list((tmp_path / "cache").rglob("*.arrow"))) == 1


def test_documents_are_split_before_they_are_packed(tmp_path):
    write(tmp_path, "a.jsonl", [{"text": row["text"]} for row in ROWS])

    def documents(pipeline):
        for row in samples(pipeline):
            for ids in np.split(row["input_ids"], np.flatnonzero(row["position_ids"] == 0)):
                yield from [bytes(ids.tolist()).decode()] * bool(ids.any())

    plain, packed = (serve(tmp_path, "a.jsonl", holdout=0.1, pack=pack) for pack in (None, 64))
    for name in ("a", "a.holdout"):
        assert sorted(documents(packed[name])) == sorted(texts(plain[name]))


@pytest.mark.parametrize("pack", [None, 64])
def test_conversations_keep_their_masks_on_either_side(tmp_path, pack):
    write(tmp_path, "a.jsonl", [{"messages": [user(f"q{at}"), assistant(f"a{at}")]} for at in range(20)])
    options = {"messages": "messages", "tokenizer": save_tokenizer(tmp_path), "pack": pack}

    def learnt(pipeline):
        return re.findall(
            r"[qa]\d+",
            "".join(
                pipeline.decode([label for row in samples(pipeline) for label in row["labels"].tolist() if label >= 0])
            ),
        )

    train, val = map(learnt, serve(tmp_path, "a.jsonl", holdout=0.1, **options).values())
    assert sorted(val) == sorted(f"a{at}" for at in held(20, 0.1))
    assert sorted(train + val) == sorted(f"a{at}" for at in range(20))


def test_token_files_hold_out_their_end_and_both_sides_can_be_mixed(tmp_path):
    write(tmp_path, "a.bin", np.arange(400, dtype="<u2").tobytes())
    table = "source = 'a.bin'\nformat = 'tokens'\ndtype = 'uint16'\npack = 4\nholdout = 0.02"
    write(tmp_path, "a.toml", f"[datasets.a]\n{table}\n[datasets.all]\nmix = {{a = 1, 'a.holdout' = 1}}")
    served = serve(tmp_path, "a.toml")
    assert batch(served["a"])["input_ids"] == torch.arange(392).view(-1, 4).tolist()
    assert batch(served["a.holdout"])["input_ids"] == [[392, 393, 394, 395], [396, 397, 398, 399]]
    assert len(served["all"].dataset) == 100


def test_a_class_that_is_left_with_no_training_sample_is_named(tmp_path, caplog):
    rare = held(200, 0.01)[0]
    write(tmp_path, "a.jsonl", [{**row, "label": "rare"} if at == rare else row for at, row in enumerate(ROWS)])
    assert serve(tmp_path, "a.jsonl", holdout=0.01)["a"].label_names == ["a", "b", "c", "rare"]
    assert "no training sample of 1 classes, such as 'rare'" in caplog.text


@pytest.mark.parametrize(
    ("share", "message"), [(0, "greater than 0"), (2, "less than 1"), (float("nan"), "holdout"), (0.999, "Lower it")]
)
def test_a_share_must_leave_two_sides(tmp_path, share, message):
    write(tmp_path, "a.jsonl", ROWS)
    with pytest.raises(SettingsError, match=message):
        serve(tmp_path, "a.jsonl", holdout=share)


def test_the_name_of_the_second_side_must_be_free(tmp_path):
    write(tmp_path, "a.jsonl", ROWS)
    with pytest.raises(SettingsError, match=r"named 'a\.holdout', as another dataset is"):
        serve(tmp_path, "a.jsonl", "a.holdout=a.jsonl", holdout=0.1)


def test_a_stream_is_refused_with_advice_that_works(tmp_path):
    for number in range(2):
        write(tmp_path, f"part-{number}.jsonl", [{"text": row["text"]} for row in ROWS[number::2]])
    with pytest.raises(SettingsError, match=r"train='part-\[1-9\]\*' val='part-0\*'.* leave out --stream"):
        serve(tmp_path, "part-*", holdout=0.1, stream=True)
    by_shard = serve(tmp_path, "train=part-[1-9]*", "val=part-0*", stream=True)
    assert [len(list(side.dataset)) for side in by_shard.values()] == [100, 100]
    assert [len(side.dataset) for side in serve(tmp_path, "part-*", holdout=0.1).values()] == [180, 20]


def test_python_code_is_refused_with_advice_that_works(tmp_path):
    write(tmp_path, "whole_app.py", "dataset = list(range(100))")
    with pytest.raises(SettingsError) as refusal:
        serve(tmp_path, "whole_app.py:dataset", holdout=0.02)
    advice = str(refusal.value).partition("split there: ")[2]
    write(tmp_path, "split_app.py", f"import torch\ndataset = list(range(100))\n{advice}")
    served = serve(tmp_path, "split_app.py:train", "split_app.py:val")
    assert [len(side.dataset) for side in served.values()] == [98, 2]


def test_repeated_texts_stay_on_one_side_and_close_ones_are_no_repeats(tmp_path):
    # Of one length, and alike but for the end.
    distinct = ["", *(f"{'x' * 90}{at:02}" for at in range(39))]
    write(tmp_path, "a.jsonl", [{"text": text, "label": label} for label in "abc" for text in distinct])
    train, val = map(texts, serve(tmp_path, "a.jsonl", holdout=0.25).values())
    assert val == [distinct[at] for at in held(40, 0.25)] * 3
    assert (len(train), set(train) & set(val)) == (90, set())


@pytest.mark.parametrize("options", [{"text": ["context", "q"], "combine": "join"}, {"prompt": ["context", "q"]}])
def test_nested_rows_stay_with_those_that_share_their_parents_text(tmp_path, options):
    data = [{"context": f"P{at}", "qas": [{"q": f"{at}.{n}", "a": "So."} for n in range(3)]} for at in range(20)]
    write(tmp_path, "a.json", json.dumps({"data": data}))
    served = serve(
        tmp_path, "a.json", records="data.qas", holdout=0.2, completion=options.get("prompt") and "a", **options
    )
    train, val = ([text.split()[0] for text in texts(side)] for side in served.values())
    assert val == [f"P{at}" for at in held(20, 0.2) for _ in range(3)]
    assert (len(train), set(train) & set(val)) == (48, set())


def test_nested_rows_that_share_only_a_label_are_split_by_row(tmp_path):
    write(tmp_path, "a.jsonl", [{"label": tag, "said": [{"text": f"{tag}{at}"} for at in range(50)]} for tag in "ab"])
    assert serve(tmp_path, "a.jsonl", records="said", holdout=0.05)["a.holdout"].dataset.indices.tolist() == held(
        100, 0.05
    )


def test_rows_of_numbers_are_grouped_unless_most_are_alike(tmp_path, caplog):
    def values(kinds):
        write(tmp_path, "a.jsonl", [{"x": at % kinds + 0.5, "z": 0.25, "label": at % 2} for at in range(60)])
        return [
            {row[0] for row in batch(side)["features"]} for side in serve(tmp_path, "a.jsonl", holdout=0.2).values()
        ]

    assert (set.intersection(*values(30)), caplog.text) == (set(), "")
    assert values(3)[0] == {0.5, 1.5, 2.5}
    assert "Only 3 of 60 rows have distinct features" in caplog.text


def test_a_group_that_upsets_the_share_gets_a_warning(tmp_path, caplog):
    write(tmp_path, "a.jsonl", [{"text": f"row {at}"} for at in [*range(100), *[held(100, 0.01)[0]] * 100]])
    serve(tmp_path, "a.jsonl", holdout=0.01)
    assert "holdout=0.01 takes 101 samples instead of 2" in caplog.text
