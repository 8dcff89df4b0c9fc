"""Word of how a slow plan is going, for the trainer who waits and for the log."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from batchwire.wire.messages import Notice
from batchwire_server.sessions.once import progress_of

logger = logging.getLogger("batchwire")

_FIRST_SECONDS, _LATER_SECONDS = 1.0, 5.0

Frames = TypeVar("Frames")

_logged: dict[str, float] = {}  # When, by dataset. However many ranks wait, the log has one line each time.


async def with_progress(dataset: str, frames: AsyncGenerator[Frames]) -> AsyncGenerator[Frames | bytes]:
    """The same frames, with `notice` frames while the first is awaited. Every release's client can skip those."""
    async with aclosing(frames):
        first, pause = asyncio.ensure_future(anext(frames)), _FIRST_SECONDS
        try:
            while not (await asyncio.wait([first], timeout=pause))[0]:
                pause = _LATER_SECONDS
                if progress := progress_of(first):
                    _log(dataset, progress)
                    yield Notice(progress).pack()
        finally:
            if first.cancel():
                await asyncio.wait([first])
        yield first.result()
        async for frame in frames:
            yield frame


def _log(dataset: str, progress: str) -> None:
    if (now := time.monotonic()) >= _logged.get(dataset, 0):
        _logged[dataset] = now + 0.9 * _LATER_SECONDS
        logger.info("%s: %s", dataset, progress)
