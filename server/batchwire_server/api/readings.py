"""From a request's settings, session or cursor to the epoch that it means."""

import dataclasses
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from fastapi import Request

from batchwire.errors import SettingsError
from batchwire.wire.params import Variant
from batchwire.wire.settings import Cursor, Sampling, check_int
from batchwire_server.ipc.jobs import Description
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sessions.lookup.settings import cursor_arguments, in_epoch
from batchwire_server.sessions.service import Service
from batchwire_server.sessions.session import EpochRead
from batchwire_server.variants.catalog import Catalog


class Reading(NamedTuple):
    """One rank's epoch, in a load that is in use."""

    service: Service
    dataset: Description
    settings: Resolved
    cursor: Cursor
    is_assumed: bool = False  # The settings are those of another rank's session.


@asynccontextmanager
async def reading(
    catalog: Catalog, name: str, query: Any, request: Request, cursor: Cursor | None = None, step: int | None = None
) -> AsyncIterator[Reading]:
    """`query` has a variant, `epoch` and `session`, and may have the fields of `Sampling`.

    Where a session changed its ways within the epoch, it is read as at `step`, or else as at its end.
    """
    catalog.version(query.code).target_of(name)
    names = [field.name for field in dataclasses.fields(Sampling) if field.name in request.query_params]
    given = {one: getattr(query, one) for one in names}
    if query.session is not None:
        if others := [one for one in given if one != "rank"] + ["the cursor"] * (cursor is not None):
            raise SettingsError(f"session brings its own settings. Leave out {', '.join(others)}.")
        read = _session_read(catalog, name, query, request, step)
        rank, ranks = given.get("rank", read.settings.rank), read.settings.cut.world_size
        check_int(f"With the session's world_size={ranks}, rank", rank, 0, ranks - 1)
        async with catalog.using(name, read.variant) as service:
            dataset, settings = service.same_as(read.dataset, read.variant), replace(read.settings, rank=rank)
            yield Reading(service, dataset, settings, read.cursor, rank != read.settings.rank)
        return
    async with catalog.using(name, query.variant()) as service:
        dataset = service.dataset(name)
        if cursor is None:
            cursor = Cursor(epoch=query.epoch or 0)
        else:
            given = cursor_arguments(dataset, cursor, given)
            cursor = in_epoch(cursor, query.epoch)
        yield Reading(service, dataset, await service.resolve(dataset, Sampling(**given), cursor), cursor)


def _session_read(catalog: Catalog, name: str, query: Any, request: Request, step: int | None) -> EpochRead:
    read = catalog.commons.epoch_read(query.session, query.epoch, step)
    if read.dataset.name != name:
        raise SettingsError(f"Session {query.session} reads {read.dataset.name!r}, not {name!r}.")
    # A link names the variant as well, since a session outlasts `set_params` and reloads.
    for key, asked, own in zip(Variant._fields, query.variant(), read.variant, strict=True):
        if key in request.query_params and asked != own:
            how = f"{key}={own or '{}':.400} in epoch {read.cursor.epoch}"
            raise SettingsError(f"Session {query.session} reads with {how}. Leave out {key}, or session.")
    return read
