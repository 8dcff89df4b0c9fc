"""Helpers that take batches to bytes and back, with no server in between."""

import copy
import io

import torch

from batchwire.delivery.devices import Delivery
from batchwire.wire import frames
from batchwire.wire.bundles import unbundle
from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.messages import parse_batch
from batchwire.wire.reader import FrameReader

ENCODINGS = [(), ("narrow",), ("mask",), ("mask", "narrow")]
DTYPES = [
    getattr(torch, name)
    for name in [
        *["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"],
        *["float16", "bfloat16", "float32", "float64", "complex64", "complex128"],
        *["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"],
    ]
]


def frame_bytes(batch, encodings=(), step=0, **options):
    return b"".join(encode_batch(batch, {"step": step, "consumed": step + 1}, encodings, **options))


def reader_of(data, at_once=None, **options):
    """A reader that is given at most `at_once` bytes by each read."""
    source = io.BytesIO(data)
    return FrameReader(lambda view: source.readinto(view[:at_once]), **options)


def messages_in(data):
    """The batches of some frames, bundled or not."""
    reader, messages = reader_of(data), []
    while sum(one.size for one in messages) < len(data):
        frame = reader.read()
        messages += unbundle(frame) if frame.header["type"] == "bundle" else [parse_batch(frame)]
    return messages


def batch_of(frame):
    return build_batch(message := parse_batch(frame), decode_arrays(message))


def round_trip(batch, encodings=(), at_once=None):
    return batch_of(reader_of(frame_bytes(batch, encodings), at_once).read())


def with_types(batch, device="cpu", pin=False):
    """What a trainer of this release gets."""
    delivery = Delivery(torch.device(device), pin)
    message = parse_batch(reader_of(frame_bytes(batch, frames.ENCODINGS), allocate=delivery.allocate).read())
    return build_batch(message, delivery.claim(delivery.stage(message)))


def sent(batch):
    """The message of a batch with its types, whose tree a test may change before it calls `built`."""
    message = parse_batch(reader_of(frame_bytes(batch, [frames.TYPES])).read())
    return message._replace(tree=copy.deepcopy(message.tree))  # Frames of one layout share theirs.


def built(message):
    return build_batch(message, decode_arrays(message))


def random_bits(dtype, shape, seed=0):
    """Any bit pattern that the type allows, NaNs with payloads included."""
    count = torch.Size(shape).numel()
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(2 if dtype is torch.bool else 256, ((count + 1) * dtype.itemsize,), generator=generator)
    return bits.to(torch.uint8).view(dtype)[:count].reshape(shape)
