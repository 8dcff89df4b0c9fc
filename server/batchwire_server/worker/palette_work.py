"""What a worker keeps from one job to the next for the `palette` encoding. None of it can change a decoded batch."""

from weakref import WeakKeyDictionary

import numpy as np

from batchwire.wire.codec.palettes import Palettes
from batchwire_server.pipeline.fetcher import Fetcher

_palettes: WeakKeyDictionary[Fetcher, Palettes] = WeakKeyDictionary()


def palettes_of(fetcher: Fetcher) -> Palettes:
    return _palettes.setdefault(fetcher, Palettes())


class Scratch:
    """Memory to stack one batch into, in place of its slot.

    A slot that held the floats too would take four times what the budget is charged, for as long as its frame waits.
    """

    _memory = memoryview(b"")  # One for the process: a batch is written out before the next is made.

    def __init__(self) -> None:
        self._is_taken = False

    def reserve(self, size: int) -> memoryview | None:
        if self._is_taken:
            return None
        if len(Scratch._memory) < size:
            Scratch._memory = np.empty(size, np.uint8).data
        self._is_taken = True
        return Scratch._memory[:size]
