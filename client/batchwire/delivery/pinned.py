"""Pinned memory for the reader's thread, which must never call CUDA.

While the loop captures a CUDA graph, an allocation or an event query on any thread fails and spoils the capture, and
pinning does both. So the loop's thread pins the blocks, one for each large tensor that it takes. A tensor for which the
reader finds none is received into ordinary memory and copied, and the stock thus grows until that no longer happens.
"""

from collections import defaultdict, deque

import torch


class PinnedStock:
    """Blocks that are pinned and unused, by size. Safe from any thread: each step on a deque is atomic."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, deque[torch.Tensor]] = defaultdict(deque)

    def add(self, size: int) -> None:
        """On the loop's thread."""
        with torch.inference_mode(False):  # The block may come to hold a batch for training.
            block = pinned(_rounded(size))
        self._blocks[len(block)].append(block)

    def take(self, size: int) -> torch.Tensor | None:
        try:
            return self._blocks[_rounded(size)].pop()[:size]
        except IndexError:
            return None


def pinned(size: int) -> torch.Tensor:
    """Bytes from torch's allocator, which holds a freed block back until the copies that read it have finished."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _rounded(size: int) -> int:
    """Up to a power of two, as that allocator does anyway, so that a block serves batches of varying size."""
    return 1 << (size - 1).bit_length()
