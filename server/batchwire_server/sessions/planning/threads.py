"""Threads for the arithmetic of plans. Unlike those of `asyncio.to_thread`, their work ends with its caller."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any, TypeVar

from batchwire_server.sampling.pieces import abandoned

_LARGE_DRAWS = 2**20  # About a quarter of a second.
# Large work takes several times its result in memory, so little of it runs at once, and no small work waits for it.
_LARGE, _SMALL = ThreadPoolExecutor(2, "batchwire-large-plan"), ThreadPoolExecutor(8, "batchwire-plan")

Result = TypeVar("Result")


async def in_thread(draws: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """`work(*arguments)`, whose cost follows `draws`. Once cancelled, it ends at its next `pieces`."""
    context, gone = Context(), threading.Event()
    context.run(abandoned.set, gone)
    threads = _LARGE if draws > _LARGE_DRAWS else _SMALL
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: context.run(work, *arguments))
    finally:
        gone.set()
