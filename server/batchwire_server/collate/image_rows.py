"""The memory of a batch of images, which a decoder fills one image at a time, so that collation copies nothing."""

from collections.abc import Callable, Sequence
from math import prod
from types import TracebackType
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

_MOST_BYTES = 2**30  # One stray image of a huge size must not claim memory for a whole batch of them.


class ImageRows:
    """The images of the batch that is made within this block. They are valid only until that batch is encoded.

    It is the process's state, since mixes and streams lie between the worker and the decoder.
    """

    current: ClassVar["ImageRows | None"] = None

    def __init__(self, count: int, reserve: Callable[[int], memoryview | None] | None) -> None:
        self._count, self._reserve = count, reserve
        self._block: NDArray[np.uint8] | None = None
        self._given: list[torch.Tensor] = []

    def __enter__(self) -> None:
        ImageRows.current = self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        ImageRows.current = None

    def take(self, shape: tuple[int, ...]) -> torch.Tensor | None:
        """The next row, if there is one of this shape. The first image decides the shape."""
        if self._block is None and (size := self._count * prod(shape)) <= _MOST_BYTES:
            memory = self._reserve(size) if self._reserve else None
            flat = np.empty(size, np.uint8) if memory is None else np.frombuffer(memory, np.uint8)
            self._block = flat.reshape(self._count, *shape)
        if self._block is None or self._block.shape[1:] != shape or len(self._given) == self._count:
            return None
        self._given.append(torch.from_numpy(self._block[len(self._given)]))
        return self._given[-1]

    def joined(self, images: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """The images as one tensor, if they are the rows that were taken, in that order."""
        if self._block is None or list(map(id, images)) != list(map(id, self._given)):
            return None
        return torch.from_numpy(self._block[: len(images)])


def empty_image(height: int, width: int) -> torch.Tensor:
    """A uint8 (3, height, width) tensor to fill, in the batch if one is being made."""
    row = ImageRows.current.take((3, height, width)) if ImageRows.current else None
    return torch.empty((3, height, width), dtype=torch.uint8) if row is None else row


def stack_images(images: Sequence[torch.Tensor]) -> torch.Tensor:
    """As `torch.stack`."""
    batch = ImageRows.current.joined(images) if ImageRows.current else None
    return torch.stack(list(images)) if batch is None else batch
