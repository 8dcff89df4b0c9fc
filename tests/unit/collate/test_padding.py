import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from batchwire.errors import SettingsError
from batchwire_server.collate.padding import PadCollate, pad_collate

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
CONTAINERS = [list, np.array, torch.tensor, lambda row: np.array(row, np.uint16), lambda row: np.array(row, ">i4")]
token_rows = st.lists(
    st.tuples(st.lists(st.integers(0, 30_000), max_size=12), st.sampled_from(CONTAINERS)), min_size=1, max_size=6
)


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def pad_on(side, rows, value):
    """`pad_sequence` has `padding_side` only from torch 2.5."""
    if side == "left":
        return pad_on("right", [row.flip(0) for row in rows], value).flip(1)
    return pad_sequence(rows, batch_first=True, padding_value=value)


def reference(rows, value, side="right", multiple=1):
    tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
    width = -(-max(map(len, rows)) // multiple) * multiple
    tensors.append(torch.zeros(width, dtype=torch.int64))
    return pad_on(side, tensors, value)[:-1]


def as_lists(batch):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


@seeded
@given(token_rows, st.integers(-100, 100))
def test_pad_collate_matches_pad_sequence(drawn, value):
    rows = [row for row, _ in drawn]
    batch = [(wrap(row), index) for index, (row, wrap) in enumerate(drawn)]
    ones = [[1] * len(row) for row in rows]
    same(pad_collate(batch, value), (reference(rows, value), reference(ones, 0), torch.arange(len(rows))))


@seeded
@given(token_rows, st.sampled_from(["left", "right"]), st.integers(1, 4), st.none() | st.integers(1, 4))
def test_every_option_together_matches_pad_sequence(drawn, side, multiple, steps):
    limit = steps and steps * multiple
    collate = PadCollate(pad_value=9, side=side, multiple=multiple, max_length=limit, lengths=True)
    batch = collate([{"input_ids": wrap(row), "labels": wrap(row), "token_type_ids": wrap(row)} for row, wrap in drawn])
    rows = [row[:limit] for row, _ in drawn]
    expected = {
        "input_ids": reference(rows, 9, side, multiple),
        "attention_mask": reference([[1] * len(row) for row in rows], 0, side, multiple),
        "labels": reference(rows, -100, side, multiple),
        "token_type_ids": reference(rows, 0, side, multiple),
        "lengths": torch.tensor([len(row) for row in rows]),
    }
    # NumPy and torch type an empty list as floats, and with no token in the whole batch nothing says otherwise.
    torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_dtype=any(rows))


@seeded
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4),
    st.lists(st.integers(1, 3), max_size=2),
    st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    st.sampled_from(["left", "right"]),
)
def test_float_sequences_keep_their_type_and_trailing_dimensions(lengths, trailing, dtype, side):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randn(length, *trailing, generator=generator).to(dtype) for length in lengths]
    batch = PadCollate(pad_value=-1.5, side=side, masks=False, lengths=True)([(row, 1) for row in rows])
    padded = pad_on(side, rows, -1.5)
    same(batch, (padded, torch.ones(len(rows), dtype=torch.int64), torch.tensor(lengths)))


@pytest.mark.parametrize("label", [1, True, np.int8(1), torch.tensor(1, dtype=torch.int32), np.array(1)])
def test_pad_collate_takes_any_integer_label(label):
    same(pad_collate([([5], label), ([6, 7], label)])[2], torch.tensor([1, 1]))


@pytest.mark.parametrize(
    "batch",
    [[], [([1.5], 0)], [([1], 0.5)], [([1], "cat")], [([1], [1])], [([1], 0, 0)], [("text", 0)], [{"a": 1, "b": 2}]],
)
def test_pad_collate_refuses_what_int64_would_distort(batch):
    with pytest.raises(SettingsError, match="use PadCollate"):
        pad_collate(batch)


def test_tuples_get_each_mask_after_its_field():
    samples = [([1, 2], [3], 0.5), ([4], [5, 6, 7], 1)]
    first, second = torch.tensor([[1, 2], [4, 0]]), torch.tensor([[3, -100, -100], [5, 6, 7]])
    collate = PadCollate(pad_value={1: -100}, masks=[0, 1], mask_dtype=torch.bool, lengths=[1])
    same(collate(samples), (first, first > 0, second, second > 0, torch.tensor([0.5, 1]), torch.tensor([1, 3])))
    pairs = [([1, 2], 0), ([3], 1)]
    same(PadCollate()(pairs), pad_collate(pairs))
    same(PadCollate()([list(pair) for pair in pairs]), pad_collate(pairs))


@pytest.mark.parametrize("wrap", CONTAINERS)
def test_bare_sequences_give_ids_and_a_mask(wrap):
    same(PadCollate()([wrap([1, 2]), wrap([3])]), (torch.tensor([[1, 2], [3, 0]]), torch.tensor([[1, 1], [1, 0]])))


def test_each_sequence_of_a_triplet_has_its_own_width_and_mask():
    samples = [{"anchor": [1], "positive": [2, 3]}, {"anchor": [4], "positive": [5]}]
    assert as_lists(PadCollate()(samples)) == {
        "anchor": [[1], [4]],
        "anchor_mask": [[1], [1]],
        "positive": [[2, 3], [5, 0]],
        "positive_mask": [[1, 1], [1, 0]],
    }
    renamed = [{f"{key}_input_ids": value for key, value in sample.items()} for sample in samples]
    assert PadCollate()(renamed)["positive_attention_mask"].tolist() == [[1, 1], [1, 0]]
    nested = [{key: {"input_ids": value} for key, value in sample.items()} for sample in samples]
    batch = PadCollate(pad_value={"input_ids": 9})(nested)
    assert as_lists(batch["positive"]) == {"input_ids": [[2, 3], [5, 9]], "attention_mask": [[1, 1], [1, 0]]}
    chosen = PadCollate(masks={"positive": "seen"}, lengths={"positive": "sizes"})(samples)
    assert (list(chosen), chosen["sizes"].tolist()) == (["anchor", "positive", "seen", "sizes"], [2, 1])


@pytest.mark.parametrize("name", ["attention_mask", "valid"])
def test_a_mask_in_the_samples_keeps_its_holes(name):
    samples = [{name: [1, 0, 1], "input_ids": [1, 2, 3]}, {name: [1], "input_ids": [4]}]
    batch = PadCollate(pad_value=7, side="left", masks={"input_ids": name}, mask_dtype=torch.bool)(samples)
    mask = torch.tensor([[1, 0, 1], [0, 0, 1]]).bool()
    same(batch, {"input_ids": torch.tensor([[1, 2, 3], [7, 7, 4]]), name: mask})


def test_fixed_and_kept_fields_are_neither_padded_nor_cut():
    image, boxes = np.ones((3, 2, 2), np.uint8), [torch.ones(2, 4), torch.ones(0, 4)]
    samples = [
        {"input_ids": [1, 2, 3], "labels": [0.0, 1.0, 1.0], "image": image, "boxes": box, "id": "a", "words": words}
        for box, words in zip(boxes, [[], ["x"]], strict=True)
    ]
    batch = PadCollate(max_length=2, stack=["labels", "image"], keep=["boxes"])(samples)
    same(batch["labels"], torch.tensor([[0.0, 1.0, 1.0]] * 2))
    same(batch["image"], torch.ones(2, 3, 2, 2, dtype=torch.uint8))
    same(batch["boxes"], boxes)
    assert (batch["input_ids"].tolist(), batch["id"], batch["words"]) == ([[1, 2]] * 2, ["a", "a"], [[], ["x"]])


def test_a_batch_shares_no_memory_with_the_samples():
    row = np.array([1, 2])
    for tensor in PadCollate(mask_dtype=torch.bool)([(row, 0)]) + pad_collate([(row, 0)]):
        tensor.zero_()
    assert row.tolist() == [1, 2]


def test_it_pickles_and_compares_by_its_options():
    collate = PadCollate(pad_value={"labels": -1}, multiple=8, max_length=16)
    copy = pickle.loads(pickle.dumps(collate))
    assert copy == collate != PadCollate()
    assert repr(copy) == "PadCollate(pad_value={'labels': -1}, multiple=8, max_length=16)"
    assert (PadCollate().multiple, PadCollate().max_length) == (1, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"side": "top"}, "side must be"),
        ({"multiple": 0}, "multiple must be"),
        ({"max_length": 2.5}, "max_length must be"),
        ({"max_length": 100, "multiple": 8}, "max_length=104"),
        ({"pad_value": None}, "pad_value must be"),
        ({"keep": "text"}, r"keep=\['text'\]"),
        ({"mask_dtype": bool}, "torch.bool"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        PadCollate(**options)


@pytest.mark.parametrize(
    ("options", "samples", "message"),
    [
        ({"pad_value": {"lables": -1}}, [{"labels": [1]}], r"\['lables'\], but the samples have \['labels'\]"),
        ({}, [{"a": [1]}, {"a": [1], "b": 2}], "same fields"),
        ({}, [([1], 2), ([1],)], "same fields"),
        ({}, [{"a": [1]}, {"a": None}], "Field 'a'"),
        ({}, [{"a": None}, {"a": 1}], "Field 'a'"),
        ({}, [{"a": np.ones((1, 2))}, {"a": np.ones((1, 3))}], r"keep=\['a'\]"),
        ({"pad_value": 0.5}, [{"a": [1]}], "cannot hold the pad value 0.5"),
        ({"masks": ["a"]}, [{"a": 1}], "not a padded sequence"),
        ({}, [{"input_ids": [1, 2], "attention_mask": [1]}], "lengths differ"),
    ],
)
def test_bad_samples_name_the_field(options, samples, message):
    with pytest.raises(SettingsError, match=message):
        PadCollate(**options)(samples)
