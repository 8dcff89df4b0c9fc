"""A loader's session with its servers."""

import os
import secrets
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import quote

from batchwire.errors import BatchwireError, UnavailableError
from batchwire.streams.link import Link
from batchwire.streams.prefetch import Prefetcher
from batchwire.streams.replicas.replica import Replica
from batchwire.streams.replicas.striping import Striped
from batchwire.streams.retry import Retry
from batchwire.streams.stream import OPTIONAL_SECONDS, Identity, Request, Stream
from batchwire.streams.variants import await_code, build
from batchwire.transport.connection import Connection
from batchwire.transport.socket import Interrupt
from batchwire.wire.messages import SPECULATIVE_STEPS, Batch, Built, EpochLayout
from batchwire.wire.params import Variant
from batchwire.wire.reader import Allocate
from batchwire.wire.settings import Cursor, Sampling

_PICKLED = ("content", "streamed", "params", "code", "served_seed")  # Of the identity.

Answer = TypeVar("Answer")


class Session:
    """The streams that one loader has open on one variant, and its speculative prefetch of the next epoch.

    A copy, pickled or not, starts with no session on the server and no stream.
    """

    def __init__(
        self, connections: list[Connection], dataset: str, retry_for: float, prefetch: int | None, params: str = ""
    ) -> None:
        self.connections, self.dataset, self.params = connections, dataset, params
        self._replicas = [Replica(connection) for connection in connections]
        self.identity = Identity(replicas=len(connections) > 1)
        self._retry_for, self._prefetch, self.link = retry_for, prefetch, Link()
        self._name = secrets.token_hex(6)
        self._has_session, self._opened = False, 0
        self._open: set[Prefetcher] = set()
        self._speculation: tuple[Request, Prefetcher] | None = None
        self._parked: tuple[Request, Prefetcher] | None = None  # Open at the request's cursor, between two loops.
        self._layout: tuple[list[Request], EpochLayout] | None = None  # The latest, and the requests that it answers.
        self._info: dict[str, Any] | None = None
        weakref.finalize(self, _close_all, self._open)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.connections, self.dataset, self._retry_for, self._prefetch, *filter(None, [self.params])
        return Session, arguments, {name: getattr(self.identity, name) for name in _PICKLED} | {"link": self.link}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.link = state.pop("link", self.link)
        vars(self.identity).update(state)

    @property
    def variant(self) -> Variant:
        return Variant(self.params, self.identity.code)

    def successor(self, variant: Variant) -> "Session":
        """The same session on the server, for another variant."""
        other = Session(self.connections, self.dataset, self._retry_for, self._prefetch, variant.params)
        other._name, other._has_session, other.identity.code = self._name, self._has_session, variant.code
        other._opened, other.link = self._opened, self.link
        return other

    def _request(self, sampling: Sampling, cursor: Cursor, session: str | None = None) -> Request:
        return Request(self.dataset, sampling, cursor, session, variant=self.variant, link=self.link)

    @property
    def url(self) -> str | list[str]:
        urls = [connection.url for connection in self.connections]
        return urls if len(urls) > 1 else urls[0]

    @property
    def id(self) -> str:
        return f"{self._name}-{os.getpid()}"  # A forked rank gets one of its own.

    def _stream(self, request: Request, identity: Identity | None = None, **options: Any) -> Stream:
        kind = Striped if len(self._replicas) > 1 else Stream
        return kind(self._replicas, identity or self.identity, request, self._retry_for, **options)

    def info(self) -> dict[str, Any]:
        """What the dataset route says."""
        if self._info is None:
            self._info = self.ask("", f"ask about {self.dataset!r}")
            # The answer is kept, so the loader must notice when the code that gave it is replaced.
            self.identity.code = self.identity.code or self._info.get("code", "")
        return self._info

    def ask(self, path: str, purpose: str) -> dict[str, Any]:
        """The answer of a route under the dataset's."""
        query = {name: value for name, value in self.variant._asdict().items() if value}
        if query:  # That route would be silent while it builds.
            query["params"] = self.build(self.variant).params
        route = f"/v1/datasets/{quote(self.dataset, safe='')}{path}"
        answer: dict[str, Any] = self._ask_any(lambda one: one.json("GET", route, query or None), purpose)
        return answer

    def build(self, variant: Variant, **options: Any) -> Built:
        body = {"name": self.dataset, **variant.entries(), **options}
        return self._ask_any(lambda one: build(one, body), f"build {self.dataset!r}")

    def code_for(self, params: str, sampling: Sampling, epoch: int, begins: bool) -> str:
        """The version of the code that this rank's next loop is to take. Only one that `begins` binds other ranks."""
        loop = {"epoch": epoch, "rank": sampling.rank, "world_size": sampling.world_size, "begins": begins}
        code = self.build(Variant(params), loop={**loop, "session": self.id, "number": self._opened}).code
        if code and code != self.identity.code and len(self.connections) > 1:
            await_code(self.connections, self.dataset, Variant(params, code), self._retry_for)
        return code

    def _ask_any(self, ask: Callable[[Connection], Answer], purpose: str) -> Answer:
        """From the first server that answers."""
        retry = Retry(self._retry_for, Interrupt())
        while True:
            for connection in self.connections:
                try:
                    return ask(connection)
                except UnavailableError as error:
                    if connection is self.connections[-1]:
                        retry.wait(error, any(one.reached for one in self.connections), purpose)

    def layout(self, sampling: Sampling, cursor: Cursor, *, afresh: bool = False) -> EpochLayout:
        """How the server would cut the epoch from this cursor. It loads no batch."""
        request = self._request(sampling, cursor)
        if afresh or self._layout is None or request not in self._layout[0]:
            (layout,) = self._stream(request).read(stop=0)
            assert isinstance(layout, EpochLayout)
            self._layout = [self._request(sampling, one) for one in (cursor, layout.cursor)], layout
        return self._layout[1]

    def adapt(self, sampling: Sampling, cursor: Cursor) -> EpochLayout:
        """The layout from a cursor that the server has adapted. Its data is this session's from here on."""
        identity = Identity(replicas=len(self._replicas) > 1)
        (layout,) = self._stream(replace(self._request(sampling, cursor), strict=False), identity).read(stop=0)
        assert isinstance(layout, EpochLayout)
        self.identity, self._layout, self._info = identity, None, None
        return layout

    def one_batch(self, sampling: Sampling, cursor: Cursor, step: int, allocate: Allocate) -> Batch | int:
        """The batch, or the number of steps where the epoch ends before it."""
        stream = self._stream(self._request(sampling, cursor), allocate=allocate, step=step)
        with closing(stream.read(stop=step + 1)) as items:
            layout, batch = next(items), next(items, None)
        assert isinstance(layout, EpochLayout)
        if isinstance(batch, Batch):
            return batch
        return layout.steps if stream.end is None else min(step, stream.end.step)

    def open(self, sampling: Sampling, cursor: Cursor, allocate: Allocate, step: int | None = None) -> Prefetcher:
        """Its layout comes first, and then the batches from `step`, or else from the cursor's."""
        request = self._request(sampling, cursor, self.id)
        self._has_session, self._opened = True, self._opened + 1
        parked, self._parked = self._parked, None
        if parked is not None and parked[0] == request and step is None:
            return parked[1]
        if parked is not None and parked[0].session == self.id:  # A forked child must leave the socket open.
            self.release(parked[1])
        speculation, self._speculation = self._speculation, None
        if speculation is not None and speculation[0] == request and step is None:
            speculation[1].confirm()
            return speculation[1]
        if speculation is not None:
            self.release(speculation[1])
        self._open.add(source := Prefetcher(self._stream(request, allocate=allocate, step=step), self._prefetch))
        return source

    def park(self, sampling: Sampling, layout: EpochLayout, source: Prefetcher) -> None:
        """Keeps a stream, which has been taken up to the layout's cursor, reading ahead for the next `open` there."""
        if self._parked is not None:
            self.release(self._parked[1])
        source.put_back(layout)
        self._parked = self._request(sampling, layout.cursor, self.id), source

    def speculate(self, sampling: Sampling, cursor: Cursor, allocate: Allocate) -> None:
        """Reads the first steps of an epoch that will probably be opened next."""
        if self._speculation is None:
            request = self._request(sampling, cursor, self.id)
            source = Prefetcher(self._stream(request, allocate=allocate), self._prefetch, SPECULATIVE_STEPS)
            self._open.add(source)
            self._speculation = request, source

    def release(self, source: Prefetcher) -> None:
        self._open.discard(source)
        source.close()

    def release_spare(self) -> None:
        """Ends the streams that no loop is reading."""
        for _, source in filter(None, (self._speculation, self._parked)):
            self.release(source)
        self._speculation = self._parked = None

    def release_all(self) -> None:
        self._speculation = self._parked = None
        _close_all(self._open)

    def sessions(self) -> list[dict[str, Any]]:
        """The accounts of this loader, from the servers that have one and can be reached."""
        return self._ask_all("GET")

    def close(self) -> None:
        self.release_all()
        self._ask_all("DELETE")  # Where this fails, the session expires by itself.
        self._has_session = False

    def _ask_all(self, method: str) -> list[Any]:
        answers = []
        for replica in self._replicas:
            if self._has_session and not replica.outage:
                with suppress(BatchwireError):
                    path = f"/v1/sessions/{self.id}"
                    answers.append(replica.connection.json(method, path, timeout=OPTIONAL_SECONDS))
        return answers


def _close_all(sources: set[Prefetcher]) -> None:
    while sources:
        sources.pop().close()
