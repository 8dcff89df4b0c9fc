"""Stacking straight into a slot must give the very bytes of stacking and then copying."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate

from batchwire.wire.codec.encode import encode_batch
from batchwire_server.ipc.slots import Slot, SlotWriter
from batchwire_server.pipeline.torch_internals import collate_into, stack_in_plain_memory


class Photo(torch.Tensor):
    pass


def image(dtype=torch.float32):
    return (torch.rand(3, 256, 256) * 200).to(dtype)


SAMPLES = {
    "image first": (lambda: (image(), 3), True),
    "image last": (lambda: {"name": "a", "box": torch.rand(4), "image": image(torch.bfloat16)}, True),
    "two images": (lambda: (image(), image()), True),
    "arrays": (lambda: np.asarray(image(torch.uint8)), True),
    "strided": (lambda: image().permute(2, 1, 0), True),
    "channels last": (lambda: image()[None].contiguous(memory_format=torch.channels_last), False),
    "subclass": (lambda: image().as_subclass(Photo), False),
    "narrowed": (lambda: image(torch.int64), False),
    "too much in front": (lambda: (torch.rand(20_000), image()), False),
    "needs grad": (lambda: image().requires_grad_(), False),
    "small": (lambda: torch.rand(5), False),
}


@pytest.fixture(autouse=True)
def _as_in_a_worker(monkeypatch):
    monkeypatch.setitem(collate.default_collate_fn_map, torch.Tensor, collate.collate_tensor_fn)
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", torch.UntypedStorage._new_shared)
    stack_in_plain_memory()


@pytest.mark.parametrize("case", ["strided", "channels last", "subclass"])
def test_same_type_and_strides_as_torchs_own(case):
    samples = [SAMPLES[case][0]() for _ in range(3)]
    got, expected = collate_into(lambda size: memoryview(bytearray(size)), samples), collate.collate_tensor_fn(samples)
    assert (type(got), got.stride()) == (type(expected), expected.stride())
    assert torch.equal(got, expected)


@pytest.mark.parametrize("case", SAMPLES)
def test_same_bytes(case):
    make, is_in_place = SAMPLES[case]
    slot, writer = Slot(), SlotWriter()
    for rows in (6, 12):  # The slot is reused, and grows.
        writer.open(os.dup(slot.fd))
        expected = b""
        for _ in range(2):
            samples = [make() for _ in range(rows)]
            expected += b"".join(encode_batch(default_collate(samples), {}, ["narrow"]))
            assert writer.write(encode_batch(collate_into(writer.reserve, samples), {}, ["narrow"])) == len(expected)
        writer.close()
        assert bytes(slot.view(writer.start, writer.end)) == expected
        assert bool(writer.start) == is_in_place
    slot.close()
