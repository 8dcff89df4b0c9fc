"""Whole answers, such as one batch that was asked for by its step, which their connections have yet to send."""

import asyncio
import time

from batchwire_server.sessions.memory.budget import Budget

_SMALL_BYTES = 64 * 1024
_PATIENCE_SECONDS = 2  # While memory is short.


class UnreadAnswers:
    """The large ones, as one of the memory budget's stores."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        budget.stores.add(self)
        self._answers: dict[asyncio.Transport, tuple[int, float]] = {}

    @property
    def bytes(self) -> int:
        self._answers = {
            transport: answer for transport, answer in self._answers.items() if transport.get_write_buffer_size()
        }
        return sum(size for size, _ in self._answers.values())

    def add(self, transport: asyncio.Transport) -> None:
        if (size := transport.get_write_buffer_size()) > _SMALL_BYTES:
            self._answers[transport] = size, time.monotonic()
            self._budget.measure()

    def forget(self, transport: asyncio.Transport) -> None:
        self._answers.pop(transport, None)

    def shed(self) -> None:
        """Cuts the connections of those that have waited too long. Their clients can ask again."""
        for transport, (_, since) in list(self._answers.items()):
            if time.monotonic() - since > _PATIENCE_SECONDS and transport.get_write_buffer_size():
                self.forget(transport)
                transport.abort()
