"""One rank's way through one epoch of an iterable dataset."""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from batchwire.wire.frames import HEAD, pack_header
from batchwire.wire.messages import Notice, Places, batch_entries
from batchwire.wire.settings import Cursor
from batchwire_server.ipc.jobs import BatchResult, Preview
from batchwire_server.ipc.lane_jobs import PassSpec
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.streams.lane_places import Dealing, Place
from batchwire_server.sessions.encodings import WantsPalette, never
from batchwire_server.sessions.streams.flow import Sent, Skip
from batchwire_server.sessions.streams.lanes.hub import Entry, Seat
from batchwire_server.sessions.streams.lanes.hubs import Hubs

_SENT_BYTES = 2**20
_SENT_STEPS = 256
_BARE = len(pack_header({"type": "batch"}))  # Of a lane's frame, before its layout.


class LaneFlow:
    """The `Flow` of an iterable dataset."""

    def __init__(self, hubs: Hubs, spec: PassSpec, settings: Resolved, cursor: Cursor, place: Place) -> None:
        self._hubs, self._spec, self._settings = hubs, spec, settings
        self._dealing = Dealing(settings.cut.world_size, settings.cut.drop_last)
        self.cursor = cursor
        self.end: Cursor | None = None
        self._step, self._place = cursor.step, place  # The last step whose place is known.

    async def results(
        self,
        start: int,
        stop: int,
        encodings: Sequence[str],
        preview: Preview | None = None,
        palette: WantsPalette = never,
    ) -> AsyncGenerator[Sent | Notice | Skip]:
        if self.cursor.finished:
            self.end = self.cursor
        spec = replace(self._spec, encodings=tuple(sorted(encodings)), preview=preview)
        (ranks, _), rank, was_left = self._dealing, self._settings.rank, False
        while self.end is None and start < stop:
            skip, count = (start - self._step) * ranks, (stop - start - 1) * ranks + self._dealing.sight
            with self._hubs.seat(spec, self._place, skip, count, ranks, rank, was_left) as seat:
                seat.palette = palette
                async with aclosing(self._read(seat, seat.at - skip, start, stop)) as items:
                    async for item in items:
                        yield item
            start, was_left = max(start, self._step), True

    async def _read(self, seat: Seat, origin: int, step: int, stop: int) -> AsyncGenerator[Sent | Notice | Skip]:
        """Until the end, or until the hub has left this rank behind. `origin` numbers the batch after `_place`."""
        hub, dealing, first_step = seat.hub, self._dealing, self._step
        while step < stop and self.end is None:
            async with aclosing(hub.wait(seat, dealing.sight)) as notices:
                async for notice in notices:
                    yield notice
            if not hub.has(seat.at, dealing.ranks):
                return
            if hub.error is not None and hub.head < seat.at + dealing.ranks:
                raise hub.error
            sent = self._deal(seat, step, stop)
            step += len(sent.places.places) if sent else 0
            if hub.ended and (sent is None or sent.places.last):
                steps = dealing.steps(hub.head - origin)
                place = hub[min(origin + steps * dealing.ranks, hub.head) - 1].place if steps else self._place
                ending = {"consumed": place.draws, "draws": place.draws, "place": str(place)}
                self.end = replace(self.cursor, step=first_step + steps, **ending)  # type: ignore[arg-type]
                for draw, reason in hub.left_over if self._settings.rank == 0 else ():
                    yield Skip(f"sample {draw}, which {reason}")
            if sent is not None:
                with self._hubs.sending(len(sent.payload)):
                    yield sent

    def _deal(self, seat: Seat, step: int, stop: int) -> Sent | None:
        """The steps that are at hand. `None` where this rank has no more."""
        hub, dealing, rank = seat.hub, self._dealing, self._settings.rank
        result, places, pieces, size, is_last = BatchResult(), list[str](), list[bytes | memoryview](), 0, False
        while step + len(places) < stop and len(places) < _SENT_STEPS and size < _SENT_BYTES:
            if not hub.pull(seat.at + dealing.sight):
                break
            count = min(hub.head - seat.at, dealing.ranks)
            is_short = count < dealing.ranks
            if count <= 0 or (is_short and (dealing.drop_last or hub.error is not None)):
                break
            if rank >= count and not self._settings.even_batches:
                break
            # A rank that the last step has no batch for repeats another rank's.
            entry, place = hub[seat.at + rank % count], hub[seat.at + count - 1].place
            if not entry.data:
                break
            frame = _stamped(entry, step + len(places), place.draws, rank >= count, hub.spec.preview is not None)
            pieces += frame
            size += sum(map(len, frame))
            result.ends.append(size)
            result.count += 1
            result.unfit += entry.unfit
            result.samples += len(_indices(entry)) if entry.skipped else entry.size
            if rank < count:
                result.skipped += entry.skipped
                entry.is_sent = True
            places.append(str(place))
            seat.at += count
            self._step, self._place = step + len(places), place
            is_last = hub.ended and not dealing.steps(hub.head - seat.at)
        return Sent(Places(step, places, is_last), result, b"".join(pieces)) if places else None


def _indices(entry: Entry) -> list[int]:
    draws, skipped = range(entry.place.draws - entry.size, entry.place.draws), dict(entry.skipped)
    return [draw for draw in draws if draw not in skipped] if skipped else list(draws)


def _stamped(entry: Entry, step: int, consumed: int, is_repeat: bool, is_json: bool) -> list[bytes | memoryview]:
    indices, skipped = _indices(entry), [] if is_repeat else [draw for draw, _ in entry.skipped]
    entries = batch_entries(step, consumed, indices, skipped, len(indices) * is_repeat)
    if is_json:
        return [json.dumps({**json.loads(entry.data), "skipped": [], "repeated": 0, **entries}).encode()]
    size = HEAD.unpack_from(entry.data)[2]
    return [pack_header({"type": "batch", **entries}, entry.data[_BARE:size]), memoryview(entry.data)[size:]]
