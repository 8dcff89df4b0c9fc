"""What a preview learns from the samples and the pipeline, and how any part of a batch is reached."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from batchwire.errors import NotFoundError, SettingsError
from batchwire_server import PadCollate, Pipeline
from batchwire_server.cli.peek.fields import exact, print_fields
from batchwire_server.ipc.jobs import Preview
from batchwire_server.transforms.packed_rows import collate_packed
from batchwire_server.worker.preview import matching
from batchwire_server.worker.preview.document import preview_json
from tests.support.apps import previewed
from tests.support.apps.previewed import ENCODER, JAPANESE, by_sample, ids, scene


def shown(samples, collate=default_collate, pipeline=None, **options):
    indices = list(range(len(samples)))
    pipeline = Pipeline(indices, collate_fn=collate, **pipeline or {})
    preview = Preview(**{"limit": 4096, "rich": True, **options})
    document = preview_json({"indices": indices, "steps": 1}, collate(list(samples)), pipeline, preview, samples)
    return json.loads(document, parse_constant=pytest.fail)


def pixels(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGBA"))


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=5), st.booleans(), st.booleans(), st.sampled_from([(), (2,)]))
def test_the_padding_and_the_rows_of_any_pad_sequence_are_exact(lengths, batch_first, sorts, trailing):
    sizes = [length * int(np.prod(trailing)) for length in lengths]
    samples = [(torch.arange(size) + 100 * row + 1).reshape(-1, *trailing) for row, size in enumerate(sizes)]
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row] * sorts)
    document = shown(samples, lambda batch: pad_sequence([batch[row] for row in order], batch_first))
    placed = document["fields"]["value"]["samples"]
    assert (document["padding_share"] or 0) == pytest.approx(1 - sum(lengths) / max(lengths) / len(lengths))
    assert (placed["axis"], placed.get("order", sorted(order))) == (int(not batch_first), order)
    assert not placed["guess"] and not document["padding_guess"]


def test_a_real_token_that_equals_the_pad_value_is_no_padding():
    collate = PadCollate(pad_value=9, masks=False, side="left")
    field = shown([{"tokens": [9, 9, 1]}, {"tokens": [9]}], collate)["fields"]["tokens"]
    assert field["tokens"]["real"] == [[1, 1, 1], [0, 0, 1]]


def test_frames_that_are_padded_in_their_last_dimension():
    def collate(batch):
        return pad_sequence([one.T for one in batch], batch_first=True).mT

    assert shown([torch.rand(5, 2), torch.rand(5, 8)], collate)["padding_share"] == 6 / 16


def test_an_attention_mask_that_means_the_opposite_is_not_believed():
    def collate(batch):
        return {"input_ids": (padded := pad_sequence(batch, batch_first=True)), "attention_mask": padded == 0}

    assert shown([torch.tensor([1]), torch.tensor([2, 3, 4, 5])], collate)["padding_share"] == 3 / 8


def test_a_full_packed_row_whose_end_is_out_of_the_loss_has_no_padding():
    row = {"input_ids": [4, 5, 6, 6], "position_ids": [0, 1, 2, 3], "labels": [-100, 5, -100, -100]}
    document = shown([row], collate_packed)
    assert (document["padding_share"], document["padding_guess"]) == (0, False)


def test_rows_that_match_no_sample_are_marked_as_a_guess():
    fields = shown([(torch.rand(5), torch.rand(3, 9, 9)) for _ in range(4)], _changed)["fields"]
    assert fields["0"]["samples"] == {"axis": 0, "guess": True}
    assert fields["1.2"]["sample"] == {"row": 2, "group": "1.*", "guess": True}


def _changed(batch):
    return torch.stack([first for first, _ in batch]) + 1, [second + 1 for _, second in batch]


@pytest.mark.parametrize("kept", [[0, 2, 3], [0, 1, 2], [0, 2, 3, 0], [0, 1, 2, 3] * 2])
def test_rows_are_found_where_samples_are_dropped_or_repeated(kept):
    samples = [{"input_ids": [10 * row + 1] * length, "label": row + 5} for row, length in enumerate([4, 1, 3, 2])]
    document = shown(samples, lambda batch: PadCollate()([batch[row] for row in kept]))
    placed = document["fields"]["input_ids"]["samples"]
    assert (placed["axis"], placed["order"], placed["guess"]) == (0, kept, False)
    assert (placed.get("left_out", 0), document["labels"]) == (4 - len(set(kept)), None)


def test_a_mask_that_fits_any_order_does_not_vouch_for_changed_tokens():
    def collate(batch):
        batch = default_collate(batch[::-1])
        batch["input_ids"][:, 1] = 103
        return batch

    samples = [{"input_ids": torch.arange(5) + row, "attention_mask": torch.ones(5, dtype=int)} for row in range(3)]
    assert shown(samples, collate)["fields"]["input_ids"]["samples"]["guess"]


def test_zeros_take_their_order_and_lengths_from_a_field_that_tells():
    def collate(batch):
        return {key: pad_sequence([one[key] for one in batch[::-1]], True) for key in batch[0]}

    samples = [{"tags": torch.zeros(size, dtype=int), "words": torch.arange(size) + size} for size in (1, 2, 3)]
    tags = shown(samples, collate)["fields"]["tags"]
    assert (tags["samples"]["order"], tags["tokens"]["lengths"]) == ([2, 1, 0], [3, 2, 1])


def test_samples_end_to_end_are_not_rows_however_many_they_are():
    samples = [{"x": torch.rand(size, 3), "y": torch.arange(size)} for size in (2, 0, 1)]
    document = shown(samples, lambda batch: {key: torch.cat([one[key] for one in batch]) for key in "xy"})
    assert ([field.get("samples") for field in document["fields"].values()], document["labels"]) == ([None] * 2, None)


@pytest.mark.parametrize(("name", "is_decoded"), [("input_ids", False), ("words", True)])
def test_tags_that_come_first_are_not_shown_as_known_text(name, is_decoded):
    def collate(batch):
        return {key: pad_sequence([one[key] for one in batch], True) for key in batch[0]}

    samples = [{"ner": torch.arange(size) + 1, name: torch.arange(size) + 70} for size in (2, 3)]
    tokens = shown(samples, collate, {"decode": ENCODER.decode})["fields"]["ner"]["tokens"]
    assert ("text" in tokens, tokens.get("guess", False)) == (is_decoded, is_decoded)


def test_a_samples_shares_are_of_its_own_picture_and_not_of_the_padded_one():
    def collate(batch):
        padded = torch.zeros(2, 3, 40, 80)
        for place, (image, _) in enumerate(batch):
            padded[place, :, : image.shape[1], : image.shape[2]] = image
        return padded, [target for _, target in batch]

    box = torch.tensor([[0.5, 0.5, 0.25, 0.25]])
    fields = shown([(torch.rand(3, *size), {"boxes": box}) for size in ((40, 80), (20, 20))], collate)["fields"]
    drawn = [fields[f"1.{row}.boxes"]["boxes"]["values"][0] for row in range(2)]
    assert drawn == [box.tolist(), [[0.125, 0.25, 0.0625, 0.125]]]


def test_the_search_for_an_order_is_bounded_over_all_fields(monkeypatch):
    compared = []
    monkeypatch.setattr(matching, "_MAX_SEARCHED", 500)
    monkeypatch.setattr(matching, "_holds", lambda *_: compared.append(1))
    shown([{key: torch.rand(4) for key in "abcdefgh"} for _ in range(100)], lambda batch: default_collate(batch))
    assert 500 < len(compared) < 1000


def test_classes_follow_their_samples_through_a_sort():
    def collate(batch):
        batch.sort(key=lambda sample: -len(sample[0]))
        return pad_sequence([one for one, _ in batch], True), torch.tensor([label for _, label in batch])

    document = shown([(torch.arange(1, 2 + row), 5 + row) for row in range(3)], collate)
    assert (document["labels"], document["labels_guess"]) == (["5", "6", "7"], True)


@pytest.mark.parametrize(
    ("pipeline", "labels", "guess"),
    [
        ({"labels": torch.tensor([4, 2])}, ["4", "2"], False),
        ({"label_names": "abcde"}, ["e", "c"], True),
        ({}, None, None),
    ],
)
def test_an_id_is_not_taken_for_the_class(pipeline, labels, guess):
    document = shown([(900, torch.rand(2), 4), (901, torch.rand(2), 2)], pipeline=pipeline)
    assert (document["labels"], document.get("labels_guess")) == (labels, guess)


@pytest.mark.parametrize(("decode", "guess"), [(ENCODER.decode, False), (lambda row: ENCODER.decode(row), True)])
@pytest.mark.parametrize("text", [JAPANESE, "é", "naïve 🙂\n"])
def test_byte_level_tokens_give_their_text(decode, guess, text):
    tokens = shown([{"input_ids": ids(text)}], PadCollate(), {"decode": decode})["fields"]["input_ids"]["tokens"]
    assert (tokens["text"], "".join(tokens["spelt"][0]), tokens["text_guess"]) == ([text], text, guess)


def test_every_field_of_every_sample_is_on_some_page_and_answers_stay_small():
    samples = [{f"key{number}": torch.full([20], row) for number in range(300)} for row in range(20)]
    seen, row = set(), 0
    while row < len(samples):
        first = shown(samples, list, first_row=row, rich=False)
        second = shown(samples, list, first_row=row, first_field=first["next_field"], rich=False)
        assert len(json.dumps(first)) < 600_000 and second["next_field"] is None
        seen |= {*first["fields"], *second["fields"]}
        row = first["rows"][1]
    assert len(seen) == first["field_count"] == 6000


@pytest.mark.parametrize(
    ("name", "boxes", "form", "relative"),
    [
        ("boxes", [[10, 10, 40, 30], [50, 5, 90, 60]], "XYXY", False),
        ("boxes", [[10, 10, 40, 30], [50, 5, 20, 10]], "XYWH", False),
        ("boxes", [[80, 50, 30, 20], [0, 0, 0, 0]], "CXCYWH", False),
        ("boxes", [[0.5, 0.5, 0.2, 0.2]], "CXCYWH", True),
        ("bbox", [[10, 10, 40, 30]], "XYWH", False),
    ],
)
@pytest.mark.parametrize("collate", [default_collate, list])
def test_the_format_of_plain_boxes_is_guessed_by_what_fits(name, boxes, form, relative, collate):
    fields = shown([{"image": scene(0)[0], name: torch.tensor(boxes)}] * 2, collate)["fields"]
    found = [field["boxes"] for field in fields.values() if "boxes" in field]
    assert {(one["format"], one["relative"], one["guess"]) for one in found} == {(form, relative, True)}
    assert sum(len(one["values"]) for one in found) == 2


@pytest.mark.parametrize("kind", [torch.uint8, torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("collate", [default_collate, by_sample])
def test_a_mask_is_coloured_where_it_is_set_and_clear_elsewhere(kind, collate):
    image, target = scene(0)
    fields = shown([(image, target["masks"][0].to(kind))] * 3, collate)["fields"]
    mask = fields.get("1") or fields["1.2"]
    assert mask["mask"]["on"] in ("0", "0.2")
    assert np.array_equal(pixels(mask["thumbnails"][-1])[..., 3] > 0, target["masks"][0])


def test_two_equal_samples_of_two_pillow_images_are_not_taken_for_each_other():
    fields = shown([(Image.new("RGB", (64, 48)), Image.new("P", (64, 48), 3)) for _ in range(2)], by_sample)["fields"]
    assert [field["sample"]["row"] for field in fields.values()] == [0, 1, 0, 1]
    assert fields["1.1"]["mask"]["on"] == "0.1"


def test_each_object_and_each_class_has_its_own_colour():
    classes = torch.arange(64 * 96).reshape(64, 96) % 4
    objects = torch.stack([classes == number for number in (1, 2, 3)])
    fields = shown([{"image": scene(0)[0], "masks": objects, "target": classes}], list)["fields"]
    first, second = (pixels(fields[f"0.{name}"]["thumbnails"][0]) for name in ("masks", "target"))
    assert np.array_equal(first, second) and len(np.unique(first.reshape(-1, 4), axis=0)) == 4


@settings(derandomize=True, max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 7), st.none() | st.integers(0, 7)), min_size=1, max_size=3), st.integers(1, 99)
)
def test_a_window_holds_the_values_that_it_says(window, limit):
    values = torch.arange(120).reshape(4, 5, 6)
    field = shown(list(values), field="value", window=tuple(window), limit=limit)["fields"]["value"]
    part = values[tuple(slice(*ends) for ends in field["window"])]
    wanted = values[tuple(slice(*ends) for ends in window)]
    assert field["values"] == part.tolist() and part.numel() <= limit
    assert torch.equal(part, wanted[tuple(map(slice, part.shape))])
    assert part.numel() == wanted.numel() or wanted.numel() > limit


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.dictionaries(
        st.sampled_from(["image", "masks", "boxes", "labels", "input_ids", "attention_mask", "position_ids", "0"]),
        arrays(
            st.sampled_from(["bool", "uint8", "int64", "float16", "float32", "complex64"]),
            st.lists(st.sampled_from([0, 1, 2, 3, 4, 9]), max_size=4).map(tuple),
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([default_collate, list, lambda batch: default_collate(batch)]),
    st.integers(1, 3),
)
def test_any_arrays_under_the_usual_names_are_shown(sample, collate, count):
    samples = [{name: torch.from_numpy(values) for name, values in sample.items()}] * count
    document = shown(samples, collate, {"decode": list}, limit=50)
    assert len(document["fields"]) == len(sample) * (count if collate is list else 1)


def test_every_nan_is_listed_in_turn():
    values = torch.zeros(3, 2**19)
    values[:, 5:12], values[2, -1] = torch.nan, torch.inf
    pages = [shown(list(values), limit=1, skip_nonfinite=skip)["fields"]["value"] for skip in (0, 16)]
    assert pages[0]["nans_at"] + pages[1]["nans_at"] == values.isnan().nonzero().tolist()
    assert (pages[0]["infinities"], pages[0]["infinities_at"]) == (1, [[2, 2**19 - 1]])


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"field": "other"}, NotFoundError),
        ({"only_row": 2}, NotFoundError),
        ({"field": "value", "window": ((0, 1),) * 2}, SettingsError),
    ],
)
def test_a_part_that_is_not_there_is_refused(options, kind):
    with pytest.raises(kind):
        shown([1, 2], **options)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_printed_numbers_are_the_shortest_that_give_the_value_back(dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(4000), dtype)
    for value in values[np.isfinite(values)]:
        printed = float(exact(float(value), dtype))
        assert values.dtype.type(printed) == value
        assert printed in (float(value), float(np.format_float_scientific(value)))
    assert exact(torch.tensor(0.1).bfloat16().item(), "bfloat16") == "0.1"


def printed(capsys, source):
    pipeline = source if isinstance(source, Pipeline) else Pipeline(source)
    samples = [pipeline.dataset[index] for index in range(len(pipeline.dataset))]
    print_fields(shown(samples, pipeline.collate_fn, {"decode": pipeline.decode}), 2)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("numbers", ["12345.678 0.99996", "1700000000.25 1700000001.25"]),
        ("features", ["value: NaN at [25, 7]"]),
        ("prepadded", ["25.0% (a guess)"]),
        ("time_first", ["39.6%", "a column for each sample"]),
        ("longest_first", ["samples in the order 1 3 2 0"]),
        ("listed", ["sample 1\n  words.1  green | pear"]),
        ("chats", ["Question 1?« Answer!»"]),
        ("detection", ["1.*.area: not finite in sample 70", "1.1.boxes  9 16 49 48", "and 78 more samples"]),
        ("registered", ["its parts follow", "parts.ragged.0  1 2 3"]),
    ],
)
def test_peek_prints_what_is_known_and_marks_guesses(capsys, name, lines):
    output = printed(capsys, getattr(previewed, name))
    assert [line for line in lines if line not in output] == []
