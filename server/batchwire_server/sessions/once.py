"""Work that is done once for all who ask for it, and what it tells them while they wait."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")
_Task = asyncio.Task[Any]

_running: set[_Task] = set()  # The event loop holds tasks only weakly, and so may a cache.
_callers = Counter[_Task]()
_awaited: dict[_Task | None, _Task] = {}  # The run that each caller waits for.
_shown: dict[_Task | None, Callable[[], str]] = {}


def started(
    cache: MutableMapping[Key, _Task], key: Key, work: Callable[[], Coroutine[Any, Any, Value]]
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


async def once(cache: MutableMapping[Key, _Task], key: Key, work: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
    """Its result. The run is cancelled when its last caller gives up."""
    caller = asyncio.current_task()
    _awaited[caller] = task = started(cache, key, work)
    _callers[task] += 1
    try:
        return await asyncio.shield(task)
    finally:
        del _awaited[caller]
        _callers[task] -= 1
        if not _callers[task]:
            del _callers[task]
            if task.cancel() and cache.get(key) is task:
                del cache[key]  # At once, or the next caller would inherit the cancellation.


@contextmanager
def showing(progress: Callable[[], str]) -> Iterator[None]:
    """Makes this the current task's `progress_of`."""
    _shown[task := asyncio.current_task()] = progress
    try:
        yield
    finally:
        del _shown[task]


def progress_of(task: _Task) -> str | None:
    """How far the work has come that this task waits for, through any number of `once`."""
    while task in _awaited:
        task = _awaited[task]
    return _shown[task]() if task in _shown else None
