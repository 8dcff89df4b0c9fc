"""A bundle gives the batches that their own frames would."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchwire.errors import LimitError, ProtocolError
from batchwire.wire.bundles import Bundler, pack_bundle, unbundle
from batchwire.wire.codec.decode import decode_arrays
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.frames import ENCODINGS, LAYOUT_HEAD, pack_layout
from batchwire.wire.messages import batch_entries
from tests.support import assert_same
from tests.support.codec import built, messages_in, reader_of

BATCHES = {
    "flat": lambda step: (torch.arange(step, step + 600).view(3, -1), torch.ones(3, 200, dtype=torch.int64)),
    "odd sizes": lambda step: [torch.full((3,), step, dtype=torch.uint8), torch.full((2,), step, dtype=torch.cdouble)],
    "nested": lambda step: {"text": [f"row {step}" * 200], "more": (np.float32(step), torch.empty(0), None)},
    "no arrays": lambda step: [step],
    "nearly large": lambda step: torch.full((60_000,), step, dtype=torch.uint8),
    "large": lambda step: torch.full((70_000,), step, dtype=torch.uint8),
    "floats": lambda step: torch.full((9000,), float(step)),
    "skipped": lambda step: torch.tensor(step),
}
ALONE = {"large", "floats", "skipped"}


def written(kinds, bundler, max_bytes=2**30):
    data = b""
    for step, kind in enumerate(kinds, 5):
        header = batch_entries(step, 2 * step, [step, -1], [9] * (kind == "skipped"), 0)
        data += b"".join(encode_batch(BATCHES[kind](step), header, ENCODINGS, max_bytes, bundler=bundler))
    return data + b"".join(bundler.flush() if bundler else [])


@given(st.lists(st.sampled_from(list(BATCHES)), max_size=12))
def test_any_run_of_batches_is_the_same_bundled(kinds):
    data = written(kinds, Bundler(2**30))
    messages = messages_in(data)
    for got, single in zip(messages, messages_in(written(kinds, None)), strict=True):
        assert (got[:7], got.transit is None) == (single[:7], single.transit is None)
        assert_same(built(got), built(single))
    assert sum(one.size for one in messages) == len(data)
    assert data.count(b"\xa4type\xa5batch") == sum(kind in ALONE for kind in kinds)


def test_a_bundle_ends_before_it_is_large():
    reader = reader_of(written(["nearly large"] * 9, Bundler(2**30)))
    assert [len(unbundle(reader.read())) for _ in range(3)] == [4, 4, 1]


def test_a_buffer_that_is_filled_again_changes_no_earlier_batch():
    bundler, buffer = Bundler(2**30), torch.zeros(4)
    for step in range(3):
        assert not encode_batch(buffer.fill_(step), batch_entries(step, step, [step], (), 0), bundler=bundler)
    assert [built(one).tolist() for one in messages_in(b"".join(bundler.flush()))] == [[0] * 4, [1] * 4, [2] * 4]


def test_the_limit_on_a_batch_holds_in_a_bundle():
    with pytest.raises(LimitError, match="past the limit of 9,650"):
        written(["flat"], Bundler(9650), 9650)


def ragged(counts, values, shape=(2, 3), **changes):
    layout = LAYOUT_HEAD + pack_layout({"t": "array", "i": 0}, [["torch", "int64", shape, "ragged-uint8-pad-7"]])
    data = np.array(counts, "<u4").tobytes() + bytes(values)
    parts = {"step": 0, "consumed": [2], "indices": [[0, 1]], "layouts": [layout], "data": [data], "sizes": [len(data)]}
    return unbundle(reader_of(b"".join(pack_bundle(**parts | changes))).read())


def test_ragged_rows_are_padded():
    assert built(*ragged([1, 2], [4, 5, 6])).tolist() == [[4, -7, -7], [5, 6, -7]]


@pytest.mark.parametrize("expand", [True, False])
@pytest.mark.parametrize(
    ("counts", "values"), [([1, 2], [4]), ([1, 2], [4, 5]), ([1, 1], [4, 5, 6]), ([4, 0], [1] * 4), ([1], [])]
)
def test_ragged_rows_that_do_not_add_up_are_refused(counts, values, expand):
    with pytest.raises(ProtocolError, match="cannot build"):
        decode_arrays(*ragged(counts, values), expand=expand)


@pytest.mark.parametrize(
    "changes",
    [
        {"step": None},
        {"consumed": [2, 4]},
        {"consumed": [], "indices": [], "layouts": []},
        {"indices": [3]},
        {"layouts": [b"\x90"]},
        {"layouts": [b"\xc1"]},
        {"layouts": ["text"]},
        {"sizes": []},
        {"sizes": [10]},
        {"sizes": [11, 1]},
        {"sizes": [-1]},
        {"data": [bytes(300_000)], "sizes": [300_000]},
    ],
)
def test_a_damaged_bundle_is_refused(changes):
    with pytest.raises(ProtocolError):
        ragged([1, 2], [4, 5, 6], **changes)


def test_a_bundled_batch_that_would_be_too_large_is_refused():
    with pytest.raises(LimitError, match="declared a batch"):
        ragged([0, 0], [], shape=(2, 2**30))
