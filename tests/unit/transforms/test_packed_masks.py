"""Packing never trains on a token that the samples or their collate function leave out of the loss."""

import json
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from batchwire import SettingsError
from batchwire_server import Pipeline, packed
from tests.support.files import load

IDS = [5, 6, 7, 8]
DOCUMENTS = [{"input_ids": [5, 6, 0, 7, 8], "prompt": 2}, {"input_ids": [9, 8, 7], "prompt": 2}]


def labels(sample, **options):
    return packed(Pipeline([sample], **options), 5, separator=2).dataset[0]["labels"].tolist()


@pytest.mark.parametrize(
    "sample",
    [
        {"input_ids": IDS, "completion_mask": [0, 0, 1, 1]},
        {"input_ids": np.uint16(IDS), "assistant_masks": torch.tensor([False, False, True, True])},
        {"input_ids": IDS, "loss_mask": [0.0, 0.0, 1.0, 1.0], "special_tokens_mask": [1, 0, 0, 0]},
        {"input_ids": IDS, "labels": [5, -100, 7, 8], "completion_mask": [0, 1, 1, 1]},
        {"input_ids": IDS, "target_ids": [-100, -100, 7, 8]},
        {"input_ids": IDS, "completion_mask": torch.tensor([[0, 0, 1, 1]])},
        (IDS, [-100, -100, 7, 8]),
        (IDS, [1, 1, 1, 1], [-100, 7, 8, 9]),
        namedtuple("Sample", "ids loss_mask")(IDS, [0, 0, 1, 1]),
    ],
)
def test_a_masked_prompt_stays_masked(sample):
    assert labels(sample) == [-100, -100, 7, 8, 2]


def test_two_masks_both_count_and_a_masked_ending_masks_the_separator():
    sample = {"input_ids": IDS, "completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}
    assert labels(sample) == [-100, -100, 7, -100, -100]


@pytest.mark.parametrize(
    "sample",
    [
        (IDS, 1),
        (IDS, [6, 7, 8, 9]),
        (IDS, [6, 7, 8]),
        (IDS, "text"),
        {"input_ids": IDS, "text": "abcd"},
        (IDS, [0] * 4, [1] * 4),
        {"input_ids": IDS, "pad_mask": [False] * 4},
    ],
)
def test_fields_that_mask_nothing_change_nothing(sample):
    assert labels(sample) == [-100, 6, 7, 8, 2]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"input_ids": IDS, "completion_mask": [0, 1]}, "a 0 or a 1 for each of its 4 tokens"),
        ({"input_ids": IDS, "loss_mask": [0, 0.5, 1, 1]}, "a 0 or a 1"),
        ({"input_ids": IDS, "prompt_mask": [1, 1, 0, 0]}, "'prompt_mask' of sample 0 seems to mask"),
        ({"input_ids": IDS, "weights": [1, 2, 2, 1]}, "'weights'"),
        ((IDS, [0, 0, 1, 1]), "field 1 of sample 0"),
        ((IDS, [-100, 7, 8]), "field 1 of sample 0"),
        ((IDS, [0, 0, 7, 8]), "field 1 of sample 0"),
        ({"input_ids": IDS, "response_mask": [0, 1, 1]}, "'response_mask'"),
        ({"input_ids": IDS, "response_mask": [[0, 0, 1, 1]]}, "'response_mask'"),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused(sample, message):
    with pytest.raises(SettingsError, match=message):
        labels(sample)


def test_another_field_for_each_token_is_dropped_with_a_warning(caplog):
    assert labels({"input_ids": IDS, "pos_tags": [3, 1, 4, 1]}) == [-100, 6, 7, 8, 2]
    assert caplog.text.count("Packing drops the field 'pos_tags'") == 1


def test_a_field_that_says_where_the_prompt_ends_is_warned_about(caplog):
    assert labels({"input_ids": IDS, "prompt_len": 2, "source": "web"}) == [-100, 6, 7, 8, 2]
    labels({"input_ids": IDS}, collate_fn=lambda samples: {"input_ids": padded(samples), "answer_starts": [2]})
    assert [record.args[0] for record in caplog.records if record.levelname == "WARNING"] == [
        "prompt_len",
        "answer_starts",
    ]


class Held:
    def __init__(self, **fields):
        vars(self).update(fields)


def padded(samples):
    return pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], batch_first=True)


def copying(samples):
    random.random()
    ids = padded(samples)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def shifting(samples):
    batch = copying(samples)
    return batch["input_ids"][:, :-1], batch["labels"][:, 1:]


def in_answer(samples):
    return torch.arange(padded(samples).shape[1]) >= torch.tensor([[sample["prompt"]] for sample in samples])


@pytest.mark.parametrize(
    "collate",
    [
        padded,
        copying,
        shifting,
        list,
        lambda samples: (padded(samples), padded(samples) == 0),
        lambda samples: {"input_ids": padded(samples), "mask": padded(samples) == 0},
        lambda samples: {"input_ids": padded(samples), "attn_mask": (padded(samples) == 0) * -1e9},
        lambda samples: {"input_ids": padded(samples), "labels": copying(samples)["labels"][:, 1:]},
        lambda samples: {"input_ids": padded(samples), "labels": torch.zeros(len(samples))},
        lambda samples: Held(**copying(samples)),
    ],
)
def test_a_collate_that_masks_only_padding_changes_nothing(collate):
    state = random.getstate()
    row = packed(Pipeline(DOCUMENTS, collate_fn=collate), 8).dataset[0]
    assert (row["labels"].tolist(), random.getstate()) == ([-100, 6, 0, 7, 8, -100, 8, 7], state)


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: {"labels": padded(samples).where(in_answer(samples), -100), "input_ids": padded(samples)},
        lambda samples: {"input_ids": padded(samples), "loss_mask": in_answer(samples)},
        lambda samples: (padded(samples)[:, :-1], padded(samples).where(in_answer(samples), -1)[:, 1:]),
        lambda samples: (padded(samples), in_answer(samples)),
        lambda samples: (padded(samples), in_answer(samples)[:, 1:]),
        lambda samples: (padded(samples), padded(samples) * in_answer(samples)),
        lambda samples: {"x": padded(samples)[:, :-1], "y": (padded(samples) * in_answer(samples))[:, 1:]},
        lambda samples: {
            "input_ids": padded(samples),
            "labels": padded(samples).where(in_answer(samples), -100)[:, 1:],
        },
        lambda samples: Held(input_ids=padded(samples), labels=padded(samples).where(in_answer(samples), -100)),
    ],
)
def test_a_collate_that_masks_the_prompt_is_refused(collate):
    with pytest.raises(SettingsError, match="<lambda> leaves tokens of sample 0 out of the loss"):
        packed(Pipeline(DOCUMENTS, collate_fn=collate), 8)


@pytest.mark.parametrize(("only", "second"), [(True, -100), (False, 6)])
def test_a_collate_that_goes_by_the_completion_mask_is_followed(only, second):
    def collate(samples):
        masks = torch.tensor([sample["completion_mask"] for sample in samples])
        return {"input_ids": padded(samples), "labels": padded(samples).masked_fill((masks == 0) & only, -100)}

    collate.completion_only_loss = only
    assert labels({"input_ids": IDS, "completion_mask": [0, 0, 1, 1]}, collate_fn=collate) == [-100, second, 7, 8, 2]


@pytest.mark.parametrize("collate", [padded, lambda samples: object()])
def test_a_collate_that_cannot_be_tried_is_warned_about(caplog, collate):
    assert labels(IDS, collate_fn=collate) == [-100, 6, 7, 8, 2]
    assert "cannot tell if it masks tokens" in caplog.text


@pytest.mark.parametrize("column", [{"completion_mask": [0, 0, 1, 1]}, {"labels": [-100, -100, 7, 8]}])
def test_a_file_whose_mask_would_go_unread_is_refused(tmp_path, column):
    with pytest.raises(SettingsError, match=f"would train on the tokens that '{min(column)}' leaves out"):
        load(tmp_path, "a.jsonl", json.dumps({"input_ids": IDS, **column}), pack=8)
