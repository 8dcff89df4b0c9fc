"""What a preview makes of each kind of batch."""

import base64
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from batchwire_server import PadCollate, Pipeline, SimpleDataset, packed, pad_collate
from batchwire_server.collate.tokenize import ByteEncoder
from batchwire_server.ipc.jobs import Preview
from batchwire_server.worker.preview.document import preview_json
from batchwire_server.worker.preview.text import guess_join

IDS = torch.tensor([[5, 6, 7, 8], [5, 0, 0, 0], [9, 9, 0, 0]])
REAL = (IDS != 0).long()


def preview(value, rows=3, limit=4096, rich=True, **pipeline):
    place = {"index": 0} if rows is None else {"indices": list(range(rows))}
    document = preview_json(place, value, Pipeline([0], **pipeline), Preview(limit, rich))
    return json.loads(document, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("batch", "source"),
    [
        ({"input_ids": IDS, "attention_mask": REAL, "labels": IDS}, "attention_mask"),
        ({"input_ids": IDS.flip(1), "attention_mask": REAL.flip(1).bool()}, "attention_mask"),
        ({"query": {"input_ids": IDS, "attention_mask": REAL.float()}}, "query.attention_mask"),
        ({"src": IDS, "src_key_padding_mask": IDS == 0}, "src_key_padding_mask"),
        ({"input_ids": IDS, "special_tokens_mask": torch.eye(3, 4).long()}, "0s at row ends"),
        ((IDS, REAL, torch.tensor([4, 1, 2])), "field 1"),
        ((IDS[..., None] * torch.ones(20), torch.tensor([0, 1, 1]), torch.tensor([4, 1, 2])), "field 2"),
    ],
)
def test_padding_is_found(batch, source):
    document = preview(batch)
    assert document["padding_share"] == 5 / 12
    assert [field["padding"]["source"] for field in document["fields"].values() if "padding" in field] == [source]
    assert document["padding_guess"] is not source.endswith("attention_mask")


@pytest.mark.parametrize(
    "batch",
    [
        (torch.rand(3, 4), REAL),  # Features, and multi-label targets that happen to look like a mask.
        (torch.tensor([[0, 3, 0, 0], [1, 0, 2, 0], [1, 1, 1, 1]]), torch.tensor([0, 1, 2])),
        {"image": torch.rand(3, 16, 16), "mask": torch.rand(3, 16, 16) > 0.5},
        torch.zeros(3, 0),
        (IDS, torch.tensor([0, 1, 0])),  # Categories, of which the last are often 0.
    ],
)
def test_zeros_alone_are_not_padding(batch):
    assert preview(batch)["padding_share"] is None


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=6), min_size=1, max_size=5), st.booleans())
def test_the_share_of_the_built_in_collators_is_exact(rows, as_dict):
    width = max(map(len, rows))
    collated = PadCollate(side="left")([{"input_ids": row} for row in rows])
    document = preview(collated if as_dict else pad_collate([(row, 0) for row in rows]), len(rows))
    assert (document["padding_share"] or 0) == pytest.approx(1 - sum(map(len, rows)) / width / len(rows))


def test_packed_rows_keep_a_separator_that_is_also_the_pad_token():
    pipeline = packed(Pipeline(SimpleDataset([[1, 2, 3], [4]])), 8, pad_value=9, separator=9)
    document = preview(pipeline.collate_fn([pipeline.dataset[0]]), 1)
    assert document["fields"]["input_ids"]["tokens"]["real"] == [[1] * 6 + [0] * 2]


def test_a_collators_tokenizer_decodes_and_token_labels_are_named():
    tokenizer = SimpleNamespace(pad_token_id=1, convert_ids_to_tokens=lambda ids: [f"t{one}" for one in ids])
    batch = {"input_ids": torch.tensor([[0, 4, 1]]), "labels": torch.tensor([[-100, 1, -100]])}
    collator = PadCollate(pad_value={})
    collator.tokenizer = tokenizer
    document = preview(batch, 1, collate_fn=collator, label_names=["O", "B-city"])
    tokens = document["fields"]["input_ids"]["tokens"]
    assert (tokens["pieces"], tokens["tags"]) == ([["t0", "t4", None]], [[None, "B-city", None]])


def test_tags_beside_tokens_are_shaded_and_not_decoded():
    batch = PadCollate(pad_value={1: -100})([([5, 6], [1, 2]), ([7], [2])])
    tokens, _, tags = preview(batch, 2, decode=lambda ids: ["word"] * len(ids))["fields"].values()
    assert (tokens["tokens"]["text"], tags["tokens"]["real"]) == (["word word", "word"], [[1, 1], [1, 0]])
    assert "pieces" not in tags["tokens"]


@pytest.mark.parametrize(("decode", "told"), [(lambda ids: {}[ids[0]], "KeyError"), (lambda ids: "all", "one string")])
def test_a_broken_decoder_leaves_the_batch_to_see(decode, told):
    field = preview({"input_ids": IDS}, decode=decode)["fields"]["input_ids"]
    assert told in field["tokens"]["error"]
    assert field["values"] == IDS.tolist()


@pytest.mark.parametrize(
    "pieces",
    [
        ["caf", "##é", "au", "lait"],
        ["caf", "Ã©", "Ġau", "Ġla", "it"],
        ["▁caf", "é", "▁au", "▁lait"],
        ["▁caf", "<0xC3>", "<0xA9>", "▁au", "▁lait"],
        ["café", " au", " lait"],
        list("café au lait"),
        ByteEncoder(None).decode(list("café au lait".encode())),
    ],
)
def test_pieces_become_running_text(pieces):
    assert guess_join([pieces])(pieces) == "café au lait"


def thumbnails(value, rows):
    urls = [url for field in preview(value, rows)["fields"].values() for url in field.get("thumbnails", [])]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB") for url in urls]


RED = torch.tensor([1.0, 0, 0])[:, None, None].expand(3, 10, 20)


@pytest.mark.parametrize(
    ("value", "rows", "count"),
    [
        (RED.expand(2, -1, -1, -1), 2, 2),
        ((RED.expand(2, -1, -1, -1) * 255).byte().permute(0, 2, 3, 1).numpy(), 2, 2),
        ((RED.expand(100, -1, -1, -1).bfloat16() - 0.5) * 4, 100, 64),
        (([RED, RED, RED], [{"boxes": torch.ones(9, 4)}] * 3), 3, 3),
        ((Image.new("RGB", (20, 10), "red"), 1), None, 1),
    ],
)
def test_pictures_become_thumbnails(value, rows, count):
    assert [(one.size, one.getpixel((3, 3))) for one in thumbnails(value, rows)] == [((20, 10), (255, 0, 0))] * count


def test_thumbnails_are_small_and_tables_get_none():
    assert [one.size for one in thumbnails(torch.full((3, 1000, 500), torch.nan), 3)] == [(64, 128)] * 3
    assert not thumbnails((torch.rand(32, 64), torch.rand(32, 100, 4)), 32)


@pytest.mark.parametrize(
    "batch",
    [
        ["x" * 100_000] * 1000,
        b"\0" * 10**7,
        np.array([["x" * 1000] * 100] * 100),
        np.array([list(range(100_000)), None], object),
        {number: torch.ones(100, 100) for number in range(1000)},
    ],
    ids=["texts", "bytes", "text array", "objects", "many fields"],
)
def test_every_kind_of_bulk_is_cut(batch):
    document = preview(batch, rich=False)
    assert document["truncated"]
    assert len(json.dumps(document)) < 250_000


def test_keys_that_read_alike_are_all_shown():
    assert [field["values"] for field in preview({1: "a", "1": "b"})["fields"].values()] == ["a", "b"]


@given(
    st.lists(
        arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0)), max_size=3
    ),
    st.sampled_from([None, 1, 2, 3]),
    st.integers(1, 30),
)
def test_any_arrays_give_valid_json(values, rows, limit):
    fields = preview({f"{place}": one for place, one in enumerate(values)}, rows, limit, decode=list)["fields"]
    for place, one in enumerate(values):
        assert fields[f"{place}"]["shape"] == list(one.shape)
        assert fields[f"{place}"]["truncated"] or one.size <= limit


def test_an_image_with_a_palette_is_shown_in_its_colours():
    image = Image.new("RGB", (20, 10), "red").quantize()
    (field,) = preview([image], rows=1)["fields"].values()
    thumbnail = Image.open(io.BytesIO(base64.b64decode(field["thumbnails"][0].partition(",")[2])))
    assert thumbnail.getpixel((0, 0)) == (255, 0, 0)


def test_a_sparse_tensor_is_shown_as_its_indices_and_values():
    fields = preview({"adjacency": torch.eye(2).to_sparse()})["fields"]
    assert list(fields) == ["adjacency", "adjacency.indices", "adjacency.values"]
    assert (fields["adjacency"]["shape"], fields["adjacency.values"]["values"]) == ([2, 2], [1, 1])
