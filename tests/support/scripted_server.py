"""A connection that plays a server of one streamed dataset, with faults at chosen steps."""

import io
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

from batchwire import RemoteLoader, StateError, UnavailableError
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.messages import UNKNOWN, End, EpochLayout, Places, batch_entries, error_frame
from batchwire.wire.settings import Batching, Cursor


@dataclass(eq=False)
class ScriptedServer:
    """Each batch is one draw, `[epoch, number]`."""

    draws: int = 7
    url: str = "http://one"
    fingerprint: str = "data"
    down: bool = False
    faults: dict = field(default_factory=dict)  # By step, once each: an error, a frame, or None to cut the stream.
    requests: list = field(default_factory=list)  # Those that asked for batches.
    adapted: int = 0
    reached: bool = True

    def json(self, *_, **__):
        return {"size": None, "streamed": True, "defaults": {"batch_size": 1, "drop_last": False}}

    @contextmanager
    def stream(self, body, _):
        if self.down:
            raise UnavailableError(f"Cannot reach {self.url}.")
        if body.get("strict", True) and body["cursor"].get("fingerprint", self.fingerprint) != self.fingerprint:
            raise StateError("The fingerprint differs.")
        self.adapted += "strict" in body
        if body["stop"] != 0:
            self.requests.append(body)
        yield io.BytesIO(b"".join(self._frames(body))).readinto

    def _frames(self, body):
        cursor, ranks, rank = Cursor.from_dict(body["cursor"]), body["world_size"], body["rank"]
        start, cut = max(body["start"] or 0, cursor.step), Batching(batch_size=1, world_size=ranks)
        if cursor.place is None:
            cursor = replace(cursor, step=0, consumed=0, place="0")
        cursor = replace(cursor, fingerprint=self.fingerprint, sampler="sequential", seed=0, draws=None, cut=cut)
        changes = ["a shard was added"] * (body["cursor"].get("fingerprint", self.fingerprint) != self.fingerprint)
        yield EpochLayout(cursor, UNKNOWN, UNKNOWN, {}, 1, changes=changes).pack("")
        step, draw = cursor.step, int(cursor.place)
        while body["stop"] is None or step < body["stop"]:
            if draw == self.draws:
                yield End(step, replace(cursor, step=step, consumed=draw, draws=draw, place=str(draw))).pack()
                return
            if step >= start and step in self.faults:
                if not isinstance(fault := self.faults.pop(step), bytes):
                    yield b"" if fault is None else error_frame(fault)
                    return
                yield fault
            own, draw = draw + rank, min(draw + ranks, self.draws)
            if step >= start and (own < draw or body["even_batches"]):
                yield Places(step, [str(draw)], draw == self.draws).pack()
                entries = batch_entries(step, draw, [own % self.draws], (), int(own >= draw))
                yield from encode_batch([cursor.epoch, own % self.draws], entries)
            step += 1
        yield End(step).pack()


def scripted_loader(*servers, **options):
    with mock.patch("batchwire.loader.connect", return_value=list(servers)):
        return RemoteLoader("", "stream", **options)
