"""Whole answers, such as one batch that was asked for by its step, which their connections have yet to send."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from batchwire_server.sessions.memory.budget import Budget

_PATIENCE_SECONDS = 2  # While memory is short.


class UnreadAnswers:
    """The large ones, as one of the memory budget's stores."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        budget.stores.add(self)
        self._answers: dict[asyncio.Transport, tuple[int, float]] = {}

    @property
    def bytes(self) -> int:
        return sum(size for size, _ in self._answers.values())

    @contextmanager
    def sending(self, transport: asyncio.Transport, size: int) -> Iterator[None]:
        self._answers[transport] = size, time.monotonic()
        try:
            self._budget.measure()
            yield
        finally:
            self._answers.pop(transport, None)

    def shed(self) -> None:
        """Cuts the connections of those that have waited too long. Their clients can ask again."""
        for transport, (_, since) in list(self._answers.items()):
            if time.monotonic() - since > _PATIENCE_SECONDS:
                del self._answers[transport]
                transport.abort()
