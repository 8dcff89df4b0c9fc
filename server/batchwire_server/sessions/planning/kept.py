"""The costly parts of plans, each worked out once for all who ask, and the bound on their memory."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

from batchwire.errors import LimitError, UnavailableError
from batchwire_server.config.server import MB
from batchwire_server.sessions.once import once

_LEAST_BYTES = MB  # That a part counts for while it is spare, so that tiny ones do not pile up.


class Sized(Protocol):
    """A part of a plan. Its bytes are those that it alone holds."""

    @property
    def nbytes(self) -> int: ...


Part = TypeVar("Part", bound=Sized)


class Kind(NamedTuple):
    """A kind of part. Of one dataset, the latest `least` outlast their streams, and more as far as `spare_mb` goes."""

    name: str
    least: int = 1
    spare_mb: int = 0


class Key(NamedTuple):
    """The name of one part."""

    kind: Kind
    dataset: str
    which: Hashable = None


class Kept:
    """The parts that streams hold, and the latest others, all within `most_mb`."""

    def __init__(self, most_mb: float) -> None:
        self._most_mb = most_mb
        self._live: WeakValueDictionary[Key, Any] = WeakValueDictionary()
        self._recent: OrderedDict[Key, Sized] = OrderedDict()
        self._making: dict[Key, asyncio.Task[Any]] = {}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._live.values())

    async def get(self, key: Key, make: Callable[[], Awaitable[Part]]) -> Part:
        """Its making stops when the last caller has given up."""

        async def make_and_keep() -> Part:
            made = await make()
            self.make_room(made.nbytes)
            self._live[key] = made
            self._keep(key, made)
            self._making.pop(key, None)  # Its task holds the part too.
            return made

        if (part := self._live.get(key)) is None:
            return await once(self._making, key, make_and_keep)
        self._keep(key, part)
        return part  # type: ignore[no-any-return]

    def forget(self, key: Key) -> None:
        self._live.pop(key, None)
        self._recent.pop(key, None)

    def make_room(self, size: int) -> None:
        """Drops spare parts, the oldest first, or raises."""
        limit = f"the server's plan_mb={self._most_mb:g}"
        if (room := self._most_mb * MB - size) < 0:
            raise LimitError(f"These settings need {size / MB:,.1f} MB for an order or for lengths, past {limit}.")
        while self.nbytes > room:
            if not self._recent:
                raise UnavailableError(f"The orders and lengths in use leave no {size / MB:,.1f} MB of {limit}.")
            self._recent.popitem(last=False)

    def _keep(self, key: Key, part: Sized) -> None:
        is_new = key not in self._recent
        self._recent[key] = part
        self._recent.move_to_end(key)
        alike = [other for other in reversed(self._recent) if other[:2] == key[:2]] if is_new else []
        sizes = accumulate(max(self._recent[other].nbytes, _LEAST_BYTES) for other in alike)
        for other, size in list(zip(alike, sizes, strict=True))[key.kind.least :]:
            if size > key.kind.spare_mb * MB:
                del self._recent[other]
