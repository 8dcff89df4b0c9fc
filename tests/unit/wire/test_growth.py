"""Requests, frames, cursors and states can take new fields, and an earlier release loses nothing by it."""

import dataclasses
import io
import json

import msgpack
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchwire import ProtocolError, StateError
from batchwire.checkpoint import from_state, to_state
from batchwire.streams.stream import Request, check_same
from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.frames import Frame, pack_header
from batchwire.wire.messages import Batch, End, EpochLayout, batch_entries, parse
from batchwire.wire.reader import FrameReader
from batchwire.wire.settings import Batching, Cursor, SamplerSpec, Sampling

CUT = Batching(batch_size=4, world_size=2)
CURSOR = Cursor(epoch=1, step=2, consumed=16, draws=99, fingerprint="f", seed=0, order="", origin=CUT, cut=CUT)
BATCHING = ["batch_size", "max_tokens", "bucket", "drop_last", "world_size"]
RELEASED = {  # The fields of the first release.
    Batching: BATCHING,
    Cursor: [
        *["epoch", "step", "consumed", "draws", "fingerprint", "sampler", "seed", "order"],
        *["origin", "cut", "cut_step", "cut_draw"],
    ],
    SamplerSpec: ["kind", "size", "num_samples", "replacement", "indices", "weights"],
    Sampling: [*BATCHING, "shuffle", "sampler", "seed", "rank", "even_batches"],
}
FORMAT_1 = {"version", *RELEASED[Cursor], *BATCHING, *(f"first_{key}" for key in BATCHING)} - {"origin", "cut"}

_VALUES = st.recursive(
    st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner | st.none(), max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
_NEW = st.dictionaries(st.sampled_from(["window", "unknown", "more", "version", "first_bucket"]), _VALUES, max_size=3)


def later(**fields):
    return Cursor.from_dict({**CURSOR.to_dict(), **fields})


def read(data):
    return FrameReader(io.BytesIO(data).readinto).read()


@pytest.mark.parametrize("kind", RELEASED, ids=lambda kind: kind.__name__)
def test_a_setting_that_the_first_release_lacks_defaults_to_none(kind):
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    assert defaults.keys() >= set(RELEASED[kind])
    assert {default for name, default in defaults.items() if name not in RELEASED[kind]} <= {None}


def test_a_new_setting_is_sent_only_when_it_is_used():
    kind = dataclasses.make_dataclass("Later", [("params", dict, None)], bases=(Sampling,), frozen=True, kw_only=True)
    assert "params" not in Request("data", kind(), CURSOR).body(None, None)
    assert Request("data", kind(params={"size": None}), CURSOR).body(None, None)["params"] == {"size": None}


def test_a_new_cursor_field_changes_the_state_only_when_it_is_used():
    kind = dataclasses.make_dataclass("Later", [("window", int, None)], bases=(Cursor,), frozen=True, kw_only=True)
    assert to_state(kind(**vars(CURSOR))) == to_state(CURSOR)
    assert (to_state(CURSOR).keys(), to_state(CURSOR)["version"]) == (FORMAT_1, 1)
    state = to_state(kind(**vars(CURSOR), window=0))
    assert state == {**to_state(CURSOR), "version": 2, "more": '{"window": 0}'}


@given(_NEW, _NEW, _NEW)
def test_a_later_servers_cursor_goes_back_as_it_came_also_through_a_checkpoint(own, of_cut, of_origin):
    sent = {**CURSOR.to_dict(), **own}
    sent |= {"cut": sent["cut"] | of_cut, "origin": sent["origin"] | of_origin}
    cursor = dataclasses.replace(Cursor.from_dict(sent), step=3, consumed=24)
    state = json.loads(json.dumps(to_state(cursor)))
    assert state["version"] == (2 if own or of_cut or of_origin else 1)
    assert from_state(state) == cursor
    assert Request("data", Sampling(), from_state(state)).body(0, 1)["cursor"] == {**sent, "step": 3, "consumed": 24}


def test_a_later_field_that_is_null_is_not_in_use():
    assert later(window=None, cut={**dataclasses.asdict(CUT), "lanes": None}) == CURSOR


def test_a_later_field_belongs_to_its_epoch():
    assert later(window=3).at_epoch(2) == CURSOR.at_epoch(2)


@pytest.mark.parametrize("first", [CURSOR, later(window=2)], ids=["absent", "other"])
def test_servers_that_differ_in_a_later_field_are_told_apart(first):
    with pytest.raises(StateError, match='"window": 3'):
        check_same(*(EpochLayout(cursor, 9, 9, {}, 1) for cursor in (first, later(window=3))))


def test_keys_that_a_trainer_adds_to_a_state_are_not_sent():
    assert from_state({**to_state(CURSOR), "loss": 0.5, "more": "mine"}) == CURSOR


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "lacks more"),
        ({"version": 2, "more": "{"}, "damaged"),
        ({"version": 2, "more": "[]"}, "damaged"),
        ({"version": 2, "more": None}, "damaged"),
        ({"version": 2, "more": '{"cut": 1}'}, "damaged"),
        ({"epoch": None}, "damaged"),
        ({"version": 3}, "format 3.*Upgrade"),
    ],
)
def test_a_state_that_cannot_be_read_whole_is_refused(change, message):
    with pytest.raises(StateError, match=message):
        from_state({**to_state(CURSOR), **change})


@pytest.mark.parametrize("entries", [*range(8, 18), 40, 70_000])
@pytest.mark.parametrize("kind", ["batch", "start"])
def test_a_header_of_any_number_of_entries_is_a_fixmap_and_arrives_whole(kind, entries):
    new = {f"key {number}": number for number in range(entries)}
    known = batch_entries(5, 6, [7], [8], 1)
    if kind == "batch":
        data = b"".join(encode_batch([torch.arange(3)], known | new))
    else:
        data = pack_header({"type": kind, **known, **new})
    frame = read(data)
    assert frame.size == len(data)
    assert frame.header.items() >= new.items()
    # A reader of the first release sees what it knows, and takes the rest for one key that it does not.
    stock = next(msgpack.Unpacker(io.BytesIO(data)))
    assert (data[0] >> 4, {key: stock[key] for key in known}) == (8, known)
    if kind == "batch":
        assert build_batch(message := parse(frame, "url"), decode_arrays(message))[0].tolist() == [0, 1, 2]


def test_messages_are_read_as_they_were_packed():
    layout = EpochLayout(CURSOR, 3, 4, {"x": "digest"}, 2, warnings=["careful"])
    assert parse(read(layout.pack("session")), "url") == layout._replace(url="url")
    assert parse(read(End(3).pack()), "url") == End(3)
    frame = read(b"".join(encode_batch(None, batch_entries(5, 6, [7], (), 0))))
    assert parse(frame, "url") == Batch(5, 6, [7], (), 0, None, [], [], frame.size)
    assert parse(read(pack_header({"type": "progress"})), "url") is None


@pytest.mark.parametrize(
    "wrong", [{"step": True}, {"consumed": None}, {"indices": 3}, {"skipped": ""}, {"repeated": []}]
)
def test_a_batch_frame_with_a_value_of_the_wrong_type_is_refused(wrong):
    with pytest.raises(ProtocolError, match="batch frame cannot be read"):
        parse(Frame({"type": "batch", "step": 0, "consumed": 1, "tree": None, "arrays": [], **wrong}, [], 0), "url")


@pytest.mark.parametrize("missing", ["step", "consumed", "tree", "arrays"])
def test_a_batch_frame_that_lacks_an_entry_is_refused(missing):
    header = {"type": "batch", "step": 0, "consumed": 1, "tree": None, "arrays": []}
    assert parse(Frame(header, [], 0), "url").step == 0
    del header[missing]
    with pytest.raises(ProtocolError, match="batch frame cannot be read"):
        parse(Frame(header, [], 0), "url")
