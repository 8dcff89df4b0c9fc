"""Routes that look at datasets, samples and batches. None of them touches a session."""

import dataclasses
import json
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from batchwire.errors import NotFoundError, SettingsError
from batchwire.wire.frames import MEDIA_TYPE
from batchwire.wire.params import Variant
from batchwire.wire.settings import Cursor, Sampling
from batchwire_server.api.models import BatchQuery, Count, DatasetInfo, PreviewQuery, VariantQuery
from batchwire_server.api.routes import MSGPACK_TOO, CatalogDep, wants_msgpack
from batchwire_server.api.routes.stats import DatasetStats, dataset_stats
from batchwire_server.ipc.jobs import Preview, ShowSample
from batchwire_server.sessions.service import Service
from batchwire_server.sessions.session import Session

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


@router.get("/{name}/samples/{index}")
async def get_sample(name: str, index: Count, query: Annotated[PreviewQuery, Query()], catalog: CatalogDep) -> Response:
    """One sample, before collation."""
    async with catalog.using(name, query.variant()) as service:
        if (dataset := service.dataset(name)).stream is not None:
            raise NotFoundError(f"{name!r} is streamed, so its samples have no index. Look at a batch of one instead.")
        if index >= (size := dataset.defaults.size):
            raise NotFoundError(f"There is no sample {index}: {name!r} has {size:,}.")
        _, document = await service.pool.run(ShowSample(name, index, Preview(query.limit, query.rich)))
    return Response(document, media_type="application/json")


@router.get("/{name}/batches/{step}", responses=MSGPACK_TOO)
async def get_batch(
    name: str, step: Count, query: Annotated[BatchQuery, Query()], request: Request, catalog: CatalogDep
) -> Response:
    """The very batch that a trainer with these settings gets: as JSON or, by `Accept`, as one msgpack frame."""
    catalog.version(query.code).target_of(name)
    session = None if query.session is None else catalog.commons.session(query.session)
    if session is not None:
        if session.dataset.name != name:
            raise SettingsError(f"Session {session.id} reads {session.dataset.name!r}, not {name!r}.")
        if given := [field.name for field in dataclasses.fields(Sampling) if field.name in request.query_params]:
            raise SettingsError(f"session brings its own settings. Leave out {', '.join(given)}.")
        # A link names the variant as well, since a session outlasts `set_params` and reloads.
        for key, asked, own in zip(Variant._fields, query.variant(), session.variant, strict=True):
            if key in request.query_params and asked != own:
                now = f"{key}={own or '{}':.400}"
                raise SettingsError(f"Session {session.id} now reads with {now}. Leave out {key}, or session.")
    async with catalog.using(name, query.variant() if session is None else session.variant) as service:
        response = await _batch(service, name, step, query, session, wants_msgpack(request))
    catalog.commons.check_room_for_answer(len(response.body))
    return response


async def _batch(
    service: Service, name: str, step: int, query: BatchQuery, session: Session | None, as_frame: bool
) -> Response:
    if session is None:
        dataset, cursor = service.dataset(name), Cursor(epoch=query.epoch or 0)
        settings = await service.resolve(dataset, query.sampling(), cursor)
    else:
        dataset = service.same_as(session.dataset, session.variant)
        same_epoch = query.epoch in (None, session.cursor.epoch)
        settings, cursor = session.settings, session.cursor if same_epoch else Cursor(epoch=query.epoch or 0)
    if as_frame:
        return Response((await service.one_batch(dataset, settings, cursor, step, None))[0], media_type=MEDIA_TYPE)
    document, steps = await service.one_batch(dataset, settings, cursor, step, Preview(query.limit, query.rich))
    # Only the plan knows the number of steps, and the worker's document is too large to parse here.
    return Response(b'{"steps": %b, %b' % (json.dumps(steps).encode(), document[1:]), media_type="application/json")
