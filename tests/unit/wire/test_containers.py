"""Whatever a collate function returns is rebuilt, and works as it did where it was made."""

import copy
import dataclasses
import enum
import pickle
import subprocess
import sys
from collections import OrderedDict, defaultdict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from batchwire import DataError
from batchwire.wire.codec.records import TensorDict
from tests.support import assert_same
from tests.support.codec import DTYPES, ENCODINGS, frame_bytes, random_bits, round_trip

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Example:
    x: object
    note: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str


plain = st.none() | st.booleans() | st.integers() | st.text(st.characters(), max_size=5) | st.binary(max_size=5)
keys = plain | st.tuples(plain, plain) | st.sampled_from(["t", "v", "k", "i"])
tensors = st.builds(random_bits, st.sampled_from(DTYPES), st.lists(st.integers(0, 12), max_size=3), st.integers(0, 9))
trees = st.recursive(
    plain | st.floats() | st.complex_numbers(allow_nan=False) | tensors | st.frozensets(plain, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(OrderedDict)
        | st.builds(Pair, inner, inner)
        | st.builds(Example, inner, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=200)
@given(trees, st.sampled_from(ENCODINGS), st.sampled_from([None, 1, 7]))
def test_any_tree_of_containers(batch, encodings, at_once):
    assert_same(round_trip(batch, encodings, at_once), batch)


@pytest.mark.parametrize(
    "batch",
    [
        {1: "a", -2: "b", (1, (2, "x")): "c", None: "d", 1.5: "e", b"k": "f", Pair(1, 2): "g"},
        [2**64, 2**64 - 1, -(2**63), -(2**63) - 1, 10**5000, -(10**30)],
        {"t": "array", "i": 0},
        ["", "\0", "naïve 🙂", "\udcff", b"", b"\xff"],
        [[], (), {}, set(), None, float("inf"), float("nan"), -0.0, 0.1],
        [np.float32(1.5), np.float64(0.1), np.int64(-3), np.bool_(True), np.uint8(7), np.datetime64("2020-01-02")],
        np.array([["a", None], [1, 2.5]], dtype=object),
        [{1, 2, "x"}, frozenset({(1, 2)})],
        SimpleNamespace(a=1, b=["x"]),
    ],
    ids=["keys", "integers", "like a node", "text", "empty", "scalars", "objects", "sets", "namespace"],
)
def test_awkward_values(batch):
    assert_same(round_trip(batch), batch)


def test_subclasses_arrive_as_their_plain_kind():
    split, colour = enum.StrEnum("Split", ["train"]).train, enum.IntEnum("Colour", ["red"]).red
    batch = [defaultdict(list, a=[1]), torch.Size([2, 3]), bytearray(b"x"), np.str_("s"), split, colour]
    assert_same(round_trip(batch), [{"a": [1]}, (2, 3), b"x", "s", "train", 1])


def test_records_work_as_they_did():
    pair, example = round_trip([Pair(torch.ones(2), "r"), Example(torch.zeros(1), note=Pair(1, 2))])
    left, right = pair
    assert left is pair.left and right == pair.right == "r"
    assert pair._replace(right=0)._asdict()["right"] == 0
    assert example.note.right == 2
    assert dataclasses.replace(example, note="n").note == "n"
    example.x = example.x.to("meta")
    assert example.x.is_meta
    assert type(round_trip(Pair(0, 0))) is type(pair)


def test_a_frozen_dataclass_still_serves_as_a_key():
    table, members = round_trip([{Key("a"): 1}, {Key("b")}])
    assert table[round_trip(Key("a"))] == 1
    assert round_trip(Key("b")) in members


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_stand_ins_can_be_copied_and_pickled(duplicate):
    batch = [*round_trip([Pair(torch.ones(2), Example(1))]), TensorDict(ids=torch.ones(2))]
    assert_same(duplicate(batch), batch)


@pytest.mark.parametrize("ordered", [True, False])
def test_a_packed_sequence_feeds_a_recurrent_layer(ordered):
    rows = [torch.full((length, 2), float(length)) for length in ([5, 3, 1] if ordered else [3, 5, 1])]
    packed = pack_sequence(rows, enforce_sorted=ordered)
    got = round_trip(packed)
    assert_same(got, packed)
    layer = torch.nn.GRU(2, 3)
    assert_same(pad_packed_sequence(layer(got)[0]), pad_packed_sequence(layer(packed)[0]))


def test_the_mappings_of_transformers():
    from transformers import BatchEncoding, BatchFeature

    for kind in (BatchEncoding, BatchFeature):
        batch = kind({"input_ids": torch.ones(2, 3, dtype=torch.int64), "labels": None})
        got = round_trip(batch)
        assert type(got) is kind
        assert_same(dict(**got), dict(batch))
        assert got.to("meta").input_ids.is_meta


def test_a_trainer_without_transformers_gets_a_mapping_that_acts_alike():
    from transformers import BatchEncoding

    program = """
import sys
sys.modules["transformers"] = None
from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.messages import parse_batch
from batchwire.wire.reader import FrameReader
frame = FrameReader(sys.stdin.buffer.readinto).read()
batch = build_batch(message := parse_batch(frame), decode_arrays(message))
print(batch.input_ids.tolist(), list(dict(**batch)), batch.to("meta")["input_ids"].device, hasattr(batch, "other"))
"""
    data = frame_bytes(BatchEncoding({"input_ids": torch.tensor([[1, 2]]), "labels": None}))
    done = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True, check=True)
    assert done.stdout.decode().strip() == "[[1, 2]] ['input_ids', 'labels'] meta False"


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"meta": [1, Example(0, note=object())]}, r"batch\['meta'\]\[1\]\.note is a builtins\.object"),
        (({3: print},), r"batch\[0\]\[3\] is a builtins"),
        ({range(2): 1}, r"batch key range\(0, 2\) is a builtins\.range"),
    ],
)
def test_an_arbitrary_object_is_refused_with_its_path(batch, message):
    with pytest.raises(DataError, match=message):
        frame_bytes(batch)


def test_a_batch_that_holds_itself_is_refused():
    batch = []
    batch.append(batch)
    with pytest.raises(DataError, match="holds itself"):
        frame_bytes(batch)
