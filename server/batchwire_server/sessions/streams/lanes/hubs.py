"""The hubs of one server: which of them a reader joins, and how long each is kept."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from batchwire.errors import SettingsError, UnavailableError
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.ipc.lane_jobs import PassSpec
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.streams.lane_places import Dealing, Place
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.streams.lanes.hub import Hub, Seat
from batchwire_server.sessions.streams.lanes.readers import Readers
from batchwire_server.sessions.streams.lanes.workers import LaneWorkers

_NEAR_STEPS = 64  # A reader that skips further past a hub's other readers would leave them behind.
_IDLE_RUNNING = 4  # Hubs of one dataset and seed that keep their lanes with no reader.
_IDLE_HUBS = 256
_RECORDS = 1024
_LAG_SECONDS = 5  # While memory is short, a pass waits only this long for a trainer that reconnects.


class Hubs:
    """Every pass that is being read, or lately was. It is one of the memory budget's stores."""

    def __init__(self, pool: Pool, settings: ServerSettings, budget: Budget) -> None:
        self._workers, self._settings, self._budget = LaneWorkers(pool, settings), settings, budget
        self._hubs: list[Hub] = []  # The newest first.
        self._timers: dict[Hub, asyncio.TimerHandle] = {}
        self._readers: dict[tuple[PassSpec, int], Readers] = {}  # By world size too. The last used comes last.
        self._closing: set[asyncio.Task[None]] = set()
        self._sending = 0
        budget.stores.add(self)

    @property
    def bytes(self) -> int:
        return self._sending + sum(hub.bytes + hub.queued_bytes for hub in self._hubs)

    def shed(self) -> None:
        """Drops the passes that nobody reads, except those that cannot be replayed."""
        for hub in self._idle():
            if hub.spec.facts.repeats and time.monotonic() - hub.last_used > _LAG_SECONDS:
                self._drop(hub)

    @contextmanager
    def sending(self, size: int) -> Iterator[None]:
        """While a copy of some batches is on its way to a rank."""
        self._sending += size
        try:
            self._budget.measure()
            yield
        finally:
            self._sending -= size

    @contextmanager
    def seat(
        self, spec: PassSpec, place: Place, skip: int, count: int, ranks: int = 1, rank: int = 0, was_left: bool = False
    ) -> Iterator[Seat]:
        """For `count` batches, from `skip` after the place. `was_left` says that another hub has left it behind."""
        same = [hub for hub in self._hubs if hub.spec == spec]
        readers, is_start = self._readers_of(spec, ranks), not place.draws and not was_left
        is_peek = not place.draws and count <= Dealing(ranks, spec.drop_last).sight
        for one in same:
            for other in one.seats:
                if other.ranks == ranks and other.rank in readers.steps:
                    readers.reach(one.token, other.rank, other.at // ranks)
        oldest = max((one.base // ranks for one in same if one.token is readers.hub), default=0)
        is_late = readers.is_late(rank, is_start, oldest)
        if is_late and readers.encodings != spec.encodings:
            if not is_peek:
                readers.refuse(rank)
            raise SettingsError(
                f"Rank {rank} asks for other encodings than the ranks that have begun epoch {spec.epoch} of "
                f"{spec.name!r}. That dataset does not repeat itself, so they must all read the same batches. "
                "Give palette=False to all ranks or to none, and run one version of batchwire on them."
            )
        allowed = (hub for hub in same if not is_late or hub.token is readers.hub)
        hub = next((hub for hub in allowed if _suits(hub, place, skip, ranks)), None)
        is_alone = False
        if hub is None:
            self._make_room(spec)
            is_alone = ranks > 1 and spec.preview is None and (was_left or is_late)
            is_late |= spec.part is not None and any(one.seats for one in same)  # A feed does not know its rank.
            is_return = spec.preview is None and (was_left or is_late or skip > 0)
            hub = Hub(self._workers, self._settings, spec, place, is_return, is_alone, self._budget.measure)
            self._hubs.insert(0, hub)
        if is_alone and not is_peek:
            readers.refuse(rank)
        elif not is_peek and not hub.error:
            readers.join(hub.token, spec.encodings, rank, is_start)
        if timer := self._timers.pop(hub, None):
            timer.cancel()
        seat = hub.seat(place, skip, count, ranks, rank)
        self._tidy()
        try:
            yield seat
        finally:
            hub.leave(seat)
            if not is_peek:
                readers.reach(hub.token, rank, seat.at // ranks)
            if not hub.seats and hub in self._hubs:
                self._timers[hub] = asyncio.get_running_loop().call_later(self._lifetime(hub), self._drop, hub)
                self._tidy()

    async def close(self) -> None:
        for hub in list(self._hubs):
            self._drop(hub)
        await asyncio.gather(*self._closing, return_exceptions=True)
        await self._workers.close()

    def _readers_of(self, spec: PassSpec, ranks: int) -> Readers:
        """Nothing is kept where a rank can be given the same pass again, or has no other to agree with."""
        key = replace(spec, encodings=()), ranks  # Ranks with other encodings cannot share a hub, and must be refused.
        readers = self._readers.pop(key, None) or Readers()
        if ranks > 1 and not spec.facts.repeats and spec.preview is None:
            self._readers[key] = readers
            if len(self._readers) > _RECORDS:
                del self._readers[next(iter(self._readers))]
        return readers

    def _lifetime(self, hub: Hub) -> float:
        """With no reader. A pass that has run for long, or cannot be replayed, outlasts a trainer's validation."""
        idle, most = self._settings.idle_timeout, self._settings.session_timeout
        is_cheap = hub.error is not None or hub.spec.preview is not None
        worth = 0 if is_cheap else time.monotonic() - hub.began if hub.spec.facts.repeats or hub.ended else most
        return max(idle, min(worth, most))

    def _idle(self) -> list[Hub]:
        """Those that are least missed first."""
        idle = (hub for hub in self._hubs if not hub.seats)
        return sorted(idle, key=lambda hub: (not (hub.spec.facts.repeats or hub.ended), hub.last_used))

    def _make_room(self, spec: PassSpec) -> None:
        most, needed = self._settings.max_lanes, spec.facts.lanes
        if (busy := sum(hub.processes for hub in self._hubs if hub.seats)) + needed > most:
            raise UnavailableError(
                f"{spec.name!r} needs {needed} lanes, and {busy} of the server's max_lanes={most} are in use."
            )
        for hub in self._idle():
            if hub.processes and sum(one.processes for one in self._hubs) + needed > most:
                self._drop(hub)

    def _tidy(self) -> None:
        """Half of `memory_mb` is for hubs: a quarter of that for the idle ones, and the rest in even shares."""
        room, idle = self._settings.memory_mb * MB / 2, self._idle()
        busy = [hub for hub in self._hubs if hub.seats]
        for hub in busy:
            hub.most_bytes = room * 3 / 4 / len(busy)
        held, running = 0, dict[tuple[str, int], int]()
        for number, hub in enumerate(reversed(idle)):
            key = hub.spec.name, hub.spec.seed
            running[key] = running.get(key, 0) + bool(hub.processes)
            held += hub.bytes
            if number and (number >= _IDLE_HUBS or held > room / 4 or (hub.processes and running[key] > _IDLE_RUNNING)):
                held -= hub.bytes
                self._drop(hub)

    def _drop(self, hub: Hub) -> None:
        self._hubs.remove(hub)
        if timer := self._timers.pop(hub, None):
            timer.cancel()
        hub.close()
        self._closing.add(hub.task)
        hub.task.add_done_callback(self._closing.discard)


def _suits(hub: Hub, place: Place, skip: int, ranks: int) -> bool:
    """A failed one is joined only while it is read, since its fault may pass."""
    if (number := hub.find(place)) is None or not hub.has(number + skip, ranks) or (hub.error and not hub.seats):
        return False
    return not hub.seats or number + skip <= max(hub.head, *(seat.at for seat in hub.seats)) + _NEAR_STEPS * ranks
