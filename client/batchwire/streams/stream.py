"""One epoch's batches from a cursor, over as many connections as it takes."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

from batchwire.errors import ProtocolError, StateError, UnavailableError, quoted
from batchwire.streams.replicas.replica import Replica
from batchwire.streams.retry import Retry
from batchwire.transport.connection import Connection
from batchwire.transport.socket import Interrupt
from batchwire.wire import fingerprints
from batchwire.wire.frames import ENCODINGS
from batchwire.wire.messages import Batch, End, EpochLayout, parse
from batchwire.wire.reader import Allocate, FrameReader, allocate_aligned
from batchwire.wire.settings import Batching, Cursor, Sampling, fields_in_use


@dataclass(frozen=True)
class Request:
    """The settings and the cursor that a stream is opened with."""

    dataset: str
    sampling: Sampling
    cursor: Cursor
    session: str | None = None

    def body(self, start: int | None, stop: int | None) -> dict[str, Any]:
        options = {"id": self.session, "start": start, "stop": stop, "encodings": ENCODINGS}
        return {"dataset": self.dataset, **fields_in_use(self.sampling), "cursor": self.cursor.to_dict(), **options}


def check_same(first: EpochLayout, other: EpochLayout) -> None:
    """Refuses a server that would send other batches for the same request."""
    _compare(first, other, lambda one: {**vars(one.cursor), "steps": (one.steps, one.epoch_steps)})


class Identity:
    """The data that a loader first met. Every later server, and every replica, must have the same."""

    def __init__(self, replicas: bool) -> None:
        self._replicas = replicas
        self._first: EpochLayout | None = None
        self.content = ""  # The fingerprint's second part, from the first server or state that had one.

    @property
    def known(self) -> bool:
        return self._first is not None

    def check(self, layout: EpochLayout) -> None:
        self._first = self._first or layout
        _compare(self._first, layout, self._lasting)
        self.check_content(layout, self.content)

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
) -> Generator[EpochLayout | Batch]:
    """One connection's worth: the layout, then every batch from `start` to `stop`, or else an error."""
    with connection.stream(request.body(start, stop), interrupt) as readinto:
        reader = FrameReader(readinto, allocate)
        due = last = -1
        while True:
            message = parse(reader.read(), connection.url)
            if isinstance(message, Batch):
                if message.step != due or not 0 <= due < last:
                    raise ProtocolError(f"Step {due} was due, and the server sent step {message.step}.")
                due += 1
                yield message
            elif isinstance(message, EpochLayout) and due < 0:
                due = message.cursor.step if start is None else start
                last = message.steps if stop is None else min(stop, message.steps)
                yield message
            elif isinstance(message, End):
                if due < max(last, 0):
                    raise ProtocolError(f"The server ended the stream at step {due}, and {last} were due.")
                return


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

    def read(self, stop: int | None = None, *, speculative: bool = False) -> Generator[EpochLayout | Batch]:
        """The layout comes once, before any batch. A `speculative` read is not retried, and no session shows it."""
        connection = self.replicas[0].connection
        while True:
            request = replace(self.request, session=None) if speculative else self.request
            try:
                for item in read_span(connection, request, self.step, stop, self._interrupt, self.allocate):
                    if isinstance(item, Batch):
                        self.step = item.step + 1
                        self.retry.succeeded()
                        yield item
                    elif self.layout is not None:
                        check_same(self.layout, item)
                    else:
                        self.identity.check(item)
                        # From here on, the server checks every request against this data and this order.
                        self.layout, self.request = item, replace(self.request, cursor=item.cursor)
                        yield item
                return
            except UnavailableError as error:
                if speculative:
                    raise
                cursor = self.request.cursor
                plan = f"go on at step {cursor.step if self.step is None else self.step} of epoch {cursor.epoch}"
                self.retry.wait(error, connection.reached, plan)

    def close(self) -> None:
        """From any thread."""
        self._interrupt.set()
