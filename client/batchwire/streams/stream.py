"""One epoch's batches from a cursor, over as many connections as it takes."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from batchwire.errors import BatchwireError, ProtocolError, StateError, UnavailableError, quoted
from batchwire.streams.link import Link
from batchwire.streams.replicas.replica import Replica
from batchwire.streams.retry import Retry
from batchwire.transport.connection import Connection
from batchwire.transport.refusals import Silence
from batchwire.transport.socket import Interrupt
from batchwire.wire import fingerprints
from batchwire.wire.bundles import unbundle
from batchwire.wire.frames import BUNDLES, ENCODINGS, RAGGED
from batchwire.wire.messages import Batch, End, EpochLayout, Notice, Places, parse
from batchwire.wire.params import Variant
from batchwire.wire.reader import Allocate, FrameReader, allocate_aligned
from batchwire.wire.settings import Batching, Cursor, Sampling, fields_in_use

logger = logging.getLogger("batchwire")

OPTIONAL_SECONDS = 2.0  # For requests whose failure does not matter.


@dataclass(frozen=True)
class Request:
    """The settings and the cursor that a stream is opened with."""

    dataset: str
    sampling: Sampling
    cursor: Cursor
    session: str | None = None
    strict: bool = True  # Otherwise the server adapts the cursor to the data that it has.
    variant: Variant = Variant()  # noqa: RUF009
    link: Link = field(default_factory=Link, compare=False)

    def body(self, start: int | None, stop: int | None, palette: bool = False) -> dict[str, Any]:
        encodings = *ENCODINGS, BUNDLES, RAGGED, *self.link.encodings(palette)
        options: dict[str, Any] = {"id": self.session, "start": start, "stop": stop, "encodings": encodings}
        options |= self.variant.entries() | ({} if self.strict else {"strict": False})
        return {"dataset": self.dataset, **fields_in_use(self.sampling), "cursor": self.cursor.to_dict(), **options}


def check_same(first: EpochLayout, other: EpochLayout) -> None:
    """Refuses a server that would send other batches for the same request."""
    _compare(first, other, lambda one: {**vars(one.cursor), "steps": (one.steps, one.epoch_steps), "code": one.code})


class Identity:
    """The data that a loader first met. Every later server, and every replica, must have the same."""

    def __init__(self, replicas: bool) -> None:
        self._replicas = replicas
        self._first: EpochLayout | None = None
        self.content = ""  # The fingerprint's second part, from the first server or state that had one.
        self.streamed = False
        self.params, self.code, self.served_seed = "", "", 0  # As in a layout.

    @property
    def known(self) -> bool:
        return self._first is not None

    def check(self, layout: EpochLayout) -> None:
        self._first = self._first or layout
        _compare(self._first, layout, self._lasting)
        self.check_content(layout, self.content)
        self.streamed, self.params, self.served_seed = layout.streamed, layout.params, layout.served_seed
        self.code = layout.code

    def check_content(self, layout: EpochLayout, content: str) -> None:
        """Keeps the first content that it meets, since a server of the first release gives none."""
        if fingerprints.differ(content, layout.content):
            raise StateError(
                f"{layout.url} serves other data than this loader or its state began with:\n"
                f"  fingerprint: the samples' content is {layout.content}, against {content}. Their values have "
                "changed or moved, as with another order of channels, or an object that they hold has changed. "
                "If such an object differs on every start, name the data with Pipeline(fingerprint=...)."
            )
        self.content = self.content or layout.content or content

    def _lasting(self, layout: EpochLayout) -> dict[str, Any]:
        # Among replicas with other served defaults, each rank might follow another one, and so cut epochs differently.
        cut = layout.cursor.cut if self._replicas else None
        return {"fingerprint": layout.cursor.fingerprint, "cut": cut and replace(cut, world_size=1)}


def _compare(first: EpochLayout, other: EpochLayout, facts: Callable[[EpochLayout], dict[str, Any]]) -> None:
    was, now = facts(first), facts(other)
    names = [name for name in was | now if was.get(name) != now.get(name)]
    lines = [f"  {name}: {_text(now.get(name))}, against {_text(was.get(name))}" for name in names]
    # A field that is missing on one side did not repeat itself there, and says nothing.
    if fields := [
        name for name, digest in first.probe.items() if _text(other.probe.get(name, digest)) != _text(digest)
    ]:
        lines.append(
            f"  the probe batch, in {_text(fields)}: the data, the collate function or the tokenizer has changed. "
            "If that is meant, load this loader's state into a new one."
        )
    elif was["cut"] != now["cut"] and other.url == first.url:
        lines.append("To cut the rest anew, call load_state_dict(state_dict()) and loop again.")
    if not lines and fingerprints.differ(first.content, other.content):
        lines.append(f"  the samples' content: {other.content}, against {first.content}")
    if lines:
        reference = "it did before" if other.url == first.url else first.url
        raise StateError("\n".join([f"{other.url} serves other batches than {reference}:", *lines]))


def read_span(
    connection: Connection,
    request: Request,
    start: int | None,
    stop: int | None,
    interrupt: Interrupt,
    allocate: Allocate,
    aside: Callable[[Notice | End], object] = lambda _: None,
) -> Generator[EpochLayout | Batch]:
    """One connection's worth: the layout, then every batch from `start` to `stop`, or else an error.

    `aside` is given notices, and the end of a streamed dataset's epoch.
    """
    link, palette = request.link, request.link.palette
    with connection.stream(request.body(start, stop, palette), interrupt) as readinto:
        due = last = -1
        places: dict[int, tuple[str, bool]] | None = None  # Of a streamed dataset's coming steps.
        for message in _messages(FrameReader(readinto, allocate), connection.url):
            if isinstance(message, Batch):
                if message.step != due or not 0 <= due < last:
                    raise ProtocolError(f"Step {due} was due, and the server sent step {message.step}.")
                if places is not None:
                    if due not in places:
                        raise ProtocolError(f"The server sent step {due} of a streamed dataset without its place.")
                    place, ends = places.pop(due)
                    message, last = message._replace(place=place, last=ends), due + 1 if ends else last
                due += 1
                if message.transit is not None:
                    link.received(message.size, message.transit)
                    if link.palette != palette and request.session is not None and due < last:
                        _switch_palette(connection, request.session, palette := not palette)
                yield message
            elif isinstance(message, EpochLayout) and due < 0:
                places = {} if message.streamed else None
                # A streamed dataset's layout shows where its skipping begins.
                due = max(message.cursor.step, request.cursor.step * message.streamed) if start is None else start
                last = message.steps if stop is None else min(stop, message.steps)
                yield message
            elif isinstance(message, Places) and places is not None:
                final = message.step + len(message.places) - 1 if message.last else None
                places |= {step: (place, step == final) for step, place in enumerate(message.places, message.step)}
            elif isinstance(message, Notice):
                aside(message)
            elif isinstance(message, End):
                if places is not None and message.cursor is not None and message.cursor.step <= due + 1:
                    aside(message)  # One step may be missing, since this rank may have no batch in the last.
                elif due < max(last, 0):
                    rest = "its epoch had not ended there" if places is not None else f"{last} were due"
                    raise ProtocolError(f"The server ended the stream at step {due}, and {rest}.")
                return


def _messages(reader: FrameReader, url: str) -> Iterator[object]:
    """Without end, since running out of bytes is an error."""
    while True:
        if (frame := reader.read()).header["type"] == "bundle":
            yield from unbundle(frame)
        else:
            yield parse(frame, url)


def _switch_palette(connection: Connection, session: str, palette: bool) -> None:
    """Beside the stream, since a new one would lose what the server has made ahead, or replay an iterable dataset."""
    with suppress(BatchwireError):  # A released server cannot. Otherwise the next stream asks for it by itself.
        connection.json("PATCH", f"/v1/sessions/{session}", {"palette": palette}, OPTIONAL_SECONDS)


def _text(value: object) -> str:
    return str(value) if isinstance(value, Batching) else quoted(value)


@dataclass(eq=False)
class Stream:
    """A stream from one server. Each call of `read` goes on where the last one stopped."""

    replicas: list[Replica]
    identity: Identity
    request: Request
    retry_for: float
    allocate: Allocate = allocate_aligned
    step: int | None = None  # The next one due. Default: the cursor's.
    layout: EpochLayout | None = None

    def __post_init__(self) -> None:
        self._interrupt = Interrupt()
        self.retry = Retry(self.retry_for, self._interrupt)
        self.end: Cursor | None = None  # Of a streamed dataset's epoch, once it has been met.
        self.warnings: deque[str] = deque()  # From its notices, for the loop's thread to take.
        self._latest: Batch | None = None  # Its latest batch, which `request` has not yet been moved past.
        self.left_unread = False  # Its reader sets this on leaving the open connection to wait for the loop.

    def read(self, stop: int | None = None, *, speculative: bool = False) -> Generator[EpochLayout | Batch]:
        """The layout comes once, before any batch. A `speculative` read is not retried, and no session shows it."""
        connection = self.replicas[0].connection
        while True:
            try:
                for item in self._span(connection, stop, speculative):
                    if isinstance(item, Batch):
                        self._count(item)
                        yield item
                    elif self._accept(item):
                        yield item
                return
            except UnavailableError as error:
                if speculative:
                    raise
                if self.end is not None:
                    return
                if self._was_dropped(error):
                    continue
                cursor = self.request.cursor
                plan = f"go on at step {cursor.step if self.step is None else self.step} of epoch {cursor.epoch}"
                self.retry.wait(error, connection.reached, plan)

    def _was_dropped(self, error: BatchwireError) -> bool:
        """Whether the connection may have been ended only for lying unread, as servers and proxies do to free memory.

        That is no outage, so it is opened again at once, whatever `retry_for` is. It takes a batch to earn that again.
        """
        is_cut = isinstance(error, UnavailableError) and not isinstance(error, Silence)
        if dropped := self.left_unread and is_cut and not self._interrupt.is_set():
            self.retry.reopened = True
        return dropped

    def _span(self, connection: Connection, stop: int | None, speculative: bool) -> Generator[EpochLayout | Batch]:
        self.left_unread = False
        if self._latest is not None and self.layout is not None:
            cursor, self._latest = self._after(self._latest), None
            self.layout, self.request = self.layout._replace(cursor=cursor), replace(self.request, cursor=cursor)
        request = replace(self.request, session=None) if speculative else self.request
        return read_span(connection, request, self.step, stop, self._interrupt, self.allocate, self._note)

    def _accept(self, layout: EpochLayout) -> bool:
        """Whether it is the first. Raises for one that differs from the first."""
        if self.layout is not None:
            check_same(self.layout, layout)
            return False
        self.identity.check(layout)
        self.adopt(layout)
        return True

    def adopt(self, layout: EpochLayout) -> None:
        """From here on, the server checks every request against this data and this order."""
        if self.step is None and layout.streamed and layout.cursor.step < self.request.cursor.step:
            self.step = self.request.cursor.step
        variant = self.request.variant._replace(code=layout.code)
        self.layout, self.request = layout, replace(self.request, cursor=layout.cursor, variant=variant)

    def _count(self, batch: Batch) -> None:
        self.step = batch.step + 1
        self.retry.succeeded()
        if batch.place is not None:
            self._latest = batch
            if batch.last:
                self.end = self._after(batch)

    def _after(self, batch: Batch) -> Cursor:
        return self.request.cursor.after(batch.step, batch.consumed, batch.place, batch.last)

    def _note(self, message: Notice | End) -> None:
        if isinstance(message, End):
            self.end = self.end or message.cursor
        elif message.warning:
            self.warnings.append(message.message)
        else:
            logger.info("%s: %s", self.request.dataset, message.message)

    def close(self) -> None:
        """From any thread."""
        self._interrupt.set()
