"""The interface between the pool and a place where workers run."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from batchwire_server.ipc.jobs import Job
from batchwire_server.ipc.lane_jobs import LaneJob
from batchwire_server.ipc.loading import TakeStock


@dataclass
class Reply:
    """A job's result and payload.

    Whoever holds a reply calls `release` once, and does not read `payload` afterwards.
    """

    result: Any
    payload: memoryview = field(default_factory=lambda: memoryview(b""))
    free: Callable[[], None] = lambda: None
    released: bool = False
    is_own: bool = False  # The payload's memory is this reply's alone, so it may be kept after all.
    outgrown: int = 0  # The bytes by which its worker has grown, if that is past `worker_growth_mb`.
    slot_bytes: int = 0  # All that its slot takes, where it has one.

    @property
    def bytes(self) -> int:
        return max(len(self.payload), self.slot_bytes)

    def release(self) -> None:
        self.released, self.payload = True, memoryview(b"")
        self.free()


class Worker(Protocol):
    """One worker, seen from the HTTP process."""

    name: str
    load: Hashable  # Workers with the same value share one load of the targets, and so have the same data.
    # `None` is shared with no other.

    def send(self, job: Job | LaneJob | TakeStock, expected_bytes: int) -> None:
        """Queues a job without waiting."""

    def recall(self) -> None:
        """Asks it to drop its oldest job between two samples, without waiting. That job is still answered."""

    def interrupt(self) -> None:
        """Ends it by an exception in the job that was recalled, if it is still on that, without waiting."""

    async def seconds_since_progress(self) -> float:
        """Since it last began a batch, or a sample that it loads alone. Infinite where that cannot be learnt."""
        ...

    async def receive(self) -> Reply:
        """The reply to the oldest job. Raises `EOFError` when the worker dies, with or without a job."""
        ...

    async def stop(self, *, hung: bool = False, refused: bool = False) -> str:
        """Ends the worker if need be, frees what it held, and says how it ended. `refused` is for its data."""
        ...


class Backend(Protocol):
    """A place where workers run: this machine, or a Ray cluster."""

    async def start_worker(self, lane: bool = False) -> Worker:
        """Raises `BatchwireError` where the targets cannot be loaded, and `WorkerLost` where trying again may help.

        One for a `lane`, as an extra worker is too, must start even where the pool's workers have taken every CPU.
        """
        ...

    async def close(self) -> None: ...
