"""The messages of a stream as typed values: what the server packs into frames, and what the client reads."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from batchwire.errors import BatchwireError, ProtocolError, from_code, quoted
from batchwire.wire.frames import Frame, Transit, pack_header
from batchwire.wire.settings import MAX_COUNT, Cursor

HEARTBEAT = pack_header({"type": "heartbeat"})
UNKNOWN = MAX_COUNT  # The steps of a streamed dataset's epoch. On the wire it is null.
SPECULATIVE_STEPS = 8  # Enough to cover opening the next stream, and little to waste after the last epoch.


class EpochLayout(NamedTuple):
    """The `start` frame: how a server divides an epoch into steps."""

    cursor: Cursor  # The one asked for, with every field filled in.
    steps: int  # Of this rank.
    epoch_steps: int
    probe: Mapping[str, Any]  # Digests of one fixed batch's fields.
    workers: int
    url: str = ""  # Where it was read from.
    content: str = ""  # The second part of the fingerprint.
    warnings: Sequence[str] = ()  # About the dataset.
    slow_epochs: bool = False  # Beginning an epoch costs so much that none should be asked for on speculation.
    changes: Sequence[str] = ()  # What differs from the cursor that was sent with `strict` off.
    params: str = ""  # Those that decide these batches: not a default, nor one that the served function never read.
    code: str = ""  # Its version, on a server that reloads it.
    served_seed: int = 0  # The default, where another variant may have another.
    reports: bool = False  # The server takes reports of the training loop.

    @property
    def streamed(self) -> bool:
        return self.cursor.place is not None

    def pack(self, session: str) -> bytes:
        unused = {"url", *(name for name in self._field_defaults if not getattr(self, name))}
        entries = {name: value for name, value in self._asdict().items() if name not in unused}
        entries |= {name: None for name in ("steps", "epoch_steps") if entries[name] == UNKNOWN}
        cursor = {name: one for name, one in asdict(self.cursor).items() if one or name not in ("place", "roster")}
        return pack_header({"type": "start", "session": session, **entries, "cursor": cursor})


class Batch(NamedTuple):
    """A `batch` frame: its place in the epoch, its samples, and what the codec builds the batch from.

    It does not keep the frame. Hundreds wait in the prefetch queue, and every object in it is work for the collector.
    """

    step: int
    consumed: int
    indices: list[int]
    skipped: Sequence[int]
    repeated: int
    tree: Any
    arrays: list[Any]  # The spec of each.
    payloads: list[Any]
    size: int  # On the wire, in bytes.
    place: str | None = None  # These two are a streamed dataset's, from the `places` frame before it.
    last: bool = False
    transit: Transit | None = None


class Places(NamedTuple):
    """The `places` frame of a streamed dataset, which comes before the batches that it speaks of."""

    step: int  # Of the first of them.
    places: Sequence[str]  # The cursor's `place` once each of these steps is done. It is the same on every rank.
    last: bool = False  # The last of these steps ends the epoch.

    def pack(self) -> bytes:
        return pack_header({"type": "places", **self._asdict()})


class Notice(NamedTuple):
    """The `notice` frame of a streamed dataset: how a long wait is going, or a warning about the data."""

    message: str
    warning: bool = False

    def pack(self) -> bytes:
        return pack_header({"type": "notice", **self._asdict()})


class End(NamedTuple):
    """The `end` frame, without which a stream counts as cut."""

    step: int | None  # The first that was not sent.
    cursor: Cursor | None = None  # Where a streamed dataset's epoch has ended: the same on every rank, and finished.

    def pack(self) -> bytes:
        ending = {} if self.cursor is None else {"cursor": self.cursor.to_dict()}
        return pack_header({"type": "end", "step": self.step, **ending})


class Built(NamedTuple):
    """The `variant` frame, which comes once a variant has been built."""

    params: str  # As in a layout.
    code: str
    shape: Any = None  # What the target returned, with names in the place of its loaders.
    fixed: Mapping[str, bool] = {}  # Each parameter that the server fixes, and whether at another value than was asked.

    def pack(self) -> bytes:
        return pack_header({"type": "variant", **self._asdict()})


def batch_entries(
    step: int, consumed: int, indices: list[int], skipped: Sequence[int], repeated: int
) -> dict[str, Any]:
    """The entries of a `batch` frame's header that come before the batch itself."""
    entries = {"step": step, "consumed": consumed, "indices": indices}
    return {**entries, "skipped": skipped, "repeated": repeated} if skipped or repeated else entries


def error_frame(error: BatchwireError) -> bytes:
    return pack_header({"type": "error", "code": error.code, "message": str(error)})


def parse_batch(frame: Frame) -> Batch:
    header, payloads, size, transit = frame
    step, consumed, indices = header.get("step", ""), header.get("consumed", ""), header.get("indices", [])
    skipped, repeated = header.get("skipped", ()), header.get("repeated", 0)
    is_whole = type(step) is int and type(consumed) is int and "tree" in header and "arrays" in header
    if not (is_whole and type(indices) is list and type(skipped) in (list, tuple) and type(repeated) is int):
        raise ProtocolError(f"The server's batch frame cannot be read: {quoted(header)}")
    tree, specs = header["tree"], header["arrays"]
    return Batch(step, consumed, indices, skipped, repeated, tree, specs, payloads, size, None, False, transit)


def parse(frame: Frame, url: str) -> EpochLayout | Batch | Places | Notice | End | Built | None:
    """`None` for a heartbeat, or a frame of a later release. Raises the error that an `error` frame holds."""
    get = frame.header.get
    if (kind := get("type")) == "batch":
        return parse_batch(frame)
    if kind == "error":
        raise from_code(get("code"), quoted(get("message")))
    try:
        if kind == "start":
            return _parse_start(frame.header, url)
        if kind == "places":
            step, places = frame.header["step"], frame.header["places"]
            if type(step) is not int or type(places) is not list or any(type(one) is not str for one in places):
                raise TypeError("It needs a step, and a list of text.")
            return Places(step, places, bool(get("last")))
        if kind == "variant":
            fixed = {quoted(name): bool(differs) for name, differs in get("fixed", {}).items()}
            return Built(quoted(frame.header["params"]), quoted(frame.header["code"]), get("shape"), fixed)
        if kind == "end":
            return End(get("step"), None if get("cursor") is None else Cursor.from_dict(frame.header["cursor"]))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"The server's {kind} frame cannot be read: {error!r}") from None
    return Notice(quoted(get("message")), bool(get("warning"))) if kind == "notice" else None


def _parse_start(header: dict[str, Any], url: str) -> EpochLayout:
    get, cursor = header.get, Cursor.from_dict(header["cursor"])
    steps, epoch_steps = (int(header[name]) if cursor.place is None else UNKNOWN for name in ("steps", "epoch_steps"))
    warnings, changes = ([quoted(line) for line in get(name, ())] for name in ("warnings", "changes"))
    layout = cursor, steps, epoch_steps, {**get("probe", {})}, max(1, int(get("workers", 1))), url
    variant = quoted(get("params", "")), quoted(get("code", "")), int(get("served_seed", 0))
    notes = quoted(get("content", "")), warnings, bool(get("slow_epochs")), changes or ()
    return EpochLayout(*layout, *notes, *variant, bool(get("reports")))
