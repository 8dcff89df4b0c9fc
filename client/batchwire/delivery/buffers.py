"""Memory for large arrays that is used again once the trainer has let go of it.

Fresh memory must be faulted in and zeroed by the kernel, which costs as much as receiving into it.
"""

import weakref
from collections import deque

import numpy as np

from batchwire.wire.codec.arrays import Array
from batchwire.wire.reader import allocate_aligned

_SPARE_BLOCKS = 8
_SLACK = 1.25  # A block serves arrays down to this much smaller than itself.


class Buffers:
    """A pool of receive buffers.

    Safe from any thread, and from the garbage collector: each step on a deque is atomic.
    """

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_SPARE_BLOCKS)

    def take(self, size: int) -> Array:
        block = self._spare_block(size)
        # Through a memoryview, so that every view and tensor made from it keeps this very array alive.
        array = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(array, _recycle, weakref.ref(self._spare), block).atexit = False
        return array

    def _spare_block(self, size: int) -> Array:
        for _ in range(len(self._spare)):
            try:
                block = self._spare.pop()
            except IndexError:
                break
            if size <= len(block) <= size * _SLACK:
                return block
            self._spare.appendleft(block)
        return allocate_aligned(size)


def _recycle(spare: "weakref.ref[deque[Array]]", block: Array) -> None:
    if (blocks := spare()) is not None:
        blocks.append(block)
