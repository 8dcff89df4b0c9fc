"""Long arithmetic in pieces. No call then holds the GIL for long, and work that nobody wants any more can end."""

import threading
from collections.abc import Iterator
from contextvars import ContextVar

PIECE = 2**16  # Values: a few milliseconds of NumPy, or of a list's conversion.

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Abandoned(Exception):
    """Ends a thread's work once the event in `abandoned` is set."""


def pieces(count: int, size: int = PIECE) -> Iterator[slice]:
    """Slices that cover `range(count)`."""
    for start in range(0, count, size):
        check_wanted()
        yield slice(start, min(start + size, count))


def check_wanted() -> None:
    if (event := abandoned.get()) is not None and event.is_set():
        raise Abandoned
