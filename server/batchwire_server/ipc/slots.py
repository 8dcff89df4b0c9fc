"""Reusable shared memory for large results.

A slot is a file with no name: it does not count against /dev/shm, and it goes with the last process that holds it.
The HTTP process owns every slot, and assigns one to a worker for one job.
"""

import asyncio
import math
import mmap
import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from batchwire_server.ipc import descriptors

_IDLE_SECONDS = 5  # Spare slots are given back to the system after this long without work.
_MAPPED_SLOTS = 256  # A worker keeps this many mapped, since touching fresh pages costs more than the copy.
_MIN_BYTES = 4 * 2**20
_LEAD_BYTES = 256 * 1024  # In front of reserved memory, for the frame's header and any small arrays.
_SLACK = (
    1.25  # A slot keeps up to this many times the pages that it needs, since the next batch may be a little larger.
)


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("batchwire")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Slot:
    """One slot, as the HTTP process holds it."""

    def __init__(self) -> None:
        self.fd = nameless_file()
        self.bytes = 0  # Of memory that it takes, as of the last `fit`.
        self._memory = memoryview(b"")

    def fit(self, size: int) -> None:
        """Frees the pages that a larger result has left past `size`. No worker may be writing."""
        status = os.fstat(self.fd)
        if status.st_blocks * 512 > size * _SLACK + mmap.PAGESIZE:
            os.ftruncate(self.fd, size)
            os.ftruncate(self.fd, status.st_size)  # Workers still map all of it.
            status = os.fstat(self.fd)
        self.bytes = status.st_blocks * 512

    def view(self, start: int, end: int) -> memoryview:
        if len(self._memory) < end:
            try:
                self._memory = memoryview(mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ))
            except OSError:  # A mapping takes a descriptor of its own, and a copy takes none.
                with open(self.fd, "rb", closefd=False) as file:
                    file.seek(start)
                    return memoryview(file.read(end - start))
        return self._memory[start:end]

    def close(self) -> None:
        self._memory = memoryview(b"")
        os.ftruncate(self.fd, 0)  # Frees the pages even though workers still map them.
        os.close(self.fd)


class Slots:
    """The HTTP process's pool of spare slots."""

    def __init__(self, most_spare: int) -> None:
        self._most_spare = most_spare
        self.room: Callable[[], float] = lambda: math.inf  # For spare slots, in bytes. The memory budget sets it.
        self.spare_bytes = 0
        self._spare: list[Slot] = []
        self._timer: asyncio.TimerHandle | None = None
        self._used = False

    def take(self, size: int) -> Slot | None:
        """One for a result of about this size. A stream of small batches leaves the large slots to others."""
        self._used, size = True, size + _LEAD_BYTES
        fitting = (slot for slot in reversed(self._spare) if size / 4 <= slot.bytes + _LEAD_BYTES <= 2 * size)
        if (slot := next(fitting, None)) is None:
            return Slot() if descriptors.is_plentiful() else None  # The socket will do.
        self._remove(slot)
        return slot

    def shed(self) -> None:
        """Closes the oldest spare slots, while there are too many or they have no room."""
        while self._spare and (len(self._spare) > self._most_spare or self.spare_bytes > self.room()):
            self._remove(slot := self._spare[0])
            slot.close()

    def _remove(self, slot: Slot) -> None:
        self._spare.remove(slot)
        self.spare_bytes -= slot.bytes

    def release(self, slot: Slot) -> None:
        self._spare.append(slot)
        self.spare_bytes += slot.bytes
        self.shed()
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
        self.spare_bytes = 0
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
        self._most_mapped = min(_MAPPED_SLOTS, descriptors.open_file_limit() // 8)  # Each takes a descriptor.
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
        if len(self._mapped) > self._most_mapped:
            self._mapped.popitem(last=False)
