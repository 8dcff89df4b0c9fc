"""Reusable shared memory for large results.

A slot is a file with no name: it does not count against /dev/shm, and it goes with the last process that holds it.
The HTTP process owns every slot, and assigns one to a worker for one job.
"""

import asyncio
import mmap
import os
import tempfile
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

_IDLE_SECONDS = 5  # Spare slots are given back to the system after this long without work.
_MAPPED_SLOTS = 256  # A worker keeps this many mapped, since touching fresh pages costs more than the copy.
_MIN_BYTES = 4 * 2**20
_LEAD_BYTES = 256 * 1024  # In front of reserved memory, for the frame's header and any small arrays.


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("batchwire")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Slot:
    """One slot, as the HTTP process holds it."""

    def __init__(self) -> None:
        self.fd = nameless_file()
        self._memory = memoryview(b"")

    def view(self, start: int, end: int) -> memoryview:
        if len(self._memory) < end:
            self._memory = memoryview(mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ))
        return self._memory[start:end]

    def close(self) -> None:
        self._memory = memoryview(b"")
        os.ftruncate(self.fd, 0)  # Frees the pages even though workers still map them.
        os.close(self.fd)


class Slots:
    """The HTTP process's pool of spare slots."""

    def __init__(self, most_spare: int) -> None:
        self._most_spare = most_spare
        self._spare: list[Slot] = []
        self._timer: asyncio.TimerHandle | None = None
        self._used = False

    def take(self) -> Slot:
        self._used = True
        return self._spare.pop() if self._spare else Slot()

    def release(self, slot: Slot) -> None:
        if len(self._spare) >= self._most_spare:
            slot.close()
            return
        self._spare.append(slot)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self._used:
            self._used = False
            self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close_if_idle)
        else:
            self.close()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self._spare:
            self._spare.pop().close()


class Inline:
    """A job's output where it has no slot."""

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, pieces: Sequence[bytes | memoryview]) -> int:
        for piece in pieces:
            self.data += piece
        return len(self.data)


class SlotWriter:
    """The worker's side of the slots."""

    def __init__(self) -> None:
        self._mapped: OrderedDict[int, memoryview] = OrderedDict()
        self._fd = self._inode = -1
        self._memory = memoryview(b"")
        self._reserved = memoryview(b"")
        self.start = self.end = 0  # Of the output, in the slot.

    def open(self, fd: int) -> None:
        status = os.fstat(fd)
        self._fd, self._inode, self.start, self.end = fd, status.st_ino, 0, 0
        self._memory = self._mapped.pop(self._inode, memoryview(b""))

    def reserve(self, size: int) -> memoryview | None:
        """Memory for one piece of the first write, which then needs no copy."""
        if self.end or self._reserved:
            return None
        self._grow(_LEAD_BYTES + size)
        self._reserved = self._memory[_LEAD_BYTES : _LEAD_BYTES + size]
        return self._reserved

    def write(self, pieces: Sequence[bytes | memoryview]) -> int:
        if self._reserved:
            pieces = self._around_reserved(pieces)
        for piece in pieces:
            if (end := self.end + len(piece)) > len(self._memory):
                self._grow(end)
            self._memory[self.end : end] = piece
            self.end = end
        return self.end - self.start

    def _around_reserved(self, pieces: Sequence[bytes | memoryview]) -> Sequence[bytes | memoryview]:
        """Writes what comes before the reserved piece right in front of it, and returns what is left to write."""
        reserved, self._reserved = np.frombuffer(self._reserved, np.uint8), memoryview(b"")
        inside = [
            place for place, one in enumerate(pieces) if np.may_share_memory(reserved, np.frombuffer(one, np.uint8))
        ]
        lead = sum(map(len, pieces[: inside[0]])) if inside else 0
        if len(inside) != 1 or len(pieces[inside[0]]) != len(reserved) or lead > _LEAD_BYTES:
            return [bytes(one) if place in inside else one for place, one in enumerate(pieces)]
        self.start = self.end = _LEAD_BYTES - lead
        self.write(pieces[: inside[0]])
        self.end += len(reserved)
        return pieces[inside[0] + 1 :]

    def _grow(self, size: int) -> None:
        if size <= len(self._memory):
            return
        if os.fstat(self._fd).st_size < size:
            os.ftruncate(self._fd, max(2 * size, _MIN_BYTES))  # Pages cost nothing until they are written.
        self._memory = memoryview(mmap.mmap(self._fd, 0))

    def close(self) -> None:
        os.close(self._fd)
        self._reserved = memoryview(b"")
        self._mapped[self._inode] = self._memory
        if len(self._mapped) > _MAPPED_SLOTS:
            self._mapped.popitem(last=False)
