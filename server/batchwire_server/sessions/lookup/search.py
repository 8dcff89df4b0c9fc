"""The search for a sample among an epoch's draws: by the order's inverse, or by a scan where it has none."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from batchwire_server.sampling.orders import Invertible, Order, read_order
from batchwire_server.sessions.planning.threads import in_thread

MOST_FOUND = 1000  # Draws in one answer.
MOST_SCANNED = 2**26  # Draws for one answer: a second or two, and some more with millions of weights.
_SCANNED_AT_ONCE = 2**20  # Small work to the planner's threads, so that no trainer's plan waits for a scan.


class Found(NamedTuple):
    """The positions of a sample in a part of an order."""

    positions: list[int]
    rest: int | None  # The position at which the search stopped, unless it came to the end.


async def find_draws(order: Order, index: int, start: int) -> Found:
    """From the position `start` on. Once cancelled, its work ends within milliseconds."""
    stop = len(order)
    if isinstance(order, Invertible):
        found = await in_thread(MOST_FOUND, lambda: list(islice(order.find(index, start), MOST_FOUND + 1)))
    else:
        found, stop = [], min(stop, start + MOST_SCANNED)
        for first in range(start, stop, _SCANNED_AT_ONCE):
            found += await in_thread(_SCANNED_AT_ONCE, _scan, order, index, first, min(first + _SCANNED_AT_ONCE, stop))
            if len(found) > MOST_FOUND:
                break
    if len(found) > MOST_FOUND:
        return Found(found[:MOST_FOUND], found[MOST_FOUND])
    return Found(found, stop if stop < len(order) else None)


def _scan(order: Order, index: int, first: int, stop: int) -> list[int]:
    found: list[int] = (first + np.flatnonzero(read_order(order, first, stop) == index)[: MOST_FOUND + 1]).tolist()
    return found
