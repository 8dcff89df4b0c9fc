"""Routes that look at datasets, samples and batches. None of them touches a session."""

import dataclasses
import json
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from batchwire.errors import NotFoundError, SettingsError
from batchwire.wire.frames import MEDIA_TYPE
from batchwire.wire.settings import Cursor, Sampling
from batchwire_server.api.models import BatchQuery, Count, DatasetInfo, PreviewQuery
from batchwire_server.api.routes import MSGPACK_TOO, ServiceDep, wants_msgpack
from batchwire_server.api.routes.stats import DatasetStats, dataset_stats
from batchwire_server.ipc.jobs import Preview, ShowSample

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.get("")
async def list_datasets(service: ServiceDep) -> list[DatasetInfo]:
    """Every dataset, in the order that they were given."""
    return [DatasetInfo.of(dataset) for dataset in service.datasets().values()]


@router.get("/{name}")
async def get_dataset(name: str, service: ServiceDep) -> DatasetInfo:
    """One dataset's size, fields and defaults."""
    return DatasetInfo.of(service.dataset(name))


@router.get("/{name}/stats")
async def get_stats(name: str, service: ServiceDep) -> DatasetStats:
    """Label balance and a histogram of lengths. A large or slow dataset is sampled."""
    return await dataset_stats(service.planner, service.dataset(name))


@router.get("/{name}/samples/{index}")
async def get_sample(name: str, index: Count, query: Annotated[PreviewQuery, Query()], service: ServiceDep) -> Response:
    """One sample, before collation."""
    if (dataset := service.dataset(name)).stream is not None:
        raise NotFoundError(f"{name!r} is streamed, so its samples have no index. Look at a batch of one instead.")
    if index >= (size := dataset.defaults.size):
        raise NotFoundError(f"There is no sample {index}: {name!r} has {size:,}.")
    _, document = await service.pool.run(ShowSample(name, index, Preview(query.limit, query.rich)))
    return Response(document, media_type="application/json")


@router.get("/{name}/batches/{step}", responses=MSGPACK_TOO)
async def get_batch(
    name: str, step: Count, query: Annotated[BatchQuery, Query()], request: Request, service: ServiceDep
) -> Response:
    """The very batch that a trainer with these settings gets: as JSON or, by `Accept`, as one msgpack frame."""
    dataset = service.dataset(name)
    if query.session is None:
        cursor = Cursor(epoch=query.epoch or 0)
        settings = await service.resolve(dataset, query.sampling(), cursor)
    else:
        session = service.session(query.session)
        if session.dataset is not dataset:
            raise SettingsError(f"Session {session.id} reads {session.dataset.name!r}, not {name!r}.")
        if given := [field.name for field in dataclasses.fields(Sampling) if field.name in request.query_params]:
            raise SettingsError(f"session brings its own settings. Leave out {', '.join(given)}.")
        same_epoch = query.epoch in (None, session.cursor.epoch)
        settings, cursor = session.settings, session.cursor if same_epoch else Cursor(epoch=query.epoch or 0)
    if wants_msgpack(request):
        return Response((await service.one_batch(dataset, settings, cursor, step, None))[0], media_type=MEDIA_TYPE)
    document, steps = await service.one_batch(dataset, settings, cursor, step, Preview(query.limit, query.rich))
    # Only the plan knows the number of steps, and the worker's document is too large to parse here.
    return Response(b'{"steps": %b, %b' % (json.dumps(steps).encode(), document[1:]), media_type="application/json")
