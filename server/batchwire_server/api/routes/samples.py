"""Routes that look at one sample, find the steps that hold it, and say how a session read an epoch."""

import json
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from batchwire.errors import NotFoundError
from batchwire.wire.settings import Cursor, SamplerSpec, fields_in_use
from batchwire_server.api.models import Count, EpochChoice, PreviewQuery, SettingsQuery, printable
from batchwire_server.api.readings import reading
from batchwire_server.api.routes import CatalogDep
from batchwire_server.ipc.jobs import Description, Preview, ShowSample
from batchwire_server.sessions.lookup.search import MOST_FOUND, MOST_SCANNED
from batchwire_server.sessions.lookup.settings import needed_state, read_arguments
from batchwire_server.sessions.lookup.steps import find_steps
from batchwire_server.variants.catalog import Catalog

router = APIRouter(prefix="/v1", tags=["samples"])

_STEPS = "/datasets/{name}/samples/{index}/steps"


class SampleQuery(PreviewQuery, EpochChoice):
    """The options of one sample. Its epoch matters to a dataset with `set_epoch`."""


class StepsQuery(SettingsQuery):
    """A batch's settings, and where to search."""

    from_draw: Count = Field(0, description="Goes on with a search that was cut: its `next_draw`.")


class Step(BaseModel):
    """One rank's batch."""

    step: int
    rank: int


class StepRow(Step):
    """A place of the sample."""

    row: int = Field(description="Among the batch's `indices`.")
    unchecked: bool = Field(False, description="The batch may have skipped samples, which this row does not allow for.")


class Steps(BaseModel):
    """Where a sample is in one epoch, on all ranks. A key that has its default is left out."""

    steps: list[StepRow]
    skipped: list[Step] = Field([], description="The batches that drew it, and skipped it as bad.")
    dropped: int = Field(0, description="Its draws that `drop_last` leaves out.")
    first_step: int = Field(0, description="Earlier steps had other settings, before a resume, and are not searched.")
    next_draw: int | None = Field(
        None, description=f"The search stopped here, after {MOST_FOUND:,} finds or a scan of {MOST_SCANNED:,} draws."
    )
    draws: int | None = Field(None, description="In the epoch. It comes with `next_draw`.")
    assumed: bool = Field(False, description="The other ranks are taken to have the settings of this session's.")


class SessionSettings(BaseModel):
    """What a new loader needs for the batches of one of a session's epochs."""

    dataset: str
    epoch: int
    params_text: str
    code: str
    arguments: dict[str, Any] = Field(
        description="Of `RemoteLoader`. `sampler` is null where it is the trainer's own, with too many numbers to list."
    )
    sampler: str = Field(description="Its name in states.")
    state_text: str | None = Field(description="A state to load, as JSON, where the arguments are not enough.")


@router.get("/datasets/{name}/samples/{index}")
async def get_sample(
    name: str, index: Count, query: Annotated[SampleQuery, Query()], request: Request, catalog: CatalogDep
) -> Response:
    """One sample, before collation."""
    async with reading(catalog, name, query, request) as (service, dataset, _, cursor, _):
        _check_index(dataset, index)
        _, document = await service.pool.run(ShowSample(name, index, query.preview(), cursor.epoch))
    return Response(document, media_type="application/json")


@router.get(_STEPS, response_model_exclude_defaults=True)
async def get_steps(
    name: str, index: Count, query: Annotated[StepsQuery, Query()], request: Request, catalog: CatalogDep
) -> Steps:
    """The step, rank and row of each batch that holds a sample, in one epoch with these settings."""
    return await _steps(catalog, name, index, query, request, None)


@router.post(_STEPS, response_model_exclude_defaults=True)
async def get_steps_from_cursor(
    name: str,
    index: Count,
    cursor: Cursor,
    query: Annotated[StepsQuery, Query()],
    request: Request,
    catalog: CatalogDep,
) -> Steps:
    """The same, in the epoch of a saved state. The body is its cursor, whose settings are the defaults."""
    return await _steps(catalog, name, index, query, request, cursor)


@router.get("/sessions/{id}/settings")
async def get_session_settings(
    id: str, catalog: CatalogDep, epoch: Count | None = None, step: Count | None = None
) -> SessionSettings:
    """The variant and the loader's arguments with which a session read a step. Default: its latest."""
    read = catalog.commons.epoch_read(id, epoch, step)
    arguments = read_arguments(read)
    state = needed_state(read, checks_sampler=arguments.get("sampler", "") is None)
    return SessionSettings(
        dataset=read.dataset.name,
        epoch=read.cursor.epoch,
        params_text=read.variant.params,
        code=read.variant.code,
        arguments={key: fields_in_use(one) if isinstance(one, SamplerSpec) else one for key, one in arguments.items()},
        sampler=printable(read.settings.sampler.name),
        state_text=None if state is None else json.dumps(state),
    )


async def _steps(
    catalog: Catalog, name: str, index: int, query: StepsQuery, request: Request, saved: Cursor | None
) -> Steps:
    async with reading(catalog, name, query, request, saved) as (service, dataset, settings, cursor, _):
        _check_index(dataset, index)

        async def make(step: int, rank: int) -> bytes:
            return (await service.one_batch(dataset, replace(settings, rank=rank), cursor, step, Preview(1)))[0]

        plan = await service.plan(dataset, settings, cursor)
        found = await find_steps(plan, index, query.from_draw, make if dataset.on_error == "skip" else None)
    return Steps(
        steps=[StepRow(**row._asdict()) for row in found.rows],
        skipped=[Step(step=step, rank=rank) for step, rank in found.skipped],
        dropped=found.dropped,
        first_step=plan.cursor.cut_step,
        next_draw=found.rest,
        draws=None if found.rest is None else plan.draws,
        assumed=query.session is not None and settings.cut.world_size > 1,
    )


def _check_index(dataset: Description, index: int) -> None:
    if dataset.stream is not None:
        raise NotFoundError(
            f"{dataset.name!r} is streamed, so its samples have no index. Look at a batch of one instead."
        )
    if index >= (size := dataset.defaults.size):
        raise NotFoundError(f"There is no sample {index}: {dataset.name!r} has {size:,}.")
