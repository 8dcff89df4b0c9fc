"""A sound stream reads the same however it is split, and any msgpack library can read it."""

import msgpack
import pytest
import torch

from batchwire import DataError, LimitError, UnavailableError
from batchwire.wire.frames import pack_header
from batchwire.wire.messages import HEARTBEAT, error_frame
from batchwire.wire.reader import LARGE_BYTES
from tests.support import assert_same, tensor_bytes
from tests.support.codec import ENCODINGS, batch_of, frame_bytes, random_bits, reader_of

SMALL = [
    {"ids": torch.arange(200).reshape(4, 50), "mask": torch.ones(4, 50, dtype=torch.int64)},
    ["no arrays", None],
    (torch.empty(0), torch.tensor(1.5)),
]
END = pack_header({"type": "end", "step": 3})


def stream_of(batches, encodings=()):
    return HEARTBEAT.join(frame_bytes(batch, encodings, step) for step, batch in enumerate(batches)) + END


def read_all(data, at_once):
    reader, frames = reader_of(data, at_once), []
    while not frames or frames[-1].header["type"] != "end":
        frames.append(reader.read())
    assert sum(frame.size for frame in frames) == len(data)
    # Built only now, so that a frame that still leant on the read buffer would show.
    return [batch_of(frame) for frame in frames if frame.header["type"] == "batch"]


@pytest.mark.parametrize("encodings", ENCODINGS, ids=str)
@pytest.mark.parametrize("at_once", [None, 1, 2, 11, 4096])
def test_small_frames_whole_and_byte_by_byte(encodings, at_once):
    assert_same(read_all(stream_of(SMALL, encodings), at_once), SMALL)


@pytest.mark.parametrize("at_once", [None, 4099, 2**20 - 1])
def test_frames_around_and_past_the_size_of_the_read_buffer(at_once):
    sizes = [LARGE_BYTES - 1, LARGE_BYTES, 5, *[LARGE_BYTES - 3] * 5, 2**20, 3 * 2**20 + 1]
    batches = [[random_bits(torch.uint8, (size,), seed), torch.tensor([seed])] for seed, size in enumerate(sizes)]
    batches.insert(3, ["a header longer than the buffer " * 70_000, torch.ones(3)])
    assert_same(read_all(stream_of(batches), at_once), batches)


def test_a_large_array_byte_by_byte():
    batches = [random_bits(torch.float32, (LARGE_BYTES // 4,)), torch.ones(2)]
    assert_same(read_all(stream_of(batches), 1), batches)


def test_a_frame_is_returned_without_waiting_for_a_byte_of_the_next():
    reader = reader_of(frame_bytes(SMALL[0]))
    assert_same(batch_of(reader.read()), SMALL[0])
    with pytest.raises(UnavailableError, match="cut"):
        reader.read()


def test_a_stock_unpacker_reads_maps_and_bins():
    unpacker = msgpack.Unpacker()
    unpacker.feed(frame_bytes(SMALL[0]) + HEARTBEAT + error_frame(DataError("why")) + END)
    header, ids, mask, heartbeat, error, end = unpacker
    assert header["arrays"] == [["torch", "int64", [4, 50], "raw"]] * 2
    assert [ids, mask] == [tensor_bytes(one) for one in SMALL[0].values()]
    assert heartbeat == {"size": len(HEARTBEAT), "type": "heartbeat"}
    assert (error["type"], error["code"], error["message"]) == ("error", "data", "why")
    assert (end["type"], end["step"]) == ("end", 3)


@pytest.mark.parametrize("batch", [torch.zeros(200, dtype=torch.int64), "x" * 1600], ids=["narrowed", "text"])
def test_the_size_limit_counts_what_the_trainer_must_hold(batch):
    with pytest.raises(LimitError, match="limit of 1,000"):
        frame_bytes(batch, ("narrow",), max_bytes=1000)
    with pytest.raises(LimitError, match="limit is 1,000"):
        reader_of(frame_bytes(batch, ("narrow",)), max_bytes=1000).read()
