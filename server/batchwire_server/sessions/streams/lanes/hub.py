"""One pass over an iterable dataset, which all ranks read: its lanes, and the batches that they have lately given.

A hub never waits for a reader. One that lags until its batches are gone gets another hub, which replays.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import compress, islice
from operator import xor
from typing import Any

from batchwire.errors import BatchwireError, DataError, StateError
from batchwire.wire.messages import Notice
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.ipc.lane_jobs import PassSpec
from batchwire_server.sampling.streams.lane_places import Place
from batchwire_server.sessions.encodings import WantsPalette, never
from batchwire_server.sessions.streams.lanes.lane import Lane
from batchwire_server.sessions.streams.lanes.overlap import Overlap
from batchwire_server.sessions.streams.lanes.workers import LaneWorkers

logger = logging.getLogger("batchwire")

_ENTRY_BYTES = 600  # What Python spends on an entry, besides the frame.
_KEPT_STEPS = 3  # That have been sent. A trainer that reconnects has not received the last few.
_PROGRESS_SECONDS = 5.0
_ANCHORS = 4096


@dataclass(eq=False, slots=True)
class Entry:
    """One batch."""

    place: Place  # After it.
    size: int  # Draws, with those skipped.
    skipped: list[tuple[int, str]]  # Also those of batches before it that were left with no sample.
    data: bytes  # Empty where it was only counted.
    is_sent: bool
    unfit: bool  # As in `BatchResult`.


@dataclass(eq=False)
class Seat:
    """One reader's position among a hub's batches, which are numbered from its origin."""

    hub: "Hub"
    at: int  # The first batch of its next step.
    stop: int  # It will look at none from here on.
    ranks: int
    rank: int
    warned: int = 0
    palette: WantsPalette = never


class Hub:
    """The batches of a pass from `origin` on, taken from the lanes in turn as torch takes them from its workers."""

    def __init__(
        self,
        workers: LaneWorkers,
        settings: ServerSettings,
        spec: PassSpec,
        origin: Place,
        is_return: bool,
        is_alone: bool,
        on_growth: Callable[[], None],
    ) -> None:
        """`is_return` says that some of this pass has been read before, and `is_alone` that other ranks went on."""
        self.token, self._is_alone, self._on_growth = object(), is_alone, on_growth
        self.spec, self.origin, self._place, self._settings = spec, origin, origin, settings
        self._lanes = [Lane(workers, settings, self, number) for number in range(spec.facts.lanes)]
        self._digests = [0] * len(self._lanes)  # As of `_place`.
        self._log: deque[Entry] = deque()
        self._numbers: dict[Place, int] = {}  # Of the batch after each place in the log.
        self._anchors = {origin: 0}  # The same, for places from which a reader has begun.
        self.base = self.bytes = 0
        self.most_bytes = float("inf")  # Its part of what all hubs may hold.
        self.seats: set[Seat] = set()
        self.left_over: list[tuple[int, str]] = []  # Skipped samples that no batch has followed yet.
        self.ended = False
        self.error: BatchwireError | None = None  # In place of the batch at `head`.
        self.began = self.last_used = time.monotonic()
        self._overlap = Overlap(len(self._lanes))
        self._warnings: list[str] = []
        self._is_ready, self._is_closed, self._width = False, False, 1
        self._wanted = 0, 0
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._run(is_return or origin.draws > 0))

    @property
    def head(self) -> int:
        return self.base + len(self._log)

    @property
    def processes(self) -> int:
        return 0 if self.task.done() else sum(not lane.is_done for lane in self._lanes)

    @property
    def queued_bytes(self) -> int:
        return sum(lane.bytes + _ENTRY_BYTES * len(lane.queue) for lane in self._lanes)

    def __getitem__(self, number: int) -> Entry:
        return self._log[number - self.base]

    def find(self, place: Place) -> int | None:
        """The number of the batch after a place that this pass is known to have been through."""
        return self._anchors.get(place, self._numbers.get(place))

    def has(self, first: int, count: int = 1) -> bool:
        """Whether these batches can still be read."""
        return first >= self.base and all(self[number].data for number in range(first, min(first + count, self.head)))

    def seat(self, place: Place, skip: int, count: int, ranks: int, rank: int) -> Seat:
        number = self.find(place)
        assert number is not None
        if len(self._anchors) < _ANCHORS:
            self._anchors[place] = number
        self.seats.add(seat := Seat(self, number + skip, number + skip + count, ranks, rank))
        self._width = max(self._width, ranks)
        self._wake_lanes()
        return seat

    def leave(self, seat: Seat) -> None:
        self.seats.discard(seat)
        self.last_used = time.monotonic()
        if self.seats:
            self._wake_lanes()

    async def wait(self, seat: Seat, count: int) -> AsyncGenerator[Notice]:
        """Until so many batches from the seat's are known, or no more will come."""
        due = time.monotonic() + _PROGRESS_SECONDS / 5
        while True:
            is_there = self.pull(seat.at + count)
            while seat.warned < len(self._warnings):
                seat.warned += 1
                yield Notice(self._warnings[seat.warned - 1], warning=True)
            if is_there:
                return
            if self.pull(seat.at + count):
                continue
            try:
                async with asyncio.timeout(max(0, due - time.monotonic())):
                    await self._changed.wait()
            except TimeoutError:
                pass
            if time.monotonic() >= due:
                due = time.monotonic() + _PROGRESS_SECONDS
                if progress := self._progress(seat):
                    if seat is next(iter(self.seats)):
                        logger.info("%s", progress)
                    yield Notice(progress)

    def pull(self, head: int) -> bool:
        """Takes what the lanes have made, up to this number. False if there is more to wait for."""
        turn, passed = self._place.turn, 0
        while self.head < head and not (self.ended or self.error):
            lane = self._lanes[turn]
            if lane.queue:
                self._append(lane)
                passed = 0
            elif not (self._is_ready and lane.is_done):
                return False
            else:
                self.error, passed = lane.error, passed + 1
                self.ended = not self.error and passed == len(self._lanes)
            self._warn(*lane.warnings)
            turn = (turn + 1) % len(self._lanes)
        if self.error is not None:
            self.close()
        return True

    def close(self) -> None:
        """Ends the lanes, which `task` waits for."""
        if not self._is_closed:
            self._is_closed = True
            self.task.cancel()

    def wanted(self) -> tuple[int, int]:
        live = max(1, sum(bool(lane.queue) or not lane.is_done for lane in self._lanes))
        first, stop = self._wanted
        return (first - self.head) // live, -((self.head - stop) // live)

    def wants_palette(self) -> bool:
        """For all ranks if for one, since a lane does not know whose batch it makes. Their `spec` says that all can."""
        return any(seat.palette() for seat in self.seats)

    def notify(self) -> None:
        self._on_growth()
        self._changed.set()
        self._changed = asyncio.Event()
        if self.processes < len(self._lanes):  # The others have more to give.
            self._wake_lanes()

    def watch(self, lane: int, marks: list[str]) -> None:
        if marks and self._overlap.add(lane, marks):
            self._warn(
                f"{self.spec.name}: its lanes yield the same samples in other orders, so an epoch holds each up to "
                f"{len(self._lanes)} times. Divide them by get_worker_info(), or serve Pipeline(loader, lanes=1)."
            )

    def took_shortcut(self) -> None:
        self._warn(
            f"Epoch {self.spec.epoch} of {self.spec.name!r} goes on from the dataset's own state_dict, to save a long "
            "replay. If that state is incomplete, later samples differ from an unbroken run's. To replay in full, "
            "remove the folder `lanes` from the server's cache_dir."
        )

    def cannot_replay(self, reason: str) -> None:
        where = f"epoch {self.spec.epoch} of {self.spec.name!r}"
        if self._is_alone and not self._is_ready:
            raise StateError(
                f"{reason}. This rank is behind the others in {where}, and a fresh pass would give it other samples "
                "and another number of steps. Seed the dataset, keep the ranks in step, or raise read_ahead_mb."
            )
        if self.spec.facts.exact:
            raise StateError(
                f"{reason}, so {where} cannot go on without missing or repeating samples. Either the data or the code "
                "has changed, or the dataset draws from the clock or from a generator with no seed. Seed it, allow a "
                "fresh pass with Pipeline(exact=False), or go on from the next epoch with set_epoch."
            )
        self._warn(f"{reason}, so {where} goes on with a fresh pass, in which some samples come again (exact=False).")

    def _warn(self, *messages: str) -> None:
        for message in messages:
            if message not in self._warnings:
                logger.warning("%s", message)
                self._warnings.append(message)

    def _wake_lanes(self) -> None:
        if self.seats:
            self._wanted = min(seat.at for seat in self.seats), max(seat.stop for seat in self.seats)
        for lane in self._lanes:
            lane.room.set()

    def _append(self, lane: Lane) -> None:
        made, data = lane.pop()
        self.left_over += [(self._place.draws + at, reason) for at, reason in made.skipped]
        self._place = self._place.after(lane.number, made.size, made.taken, self._digests[lane.number] ^ made.digest)
        self._digests[lane.number] = made.digest
        if len(made.skipped) < made.size:
            self._log.append(Entry(self._place, made.size, self.left_over, data, is_sent=not data, unfit=made.unfit))
            self._numbers[self._place], self.left_over = self.head, []
            self.bytes += len(data) + _ENTRY_BYTES
            self._trim()
        else:  # It has used up a turn that `wanted` counted on.
            self._wake_lanes()

    def _trim(self) -> None:
        """What has been sent goes early. What has not is kept for a rank that is late, as long as there is room."""
        room = min(self._settings.read_ahead_mb * MB * self._width, self.most_bytes)
        if self.bytes <= room / 8 or not self.seats:
            return
        positions, kept = [seat.at for seat in self.seats], _KEPT_STEPS * self._width
        while self.base < min(max(positions) - 2 * self._width, self.head - kept):
            is_spent = self.base + kept <= min(positions) and all(one.is_sent for one in islice(self._log, kept))
            if self.bytes <= (room / 8 if is_spent else room):
                return
            entry = self._log.popleft()
            self.base += 1
            self.bytes -= len(entry.data) + _ENTRY_BYTES
            del self._numbers[entry.place]

    def _progress(self, seat: Seat) -> str:
        where = f"Finding its place in epoch {self.spec.epoch} of {self.spec.name!r}"
        if replays := [lane.replay for lane in self._lanes if lane.replay is not None and lane.replay[1]]:
            return f"{where}: {sum(count - done for done, count in replays):,} samples are left to replay."
        return f"{where}: {seat.at - self.head:,} batches are left to skip." if self.head < seat.at else ""

    async def _run(self, is_return: bool) -> None:
        try:
            await self._find_origin(is_return)
            self._digests, self._is_ready = [lane.digest for lane in self._lanes], True
            await _together(lane.fill() for lane in self._lanes)
        except BatchwireError as error:
            self.error = error
        except Exception as error:  # Its readers must not be left waiting for ever.
            logger.exception("Cannot deal with the lanes of %r.", self.spec.name)
            self.error = DataError(f"The lanes of {self.spec.name!r} failed: {error!r}")
        finally:
            self._is_closed = True
            self.notify()
            for lane in self._lanes:
                lane.stop()

    async def _find_origin(self, is_return: bool) -> None:
        origin = self.origin
        facts, is_lenient = self.spec.facts, origin.is_lenient
        # With exact=False, a replay that cannot succeed might use up a live source.
        if facts.repeats or not is_return or (is_lenient and facts.exact and not self._is_alone):
            lanes = self._lanes
            for may_skip in (not is_lenient, False):
                skipped = await _together(lane.seek(origin.taken[lane.number], may_skip) for lane in lanes)
                if (found := reduce(xor, (lane.digest for lane in self._lanes))) == origin.digest:
                    if any(skipped):
                        self.took_shortcut()
                    return
                lanes = list(compress(lanes, skipped))
            reason = f"A replay of {sum(origin.taken):,} samples ends in others than were recorded"
            if is_lenient:
                self._warn(
                    f"{reason}. Epoch {self.spec.epoch} of {self.spec.name!r} goes on from there (strict=False)."
                )
                self._place = Place(origin.draws, origin.turn, tuple(lane.taken for lane in self._lanes), found)
                return
        else:
            reason = "The dataset does not repeat itself, and the server no longer holds the place asked for"
        self.cannot_replay(reason)
        self._place = Place.start(len(self._lanes), origin.draws)
        await _together(lane.seek(0) for lane in self._lanes)


async def _together(work: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Raises the first error, once all the rest has ended."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one) for one in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
