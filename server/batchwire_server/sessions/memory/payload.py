"""A result on its way to a trainer, whose memory can be taken back even when part of it has been sent."""

import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Self

_PROGRESS_BYTES = 16 * 1024  # A trainer that takes less than this counts as not reading.


class Changed(Exception):
    """A payload cannot be made again as it was. Its connection must be cut, and the trainer then asks anew."""


async def _cannot_remake() -> memoryview:
    raise Changed("it cannot be made again")


class Payload:
    """The frames of one job's batches.

    Whoever sends it keeps no view of it across an `await`, and calls `restore` after each. If it was taken back
    meanwhile it is made again, and goes on from the same byte only if all before that came out the same. So the
    trainer gets exactly the second making, also from a dataset that does not repeat itself.
    """

    def __init__(self, data: memoryview, free: Callable[[], None], remake: Callable[[], Awaitable[memoryview]]) -> None:
        self._data: memoryview | None = data
        self._free, self._remake = free, remake
        self._size, self._sent, self._digest = len(data), 0, b""
        self.delivered: Callable[[], int] = int  # Grows while the trainer reads.
        self._mark = 0, time.monotonic()

    @classmethod
    def of(cls, data: bytes) -> Self:
        """One that is never taken back."""
        return cls(memoryview(data), lambda: None, _cannot_remake)

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return bytes(self.rest)

    @property
    def is_held(self) -> bool:
        return self._data is not None

    @property
    def is_sent(self) -> bool:
        return self._sent == self._size

    @property
    def rest(self) -> memoryview:
        assert self._data is not None
        return self._data[self._sent :]

    def advance(self, count: int) -> None:
        self._sent += count
        if self.is_sent:
            self.drop()

    def idle_seconds(self, now: float) -> float:
        """Since the trainer was last seen to read."""
        if (delivered := self.delivered()) >= self._mark[0] + _PROGRESS_BYTES:
            self._mark = delivered, now
        return now - self._mark[1]

    def take_back(self) -> None:
        assert self._data is not None
        self._digest = hashlib.sha256(self._data[: self._sent]).digest()
        self.drop()

    def drop(self) -> None:
        if self._data is not None:
            self._data = None
            self._free()

    async def restore(self) -> None:
        if self._data is None:
            self._data = data = await self._remake()
            if self._sent and (len(data) != self._size or hashlib.sha256(data[: self._sent]).digest() != self._digest):
                raise Changed("it came out differently")
            self._size, self._mark = len(data), (0, time.monotonic())
