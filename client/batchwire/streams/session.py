"""A loader's dealings with its servers: the session, the open streams, and the guess at the next epoch."""

import os
import secrets
import weakref
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from batchwire.errors import BatchwireError, NotFoundError, UnavailableError
from batchwire.streams.prefetch import Prefetcher
from batchwire.streams.replicas.replica import Replica
from batchwire.streams.replicas.striping import Striped
from batchwire.streams.retry import Retry
from batchwire.streams.stream import EpochLayout, Identity, Request, Stream
from batchwire.transport.connection import Connection
from batchwire.transport.socket import Interrupt
from batchwire.wire.reader import Allocate, Frame
from batchwire.wire.settings import Cursor, Sampling

GUESSED_STEPS = 8  # Enough to cover opening the next stream, and little to waste after the last epoch.
_COURTESY_SECONDS = 2.0  # For requests whose failure does not matter.


class Remote:
    """A copy, pickled or not, starts with no session and no stream."""

    def __init__(self, connections: list[Connection], dataset: str, retry_for: float, prefetch: int | None) -> None:
        self.connections, self.dataset = connections, dataset
        self._replicas = [Replica(connection) for connection in connections]
        self._identity = Identity(replicas=len(connections) > 1)
        self._retry_for, self._prefetch = retry_for, prefetch
        self._name = secrets.token_hex(6)
        self._has_session = False
        self._open: set[Prefetcher] = set()
        self._guess: tuple[Request, Prefetcher] | None = None
        self._layout: tuple[Request, EpochLayout] | None = None
        self._info: dict[str, Any] | None = None
        weakref.finalize(self, _close_all, self._open, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.connections, self.dataset, self._retry_for, self._prefetch)

    @property
    def url(self) -> str | list[str]:
        urls = [connection.url for connection in self.connections]
        return urls if len(urls) > 1 else urls[0]

    @property
    def _session(self) -> str:
        return f"{self._name}-{os.getpid()}"  # A forked rank gets one of its own.

    def _stream(self, request: Request, **options: Any) -> Stream | Striped:
        if len(self._replicas) > 1:
            return Striped(self._replicas, self._identity, request, self._retry_for, **options)
        return Stream(self.connections[0], self._identity, request, self._retry_for, **options)

    def info(self) -> dict[str, Any]:
        """What the dataset route says."""
        retry = Retry(self._retry_for, Interrupt())
        while self._info is None:
            for connection in self.connections:
                try:
                    self._info = connection.json("GET", f"/v1/datasets/{quote(self.dataset, safe='')}")
                    break
                except UnavailableError as error:
                    if connection is self.connections[-1]:
                        retry.wait(error, any(one.reached for one in self.connections), f"ask about {self.dataset!r}")
        return self._info

    def layout(self, sampling: Sampling, cursor: Cursor) -> EpochLayout:
        """How the server would cut the epoch from this cursor. It loads no batch."""
        request = Request(self.dataset, sampling, cursor)
        if self._layout is None or request not in (
            self._layout[0],
            replace(self._layout[0], cursor=self._layout[1].cursor),
        ):
            (start,) = self._stream(request).read(stop=0)
            assert isinstance(start, EpochLayout)
            self._layout = request, start
        return self._layout[1]

    def one_batch(self, sampling: Sampling, cursor: Cursor, step: int, allocate: Allocate) -> Frame:
        stream = self._stream(Request(self.dataset, sampling, cursor), allocate=allocate, start=step)
        with closing(stream.read(stop=step + 1)) as items:
            start, frame = next(items), next(items, None)
        assert isinstance(start, EpochLayout)
        if not isinstance(frame, Frame):
            raise NotFoundError(f"There is no step {step}: epoch {cursor.epoch} has {start.steps}.")
        return frame

    def open(self, sampling: Sampling, cursor: Cursor, allocate: Allocate) -> Prefetcher:
        request = Request(self.dataset, sampling, cursor, self._session)
        self._has_session = True
        guess, self._guess = self._guess, None
        if guess is not None and guess[0] == request:
            guess[1].confirm()
            return guess[1]
        if guess is not None:
            self.release(guess[1])
        self._open.add(source := Prefetcher(self._stream(request, allocate=allocate), self._prefetch))
        return source

    def guess(self, sampling: Sampling, cursor: Cursor, allocate: Allocate) -> None:
        """Reads the first steps of an epoch that will probably be opened next."""
        if self._guess is None:
            request = Request(self.dataset, sampling, cursor, self._session)
            source = Prefetcher(self._stream(request, allocate=allocate), self._prefetch, GUESSED_STEPS)
            self._open.add(source)
            self._guess = request, source

    def release(self, source: Prefetcher) -> None:
        self._open.discard(source)
        source.close()

    def release_all(self) -> None:
        self._guess = None
        _close_all(self._open, os.getpid())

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
            if self._has_session and replica.fault is None:
                with suppress(BatchwireError):
                    path = f"/v1/sessions/{self._session}"
                    answers.append(replica.connection.json(method, path, timeout=_COURTESY_SECONDS))
        return answers


def _close_all(sources: set[Prefetcher], owner: int) -> None:
    while sources and os.getpid() == owner:  # A forked child shares the sockets, and must leave them open.
        sources.pop().close()
