"""Tensors and NumPy arrays come back exact, aligned and writable, under every encoding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from batchwire import DataError
from batchwire.wire.reader import LARGE_BYTES
from tests.support import assert_same
from tests.support.codec import DTYPES, ENCODINGS, frame_bytes, random_bits, reader_of, round_trip

encodings = st.sampled_from(ENCODINGS)
EDGES = sorted(
    {sign * 2**bits + nudge for bits in (0, 7, 8, 15, 16, 31, 32, 62) for sign in (1, -1) for nudge in (-1, 0, 1)}
    | {-(2**63), 2**63 - 1}
)


def encoding_of(value, encodings):
    return reader_of(frame_bytes(value, encodings)).read().header["arrays"][0][3]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_shape_is_exact_and_aligned_after_three_odd_bytes(dtype):
    for shape in [(), (0,), (4, 0), (1,), (3, 5), (2, 3, 40), (LARGE_BYTES // dtype.itemsize + 1,)]:
        batch = [torch.tensor([1, 2, 3], dtype=torch.uint8), random_bits(dtype, shape)]
        for encodings in ENCODINGS:
            got = round_trip(batch, encodings)
            assert_same(got, batch)
            assert got[1].is_contiguous()
            assert got[1].data_ptr() % dtype.itemsize == 0 or not got[1].numel()


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32, torch.bfloat16, torch.complex128], ids=str)
@pytest.mark.parametrize("encodings", ENCODINGS, ids=str)
def test_views_arrive_as_their_values(dtype, encodings):
    x = (torch.arange(20 * 30).reshape(20, 30) % 7).to(dtype)
    views = [x[:1, 0], x[:, 0], x.T, x[::2, 1::3], x[3, 4], x[:1].expand(9, 30), x[5:], x[:0], x.diagonal()]
    got = round_trip(views, encodings)
    assert_same(got, views)
    assert all(one.untyped_storage().nbytes() == one.nbytes for one in got)


def test_conjugate_negative_and_requires_grad_tensors():
    z = torch.tensor([[1 + 2j, 3 - 4j], [5j, -6]])
    weight = torch.ones(3, requires_grad=True)
    batch = [z.conj(), z.mH, z.conj().imag, weight, weight * 2, weight.bfloat16(), torch.nn.Parameter(torch.ones(2))]
    got = round_trip(batch)
    assert_same(got, [one.detach() for one in batch])
    assert not any(one.requires_grad or one.is_conj() or one.is_neg() for one in got)


def test_channels_last_images_keep_their_values():
    images = torch.arange(2 * 3 * 4 * 5.0).reshape(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert_same(round_trip(images), images)


@pytest.mark.parametrize("dtype", [">i8", ">i4", ">u2", ">f4", ">f8", ">c16", ">U3", ">m8[s]"])
@pytest.mark.parametrize("encodings", ENCODINGS, ids=str)
def test_big_endian_arrays_arrive_in_the_machines_order(dtype, encodings):
    values = np.arange(300).reshape(3, 100).astype(dtype)
    got = round_trip(values, encodings)
    assert got.dtype.isnative
    assert_same(got, values)


@settings(max_examples=150)
@given(
    hnp.arrays(
        hnp.boolean_dtypes()
        | hnp.integer_dtypes()
        | hnp.unsigned_integer_dtypes()
        | hnp.floating_dtypes()
        | hnp.complex_number_dtypes()
        | hnp.byte_string_dtypes()
        | hnp.unicode_string_dtypes()
        | hnp.datetime64_dtypes()
        | hnp.timedelta64_dtypes(),
        hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=14),
    ),
    st.booleans(),
    encodings,
)
def test_any_numpy_array(values, transposed, encodings):
    values = values.T if transposed else values
    got = round_trip(values, encodings)
    assert_same(got, values)
    assert got.flags.writeable and got.flags.aligned


@settings(max_examples=200)
@given(st.lists(st.sampled_from(EDGES), min_size=1, max_size=3), st.integers(120, 140), st.booleans(), encodings)
def test_int64_values_at_the_edges_of_each_narrow_type(edges, count, as_tensor, encodings):
    values = np.resize(np.array(edges, np.int64), (2, count))
    batch = torch.from_numpy(values) if as_tensor else values
    assert_same(round_trip(batch, encodings), batch)


@settings(max_examples=200)
@given(
    st.integers(1, 300),
    st.lists(st.floats(0, 1), min_size=1, max_size=40),
    st.sampled_from([torch.int64, torch.bool, torch.int32, torch.float32]),
    st.booleans(),
    st.none() | st.tuples(st.integers(0, 10**6), st.sampled_from([0, 1, 2, -1, 256, 257])),
    encodings,
)
def test_masks_and_things_that_are_nearly_masks(width, shares, dtype, left, flaw, encodings):
    mask = (torch.arange(width) < (torch.tensor(shares) * width).round()[:, None]).to(dtype)
    if left:
        mask = mask.flip(1)
    if flaw is not None:
        mask.view(-1)[flaw[0] % mask.numel()] = flaw[1]
    got = round_trip([mask, mask.numpy(), mask.T], encodings)
    assert_same(got, [mask, mask.numpy(), mask.T])
    got[0].zero_()  # Rows are built from a shared table, which this must not reach.
    assert_same(round_trip(mask, encodings), mask)


@pytest.mark.parametrize("width", [255, 256, 2**16 - 1, 2**16, 2**16 + 1])
def test_wide_masks(width):
    mask = torch.arange(width) < torch.tensor([0, 1, width - 1, width])[:, None]
    batch = [mask, mask.flip(1), mask.long()]
    assert_same(round_trip(batch, ("mask",)), batch)


def test_a_compact_encoding_is_used_only_where_it_was_asked_for():
    ids = torch.arange(32 * 100).reshape(32, 100)
    mask = (torch.arange(100) < torch.arange(1, 33)[:, None]).long()
    assert [encoding_of(ids, one) for one in ENCODINGS] == ["raw", "uint16", "raw", "uint16"]
    assert [encoding_of(mask, one) for one in ENCODINGS] == ["raw", "uint8", "ones-first", "ones-first"]
    assert encoding_of(mask.flip(1).bool(), ("mask",)) == "ones-last"
    assert len(frame_bytes([ids, mask], ("mask", "narrow"))) < len(frame_bytes([ids, mask])) / 7


@pytest.mark.parametrize("encodings", ENCODINGS, ids=str)
def test_a_tensor_sent_twice_arrives_as_two_that_can_be_edited(encodings):
    for size in (3, 500, LARGE_BYTES):
        ones = torch.ones(2, size, dtype=torch.int64)
        first, second = round_trip([ones, ones], encodings)
        first += 1
        assert_same([first, second], [ones + 1, ones])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.empty(3, device="meta"), "meta"),
        (lambda: np.zeros(2, "i4,f4"), "dtype"),
        (lambda: np.ma.masked_array([1, 2], [True, False]), "masked"),
    ],
)
def test_an_array_with_no_wire_form_is_refused_with_its_path(make, named):
    with pytest.raises(DataError, match=rf"batch\['graph'\]\[1\] is .*{named}"):
        frame_bytes({"graph": [0, make()]})
