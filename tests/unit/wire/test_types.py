"""The built-in types that need no other library than Pillow. `ecosystem/test_types.py` has the rest."""

import datetime
import decimal
import io
import uuid
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from batchwire import BatchwireError, DataError, ProtocolError
from batchwire.wire.codec.fields import as_array, flatten, outline
from batchwire.wire.codec.types.registry import KINDS
from tests.support import assert_same
from tests.support.apps.wire import nested_batch
from tests.support.codec import built, frame_bytes, random_bits, sent, with_types

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested")

VALUES = [
    *[Path("a/\udcff.png"), PurePosixPath("/a"), PureWindowsPath("C:/a"), torch.Size([2, 3]), torch.Size()],
    *[torch.bfloat16, torch.device("cuda", 1), np.dtype("<f4"), slice(1, None, 2), range(2**70), uuid.UUID(int=7)],
    *[datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.time(1, 2, 3, 4)],
    *[datetime.timedelta(-1, 2, 3), decimal.Decimal("1.10"), {Path("a"): {Path("b")}}],
]


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_small_values(value):
    got = with_types(value)
    assert (type(got), repr(got)) == (type(value), repr(value))


@pytest.mark.parametrize(
    "batch",
    [
        nested_batch([0, 1]),
        (torch.ones(2, 3, 4, 5), torch.ones(2, 1, 4, 5).contiguous(memory_format=torch.channels_last)),
        {"weights": torch.nn.Parameter(torch.ones(2)), "strided": torch.ones(2, 3, 4, 5).mT},
    ],
    ids=["nested", "images", "subclass"],
)
def test_a_plain_batch_has_the_same_bytes_with_types(batch):
    assert frame_bytes(batch, ["types"]) == frame_bytes(batch)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("shape", [(2, 4, 5, 3), (2, 4, 5, 6, 3)])
def test_channels_last(shape, device):
    images = random_bits(torch.bfloat16, shape).movedim(-1, 1)
    for batch in (images,), (images, "not flat"):
        got = with_types(batch, device)[0]
        assert (got.stride(), got.device.type) == (images.stride(), device)
        assert_same(with_types(batch), batch)
    assert frame_bytes([images]) == frame_bytes([images.contiguous()])


def sparse(name):
    dense = torch.tensor([[0.0, 1, 0, 2], [3, 0, 0, 0], [0, 0, 0, 0], [0, 4, 5, 0]])
    return {
        "coo": dense.to_sparse,
        "uncoalesced": lambda: torch.sparse_coo_tensor([[1, 0, 1]], [1, 2, 3], (9,), check_invariants=True),
        "hybrid": lambda: dense.bfloat16().to_sparse(1),
        "empty": torch.zeros(2, 3).to_sparse_csr,
        "csr": dense.to_sparse_csr,
        "csc": dense.to_sparse_csc,
        "bsr": lambda: dense.to_sparse_bsr((2, 2)),
        "bsc": lambda: dense.to_sparse_bsc((2, 2)),
        "batched": torch.stack([dense, dense.T]).to_sparse_csr,
        "unsorted": lambda: torch.sparse_csr_tensor([0, 2, 4], [2, 1, 3, 0], [1, 2, 3, 4], check_invariants=False),
    }[name]()


@pytest.mark.parametrize(
    "name", ["coo", "uncoalesced", "hybrid", "empty", "csr", "csc", "bsr", "bsc", "batched", "unsorted"]
)
def test_sparse_tensors(name):
    got = with_types(tensor := sparse(name))
    assert_same(got.to_dense(), tensor.to_dense())
    assert_same(list(flatten(got))[1:], list(flatten(tensor))[1:])
    assert got.layout is tensor.layout


def test_a_sparse_tensor_moves_to_the_device():
    got = with_types([sparse("coo")], "meta")[0]
    assert got.is_meta and got.is_sparse


def nested(layout):
    return torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(0, 3), torch.rand(4, 3)], layout=layout)


def with_holes():
    return torch.nested.nested_tensor_from_jagged(torch.rand(9, 2), torch.tensor([0, 4, 9]), torch.tensor([2, 3]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(torch.strided),
        lambda: nested(torch.jagged),
        lambda: nested(torch.jagged).transpose(1, 2),
        with_holes,
    ],
    ids=["strided", "jagged", "transposed", "holes"],
)
def test_nested_tensors(make):
    got = with_types(tensor := make())
    assert got.is_nested and got.layout is tensor.layout
    assert_same(got.unbind(), tensor.unbind())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_jagged_tensors_that_shared_their_offsets_still_meet(device):
    first = nested(torch.jagged)
    one, other = with_types([first, first * 2], device)
    assert one.shape == other.shape
    assert one.device.type == device


def part(tree, name):
    return tree["v"][tree["k"].index(name)]


@pytest.mark.parametrize("value", [-1, 99])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        *[(lambda case=case: sparse(case), "indices") for case in ("coo", "csr", "bsc", "unsorted")],
        (lambda: sparse("csr"), "starts"),
        (lambda: nested(torch.jagged), "offsets"),
        (with_holes, "lengths"),
    ],
)
def test_an_index_out_of_bounds_is_refused(make, name, value):
    message = sent(make())
    np.frombuffer(message.payloads[part(message.tree, name)["i"]], np.int64)[1] = value
    with pytest.raises(ProtocolError):
        built(message)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "I", "I;16", "F"])
def test_pillow_images(mode):
    image = Image.frombytes(mode, (5, 3), bytes(range(60)))
    got = with_types(image)
    assert (type(got), got.mode, got.size, got.tobytes()) == (Image.Image, mode, (5, 3), image.tobytes())


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("png", "P", {"transparency": 1}),
        ("png", "P", {"transparency": bytes([0, 128, 255])}),
        ("gif", "P", {"transparency": 0}),
        ("png", "RGB", {"transparency": (0, 0, 0)}),
        ("tiff", "RGB", {"dpi": (300, 300)}),
    ],
)
def test_an_opened_image_keeps_its_palette_and_transparency(kind, mode, options):
    Image.fromarray(np.arange(45, dtype=np.uint8).reshape(3, 5, 3) // 9 * 50).quantize().convert(mode).save(
        file := io.BytesIO(), kind, **options
    )
    with Image.open(file) as image:
        got = with_types(image)
        assert (got.mode, got.getpalette(), got.info) == (image.mode, image.getpalette(), image.info)
        assert got.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def assorted():
    tensors = [sparse("coo"), sparse("bsr"), nested(torch.strided), with_holes(), torch.rand(2, 2, 2, 3).movedim(-1, 1)]
    return [*tensors, Image.new("P", (2, 2)), *VALUES]


def test_a_client_without_types_is_told_to_upgrade():
    for value in sparse("csr"), nested(torch.jagged), Image.new("L", (1, 1)), Path("a"), slice(2):
        with pytest.raises(DataError, match=r"batch\['x'\] is a .*Upgrade batchwire on the trainer"):
            frame_bytes({"x": value})


def test_fields_without_types_are_the_values_themselves():
    batch = assorted()[:-1]
    assert [(path, id(leaf)) for path, leaf in flatten(batch, typed=False)] == [
        (str(place), id(one)) for place, one in enumerate(batch)
    ]
    for _, leaf in flatten(batch):
        assert set(outline(leaf)) == {"dtype", "shape"}
        assert as_array(leaf) is None or isinstance(leaf, torch.Tensor | Image.Image)


@pytest.mark.parametrize("node", [{"t": "value", "name": "system"}, {"t": "object", "name": "this"}])
def test_a_name_outside_the_trainers_tables_is_refused(node):
    with pytest.raises(ProtocolError):
        built(sent(None)._replace(tree={**node, "k": ["value"], "v": ["x"]}))


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(child)


ENDLESS = {"t": "value", "name": "range", "k": ["value"], "v": [[0, 2**33, 1]]}
LIBRARIES = ("tv_tensor", "MetaTensor", "monai-enum", "graph", "graph-index")  # Importing them takes seconds.
WORDS = [*KINDS.keys() - LIBRARIES, "host", "array", "Tensor", "Size", "int32", "float64", "torch.sparse_csc", "RGB"]
JUNK = st.sampled_from([None, True, -1, 0, 1, 2, 3, 2**31, 2**62, 0.5, b"", [], [2**31] * 2, ENDLESS, *sorted(WORDS)])


@settings(max_examples=300)
@given(st.integers(0, 12), st.data())
def test_a_tree_with_one_value_changed_ends_in_a_batch_or_an_error(number, data):
    message = sent(assorted()[number])
    holder, key = data.draw(st.sampled_from(list(places(message.tree))))
    holder[key] = data.draw(JUNK)
    with suppress(BatchwireError):
        built(message)
