"""The nameless file through which a process that runs user code is reached while it is busy.

Its first bytes hold the number of a job that the server has recalled, and the time at which the process last began a
sample or a batch. The process writes its stack behind them, when it is signalled or crashes.
"""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from batchwire.errors import DataError
from batchwire_server.ipc.process_setup import STACK_SECONDS, STACK_SIGNAL
from batchwire_server.ipc.slots import nameless_file

_RECALLED = struct.Struct("<Q")  # Jobs count from 1, in the order that the worker gets them.
_PROGRESS = struct.Struct("<d")  # By `time.monotonic`, which the processes of a machine share.
_HEADER_BYTES = _RECALLED.size + _PROGRESS.size
_LOOK_SECONDS = 0.05  # Between a worker's looks at that number, and between its notes of that time.
_STACK_BYTES = 16_384
# A load that uses less than both is waiting, though it may be polling for something.
_WORKING_CPUS = 0.02
_WORKING_BYTES = 64 * 1024  # A second.


def new_worker_file() -> int:
    os.write(file := nameless_file(), bytes(_HEADER_BYTES))
    return file


def recall(file: int, number: int) -> None:
    os.pwrite(file, _RECALLED.pack(number), 0)


def seconds_since_progress(file: int) -> float:
    (noted,) = _PROGRESS.unpack(os.pread(file, _PROGRESS.size, _RECALLED.size))
    return float(time.monotonic() - noted)


def read_stack(file: int, start: int = _HEADER_BYTES) -> str:
    """Without the long list of modules that faulthandler adds to a crash."""
    return os.pread(file, _STACK_BYTES, start).decode(errors="replace").partition("\nExtension modules:")[0].strip()


def clear_stack(file: int) -> None:
    os.ftruncate(file, _HEADER_BYTES)
    os.lseek(file, 0, os.SEEK_END)


class Progress:
    """A worker's sign that it is getting on with a job of many samples."""

    def __init__(self, file: int) -> None:
        self._file, self._next_note = file, 0.0

    def note(self) -> None:
        if (now := time.monotonic()) >= self._next_note:
            self._next_note = now + _LOOK_SECONDS
            os.pwrite(self._file, _PROGRESS.pack(now), _RECALLED.size)


class Recalls:
    """A worker's count of its jobs, and its look at whether the current one is still wanted."""

    def __init__(self, file: int) -> None:
        self._file, self._number, self._next_look = file, 0, 0.0
        self._is_interrupted = False

    def begin_job(self) -> None:
        if self._is_interrupted:  # User code has swallowed it, and may have been left in any state.
            raise KeyboardInterrupt
        self._number += 1

    def check(self) -> None:
        """Raises as a bad sample does, so that it leaves the worker in no state that such a sample could not."""
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            if self._is_recalled():
                raise DataError("Nobody wants this job any more.")

    def interrupt(self, *_: object) -> None:
        """A signal's handler, which ends the worker. It spares a later job, whose code might catch it and go on."""
        if self._is_recalled():
            self._is_interrupted = True
            raise KeyboardInterrupt

    def _is_recalled(self) -> bool:
        return os.pread(self._file, _RECALLED.size, 0) == _RECALLED.pack(self._number)


class Activity(NamedTuple):
    """What a process and its descendants have done so far, and where it is."""

    cpu_seconds: float | None = 0.0  # `None` where the system does not tell.
    bytes: int = 0  # Read and written.
    stack: str = ""

    def shows_work(self, before: "Activity", seconds: float) -> bool:
        if self.cpu_seconds is None or before.cpu_seconds is None:
            return True
        cpu_seconds, moved = abs(self.cpu_seconds - before.cpu_seconds), abs(self.bytes - before.bytes)
        return cpu_seconds > _WORKING_CPUS * seconds or moved > _WORKING_BYTES * seconds


def activity_of(pid: int, file: int) -> Activity:
    """Of a process on this machine, which goes on afterwards. It blocks until the stack has been written."""
    start = os.fstat(file).st_size
    with suppress(OSError):
        if _handles_stack_signal(pid):  # Or else the signal would end it.
            os.kill(pid, STACK_SIGNAL)
            deadline = time.monotonic() + STACK_SECONDS
            while os.fstat(file).st_size == start and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.05)  # It is written line by line.
    stack = read_stack(file, start)
    if not (family := _family(pid)):
        return Activity(None, 0, stack)
    moved = 0
    for member in family:
        with suppress(OSError):
            moved += sum(int(line.split()[1]) for line in Path(f"/proc/{member}/io").read_text().splitlines()[:2])
    return Activity(sum(family.values()) / os.sysconf("SC_CLK_TCK"), moved, stack)


def _handles_stack_signal(pid: int) -> bool:
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return bool(int(caught, 16) >> (STACK_SIGNAL - 1) & 1)


def _family(pid: int) -> dict[int, int]:
    """The clock ticks of the process and of each descendant, with those of their children that have ended."""
    children: dict[int, list[int]] = {}
    ticks = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            fields, member = path.read_bytes().rpartition(b")")[2].split(), int(path.parent.name)
            children.setdefault(int(fields[1]), []).append(member)
            ticks[member] = sum(map(int, fields[11:15]))
    family = [pid] if pid in ticks else []
    for member in family:
        family += children.pop(member, [])
    return {member: ticks[member] for member in family}
