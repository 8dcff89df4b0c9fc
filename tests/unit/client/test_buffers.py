import numpy as np
import pytest
import torch

from batchwire.delivery.buffers import Buffers
from batchwire.wire.codec.arrays import decode_array


def address(array):
    return array.__array_interface__["data"][0]


@pytest.mark.parametrize(
    ("library", "keep"),
    [
        ("torch", lambda tensor: tensor[3:, 1]),
        ("torch", lambda tensor: tensor.numpy()[1]),
        ("torch", torch.Tensor.untyped_storage),
        ("numpy", lambda array: array.T[2].view(np.uint32)),
        ("numpy", memoryview),
    ],
)
def test_memory_is_reused_only_once_nothing_can_see_it(library, keep):
    buffers = Buffers()
    memory = buffers.take(4000)
    first = address(memory)
    kept = keep(decode_array([library, "int32", [100, 10], "raw"], memory))
    del memory
    other = buffers.take(4000)
    assert address(other) != first
    del kept
    assert address(buffers.take(3900)) == first
    assert first % 64 == 0


def test_a_small_array_never_gets_a_large_block():
    buffers = Buffers()
    large = address(buffers.take(10**6))
    assert address(buffers.take(10**5)) != large
