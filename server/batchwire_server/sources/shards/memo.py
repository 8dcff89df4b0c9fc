"""What a process remembers of the shards that it has met, within a bound."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

_ENTRY_BYTES = 300  # What Python spends on holding one.


class Memo:
    """Byte strings by key, of which the least recently used go first. Threads that want the same one fetch it once."""

    def __init__(self, limit_bytes: int) -> None:
        self._room = limit_bytes
        self._values: OrderedDict[Hashable, bytes] = OrderedDict()
        self._fetching: set[Hashable] = set()
        self._changed = threading.Condition()

    def get(self, key: Hashable, fetch: Callable[[], bytes]) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: key not in self._fetching)
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
            self._fetching.add(key)
        value = None
        try:
            value = fetch()
            return value
        finally:
            with self._changed:
                self._fetching.remove(key)
                self._changed.notify_all()
                if value is not None:
                    self._keep(key, value)

    def _keep(self, key: Hashable, value: bytes) -> None:
        self._values[key] = value
        self._room -= len(value) + _ENTRY_BYTES
        while self._room < 0 and len(self._values) > 1:
            self._room += len(self._values.popitem(last=False)[1]) + _ENTRY_BYTES
