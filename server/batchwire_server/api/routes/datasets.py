"""Routes that look at datasets and batches. None of them changes a session."""

import json
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from batchwire.wire.frames import MEDIA_TYPE
from batchwire.wire.settings import Cursor
from batchwire_server.api.models import BatchQuery, Count, DatasetInfo, VariantQuery
from batchwire_server.api.readings import reading
from batchwire_server.api.routes import MSGPACK_TOO, CatalogDep, wants_msgpack
from batchwire_server.api.routes.stats import DatasetStats, dataset_stats
from batchwire_server.variants.catalog import Catalog

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


Chosen = Annotated[VariantQuery, Query()]


@router.get("")
async def list_datasets(catalog: CatalogDep) -> list[DatasetInfo]:
    """Every dataset that needs no parameters, in the order that they were given."""
    service = await catalog.base.ready()
    return [DatasetInfo.of(dataset, service.variant.code) for dataset in service.datasets().values()]


@router.get("/{name}")
async def get_dataset(name: str, query: Chosen, catalog: CatalogDep) -> DatasetInfo:
    """One dataset's size, fields and defaults."""
    async with catalog.using(name, query.variant()) as service:
        return DatasetInfo.of(service.dataset(name), service.variant.code)


@router.get("/{name}/stats")
async def get_stats(name: str, query: Chosen, catalog: CatalogDep) -> DatasetStats:
    """Label balance and a histogram of lengths. A large or slow dataset is sampled."""
    async with catalog.using(name, query.variant()) as service:
        return await dataset_stats(service.planner, service.dataset(name))


@router.get("/{name}/batches/{step}", responses=MSGPACK_TOO)
async def get_batch(
    name: str, step: Count, query: Annotated[BatchQuery, Query()], request: Request, catalog: CatalogDep
) -> Response:
    """The very batch that a trainer with these settings gets: as JSON or, by `Accept`, as one msgpack frame."""
    return await _batch(catalog, name, step, query, request, None)


@router.post("/{name}/batches/{step}", responses=MSGPACK_TOO)
async def get_batch_from_cursor(
    name: str, step: Count, cursor: Cursor, query: Annotated[BatchQuery, Query()], request: Request, catalog: CatalogDep
) -> Response:
    """The same, for a trainer that has loaded a state. The body is its cursor, whose settings are the defaults."""
    return await _batch(catalog, name, step, query, request, cursor)


async def _batch(
    catalog: Catalog, name: str, step: int, query: BatchQuery, request: Request, saved: Cursor | None
) -> Response:
    preview = None if wants_msgpack(request) else query.preview()
    async with reading(catalog, name, query, request, saved, step) as (service, dataset, settings, cursor, is_assumed):
        body, steps = await service.one_batch(dataset, settings, cursor, step, preview)
    if preview is not None:
        # The worker knows none of these, and its document is too large to parse here.
        place = {"steps": steps, "rank": settings.rank, "world_size": settings.cut.world_size}
        place |= {"streamed": dataset.stream is not None, "assumed": is_assumed}
        body = b"%b, %b" % (json.dumps(place)[:-1].encode(), body[1:])
    catalog.commons.check_room_for_answer(len(body))
    return Response(body, media_type=MEDIA_TYPE if preview is None else "application/json")
