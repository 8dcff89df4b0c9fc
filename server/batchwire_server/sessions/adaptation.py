"""The way on from a map-style dataset's state after the data has changed, for `strict=False`."""

from dataclasses import replace

from batchwire.wire.settings import Cursor
from batchwire_server.ipc.jobs import Description
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sessions.planner import Planner


async def adapt(planner: Planner, dataset: Description, settings: Resolved, cursor: Cursor) -> tuple[Cursor, list[str]]:
    """The cursor in today's data, and what has changed. The service then checks it as it does any other."""
    if cursor.fingerprint in (None, dataset.fingerprint):
        return cursor, []
    return replace(cursor, fingerprint=None), ["the samples, or the code that makes them"]
