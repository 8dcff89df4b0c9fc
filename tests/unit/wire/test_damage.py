"""Whatever bytes a server sends, the client ends in a batch or a `BatchwireError`, in bounded memory."""

import dataclasses
import io
import os
import tracemalloc
from collections import OrderedDict, namedtuple
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from batchwire import BatchwireError, LimitError, ProtocolError
from batchwire.streams import stream
from batchwire.transport.socket import Interrupt
from batchwire.wire.codec.arrays import measure
from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.frames import BIN32, BIN_HEAD, COMPACT_ENCODINGS, HEAD, SIZE_KEY, pack_header
from batchwire.wire.messages import HEARTBEAT, Batch
from batchwire.wire.reader import FrameReader, allocate_aligned
from batchwire.wire.settings import Batching, Cursor, Sampling
from tests.support import assert_same

MB = 2**20
LIMIT = 4 * MB  # In place of the 2 GiB that one frame may hold.
MOST_MEMORY = 3 * LIMIT + 2 * MB
FUZZ = settings(max_examples=12 * int(os.environ.get("BATCHWIRE_TEST_EXAMPLES", 25)))

Pair = namedtuple("Pair", "left right")
Record = dataclasses.make_dataclass("Record", ["name", "values"])
BATCHES = [
    {"ids": torch.arange(160).reshape(4, 40), "mask": (torch.arange(40) < torch.tensor([[1], [9], [40], [0]])).long()},
    (Pair(torch.ones(2, dtype=torch.bfloat16), np.float32(1)), Record("é", np.array(["ab", "c"])), 2**70, 1j, {1}),
    [pack_sequence([torch.ones(2), torch.ones(1)]), OrderedDict(a=None), SimpleNamespace(b=np.array([[], 1], object))],
]
START = {
    "type": "start",
    "cursor": dataclasses.asdict(Cursor(draws=3, cut=Batching(batch_size=1))),
    "steps": len(BATCHES),
    "epoch_steps": len(BATCHES),
}
GOOD = [pack_header(START), HEARTBEAT]
for number, one in enumerate(BATCHES):
    place = {"step": number, "consumed": number + 1, "indices": [number]}
    GOOD.append(b"".join(encode_batch(one, place, COMPACT_ENCODINGS)))
GOOD.append(pack_header({"type": "end", "step": len(BATCHES)}))
WHOLE = b"".join(GOOD)


@pytest.fixture(scope="module", autouse=True)
def _small_frames():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "FrameReader", partial(FrameReader, max_bytes=LIMIT))
        yield


def decode(data):
    connection = SimpleNamespace(url="http://test", stream=lambda *_, **__: nullcontext(io.BytesIO(data).readinto))
    request = stream.Request("train", Sampling(), Cursor())
    items = stream.read_span(connection, request, None, None, Interrupt(), allocate_aligned)
    return [build_batch(item, decode_arrays(item)) for item in items if isinstance(item, Batch)]


@contextmanager
def bounded_memory():
    tracemalloc.start()  # NumPy reports to it too, also what it has not yet touched.
    try:
        yield
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < MOST_MEMORY


def outcome(data):
    """The error, or `None` where the damage still reads as a stream.

    Any other exception, or too much memory, fails the test. That is all that can be asked of random damage.
    """
    with bounded_memory():
        try:
            decode(data)
        except BatchwireError as error:
            return error
    return None


def batch_frame(tree, *arrays, **more):
    """A whole stream of one batch. Each array is a spec and its bytes."""
    header = {"type": "batch", "step": 0, "consumed": 1, "tree": tree, "arrays": [spec for spec, _ in arrays], **more}
    bins = b"".join(BIN_HEAD.pack(BIN32, len(data)) + data for _, data in arrays)
    return pack_header({**START, "steps": 1}) + pack_header(header) + bins + GOOD[-1]


def raw_header(entries, packed):
    return HEAD.pack(0x81 + entries, SIZE_KEY, HEAD.size + len(packed)) + packed


def test_the_undamaged_streams_are_read():
    assert len(decode(WHOLE)) == len(BATCHES)
    assert decode(batch_frame([1])) == [[1]]


def test_a_stream_cut_at_any_byte_is_an_error():
    for length in range(len(WHOLE)):
        with pytest.raises(BatchwireError, match="was cut"):
            decode(WHOLE[:length])


@FUZZ
@given(st.lists(st.tuples(st.integers(0, len(WHOLE)), st.integers(0, 4), st.binary(max_size=4)), max_size=4), st.data())
def test_changed_bytes(splices, data):
    damaged = bytearray(WHOLE)
    damaged[data.draw(st.sampled_from(range(len(WHOLE))))] = data.draw(st.integers(0, 255))
    for start, length, new in splices:
        damaged[start : start + length] = new
    outcome(bytes(damaged))


@FUZZ
@given(st.lists(st.sampled_from(GOOD), max_size=9))
def test_frames_lost_repeated_or_swapped_never_pass_as_an_epoch(order):
    if outcome(b"".join(order)) is None:
        assert [frame for frame in order[: order.index(GOOD[-1])] if frame in GOOD[2:]] == GOOD[2:-1]


_TAGS = "array scalar int tuple dict OrderedDict namespace namedtuple dataclass PackedSequence objects complex set"
_DTYPES = sorted({str(one).removeprefix("torch.") for one in vars(torch).values() if isinstance(one, torch.dtype)})
_DTYPES += ["<U1", "|S2", "<M8[s]", "<m8[zz]", "O", "<U99999999"]
_NUMBERS = st.integers(-2, 5) | st.sampled_from([255, 2**16, 2**19, 2**22, 2**31, 2**32, 2**63, 2**64 - 1, -(2**63)])
_WORDS = st.sampled_from([*_TAGS.split(), "t", "v", "k", "i", "a", "_", "__class__", "class", "a b", "raw", "end"])
_LEAVES = st.none() | st.booleans() | _NUMBERS | st.floats() | _WORDS | st.binary(max_size=3)
_VALUES = st.recursive(_LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3))


def _places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from _places(child)


@FUZZ
@given(st.sampled_from(range(len(GOOD))), st.data())
def test_a_header_with_one_value_changed_or_removed(number, data):
    size = HEAD.unpack_from(GOOD[number])[2]
    header = msgpack.unpackb(GOOD[number][:size])
    del header["size"]
    holder, key = data.draw(st.sampled_from(list(_places(header))))
    if data.draw(st.integers(0, 5)):
        holder[key] = data.draw(_VALUES)
    else:
        del holder[key]
    outcome(b"".join([*GOOD[:number], pack_header(header), GOOD[number][size:], *GOOD[number + 1 :]]))


@st.composite
def _arrays(draw):
    """Any spec, mostly with as many bytes as it calls for, so that it gets as far as being built."""
    library = draw(st.sampled_from(["torch", "numpy"]))
    dtype = draw(st.sampled_from(["int64", "bool", "<U1"]) | st.sampled_from(_DTYPES))
    encoding = draw(st.sampled_from(["raw", "raw", "uint8", "int32", "ones-first", "ones-last"]))
    spec = [library, dtype, draw(st.lists(st.integers(0, 2) | _NUMBERS, max_size=3)), encoding]
    try:
        size = min(measure(spec)[0], 4096)
    except ProtocolError:
        size = 0
    return spec, (draw(st.binary(min_size=4, max_size=4)) * size)[:size]


def _nodes(inner):
    children = st.lists(inner, max_size=4)
    extra = {"k": st.lists(_WORDS, max_size=4) | children, "name": _WORDS, "shape": st.lists(_NUMBERS, max_size=2)}
    return children | st.fixed_dictionaries({"t": _WORDS, "v": children | _LEAVES}, optional=extra)


_REFERENCES = st.fixed_dictionaries({"t": st.sampled_from(["array", "scalar"]), "i": st.integers(0, 1)})


@FUZZ
@given(st.recursive(_REFERENCES | _LEAVES, _nodes, max_leaves=8), st.lists(_arrays(), min_size=1, max_size=2))
def test_any_tree_over_any_arrays(tree, arrays):
    outcome(batch_frame(tree, *arrays))


@pytest.mark.parametrize(
    "data",
    [
        HEAD.pack(0x82, SIZE_KEY, 2**32 - 1),
        batch_frame(None, (["torch", "uint8", [LIMIT], "raw"], b"")),
        batch_frame(None, (["torch", "int64", [LIMIT // 2], "uint8"], b"")),
        batch_frame(None, (["torch", "int64", [1, 2**62], "ones-first"], bytes(4))),
        batch_frame(None, *[(["torch", "int64", [1, 2**16], "ones-first"], bytes(4))] * 9),
        batch_frame(None, (["numpy", "<U99999999", [], "raw"], b"")),
    ],
    ids=["header", "raw", "narrow", "mask", "many masks", "text"],
)
def test_a_declared_size_past_the_limit_is_refused_before_it_is_allocated(data):
    assert isinstance(outcome(data), LimitError)


def test_a_wide_mask_takes_little_more_memory_than_was_checked():
    assert outcome(batch_frame(None, (["torch", "int64", [1, LIMIT // 8 - 999], "ones-last"], bytes(4)))) is None
    assert outcome(batch_frame(None, (["torch", "int64", [1, LIMIT // 16], "ones-last"], bytes(4)))) is None


_DEEP = b"\x91" * 1010 + b"\xc0"
_pack = msgpack.packb


@pytest.mark.parametrize(
    "entries",
    [
        {"type": _pack("batch"), "step": _pack(0), "consumed": _pack(1), "arrays": _pack([]), "tree": _DEEP},
        {"type": _pack("batch"), "arrays": _DEEP},
        {"type": _pack("batch"), "step": _DEEP},
        {"type": _pack("error"), "message": _DEEP},
        {"type": _pack("batch"), "tree": b"\x91" * 5000},
    ],
    ids=["tree", "arrays", "step", "message", "past msgpack's own limit"],
)
def test_deep_nesting(entries):
    frame = raw_header(len(entries), b"".join(_pack(key) + value for key, value in entries.items()))
    assert outcome(GOOD[0] + frame) is not None


def test_lists_that_each_claim_the_whole_header():
    """msgpack sets a list's slots aside when it meets its length, and checks only that each one could fit."""
    claims = (b"\xdd" + (100_000).to_bytes(4)) * 1000
    assert isinstance(outcome(raw_header(1, _pack("tree") + claims + bytes(100_000))), ProtocolError)


def one_character(code_point):
    return batch_frame({"t": "scalar", "i": 0}, (["numpy", "<U1", [], "raw"], code_point.to_bytes(4, "little")))


@pytest.mark.parametrize("code_point", [0x110000, 0xFFFFFFFF], ids=hex)
def test_text_that_is_not_unicode_is_refused(code_point):
    assert isinstance(outcome(one_character(code_point)), ProtocolError)


@pytest.mark.parametrize("code_point", [0xD800, 0x10FFFF], ids=["a lone surrogate", "the last code point"])
def test_text_at_the_edges_of_unicode_is_kept(code_point):
    assert_same(decode(one_character(code_point)), [np.str_(chr(code_point))])


@pytest.mark.parametrize(
    ("tag", "name", "field", "renamed"),
    [
        ("namedtuple", "{code}", "a", False),
        ("namedtuple", "A", "a={code}", True),
        ("namedtuple", "A", "a):\n {code}\ndef f(b", True),
        ("namedtuple", "A", "__init__", False),
        ("dataclass", "{code}", "a", False),
        ("dataclass", "A", "a={code}", False),
        ("dataclass", "A", "a):\n {code}\ndef f(b", False),
        ("dataclass", "A", "__init__", False),
    ],
)
def test_a_records_names_are_never_run(tag, name, field, renamed, tmp_path):
    """A namedtuple's field that is no identifier is named by its place, as with `rename=True`. The rest are refused."""
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    data = batch_frame({"t": tag, "name": name.format(code=code), "k": [field.format(code=code)], "v": [1]})
    if renamed:
        assert outcome(data) is None
        assert_same(decode(data), [namedtuple("A", ["not a name"], rename=True)(1)])
    else:
        assert isinstance(outcome(data), ProtocolError)
    assert not list(tmp_path.iterdir())
