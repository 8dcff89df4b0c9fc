"""The interfaces between the service and each kind of streamed dataset."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple, Protocol

from batchwire.wire.messages import Notice, Places
from batchwire.wire.settings import Cursor
from batchwire_server.ipc.jobs import BatchResult, Description, Preview
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.streams.rows import RowSource
from batchwire_server.sessions.encodings import WantsPalette, never
from batchwire_server.sessions.memory.payload import Payload


class Sent(NamedTuple):
    """Some consecutive batches of one rank."""

    places: Places
    result: BatchResult
    payload: bytes | Payload  # Their frames, or one preview. It is good until the next item is asked for.


class Skip(NamedTuple):
    """Something that was left out before it had a place in any batch: a bad record, or a damaged chunk."""

    reason: str


class Flow(Protocol):
    """One rank's way through one epoch, from a cursor."""

    cursor: Cursor  # The one asked for, filled in. Its `place` is never `None`.
    end: Cursor | None  # Once `results` has met the end of the epoch: all ranks' steps, and `draws == consumed`.

    def results(
        self,
        start: int,
        stop: int,
        encodings: Sequence[str],
        preview: Preview | None = None,
        palette: WantsPalette = never,
    ) -> AsyncGenerator[Sent | Notice | Skip]:
        """The steps from `start`, which is not before the cursor's. Closing it drops the outstanding work."""
        ...


class Streamer(Protocol):
    """The maker of one kind's flows, and the keeper of the work that ranks share."""

    async def open(self, dataset: Description, settings: Resolved, cursor: Cursor) -> Flow:
        """Quick: it reads no data. A cursor with no `place` is at the start of its epoch, or `step` steps past it."""
        ...

    def adapt(self, dataset: Description, settings: Resolved, cursor: Cursor) -> tuple[Cursor, list[str]]:
        """For `strict=False`: a cursor that goes on from this one in today's data, and what has changed."""
        ...

    async def close(self) -> None: ...


class Group(NamedTuple):
    """Some consecutive rows of one part of a mix."""

    mark: Any  # JSON, from which a feed begins with this very group again.
    rows: RowSource
    skips: Sequence[Skip] = ()


Feed = AsyncGenerator[Group | Notice]  # One part's groups, lap after lap.
