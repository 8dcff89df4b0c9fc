"""Work that is done once for all who ask for it."""

import asyncio
from collections.abc import Callable, Coroutine, MutableMapping
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_running: set[asyncio.Task[Any]] = set()  # The event loop holds tasks only weakly, and so may a cache.


def started(
    cache: MutableMapping[Key, asyncio.Task[Any]], key: Key, work: Callable[[], Coroutine[Any, Any, Value]]
) -> asyncio.Task[Value]:
    """The one run under this key. A failure is not remembered."""

    def settle(task: asyncio.Task[Value]) -> None:
        _running.discard(task)
        if (task.cancelled() or task.exception() is not None) and cache.get(key) is task:
            del cache[key]

    if (task := cache.get(key)) is None:
        cache[key] = task = asyncio.create_task(work())
        _running.add(task)
        task.add_done_callback(settle)
    return task


async def once(
    cache: MutableMapping[Key, asyncio.Task[Any]], key: Key, work: Callable[[], Coroutine[Any, Any, Value]]
) -> Value:
    """Its result. The run outlives any caller that gives up."""
    return await asyncio.shield(started(cache, key, work))
