"""Routes that open sessions and stream their epochs."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import aclosing
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute

from batchwire.errors import BatchwireError
from batchwire.wire.messages import error_frame
from batchwire.wire.params import Variant
from batchwire.wire.settings import Cursor
from batchwire_server.api.models import Count, SessionInfo, SessionRequest, StreamOptions
from batchwire_server.api.routes import MSGPACK_TOO, CatalogDep, wants_msgpack
from batchwire_server.api.streaming import FrameResponse
from batchwire_server.ipc.jobs import Description
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sessions.planning.progress import with_progress
from batchwire_server.sessions.service import Chunk, Service
from batchwire_server.sessions.session import EpochRead, Session
from batchwire_server.variants.catalog import Catalog


class _ForgetsBody(APIRoute):
    """A route that frees the request's body.

    A request keeps it, raw and parsed, until its answer ends, and a stream lasts hours. So a copy reads it.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_a_copy(request: Request) -> Response:
            return await handle(Request(request.scope, request.receive))

        return handle_a_copy


router = APIRouter(prefix="/v1/sessions", tags=["sessions"], route_class=_ForgetsBody)


class _Reading(NamedTuple):
    """What a stream is to read, taken from a session before another request can change it."""

    session: Session
    dataset: Description
    settings: Resolved
    cursor: Cursor
    changes: Sequence[str] = ()


@router.post("", response_model=SessionInfo, responses=MSGPACK_TOO)
async def open_session(body: SessionRequest, request: Request, catalog: CatalogDep) -> SessionInfo | Response:
    """Opens a session. With `Accept: application/msgpack`, also streams it from the cursor."""
    variant, client = body.variant(), request.client.host if request.client else ""
    if body.id is not None:
        variant = catalog.for_loop(body.dataset, variant, body.cursor.epoch, body.rank, body.world_size, body.id)
    if wants_msgpack(request) and not (catalog.is_built(body.dataset, variant) and body.strict):
        return _response(body.dataset, _after_waiting(catalog, variant, body, client), body)
    async with catalog.using(body.dataset, variant) as service:
        session, dataset, settings, cursor, _ = reading = await _open(service, body, client)
        if wants_msgpack(request):
            _admit_stream(catalog, session, is_listed=body.id is not None)
            options = StreamOptions.model_construct(
                **{name: getattr(body, name) for name in StreamOptions.model_fields}
            )
            return _response(dataset.name, _frames(catalog, service.variant, reading, options), options)
        session.begin(await service.layout(dataset, settings, cursor), cursor.step)
    catalog.commons.keep(session)
    catalog.commons.note_read(session, EpochRead(dataset, service.variant, settings, session.cursor))
    return SessionInfo.of(session)


@router.get("")
async def list_sessions(catalog: CatalogDep) -> list[SessionInfo]:
    return [SessionInfo.of(session) for session in catalog.commons.sessions.values()]


@router.get("/{id}")
async def get_session(id: str, catalog: CatalogDep) -> SessionInfo:
    return SessionInfo.of(catalog.commons.session(id))


@router.patch("/{id}", status_code=204)
async def switch_palette(id: str, palette: bool, catalog: CatalogDep) -> None:
    """Turns the `palette` encoding on or off, for batches yet to be made in the streams that can read it."""
    catalog.commons.session(id).palette = palette


@router.delete("/{id}", status_code=204)
async def close_session(id: str, catalog: CatalogDep) -> None:
    """Forgets the session. A stream that is open goes on until its reader closes it."""
    catalog.commons.close_session(id)


@router.get("/{id}/epochs/{epoch}", response_class=Response, responses=MSGPACK_TOO)
async def stream_epoch(
    id: str, epoch: Count, options: Annotated[StreamOptions, Query()], catalog: CatalogDep
) -> Response:
    """The epoch's frames: `start`, one `batch` per step, and then `end` or `error`."""
    session = catalog.commons.session(id)
    # A session that was opened with a cursor keeps that cursor's cut of its epoch.
    is_its_own = session.cursor.epoch == epoch and (session.cursor.cut_step or session.cursor.place)
    reading = _Reading(
        session, session.dataset, session.settings, session.cursor if is_its_own else Cursor(epoch=epoch)
    )
    _admit_stream(catalog, session, is_listed=False)
    return _response(session.dataset.name, _frames(catalog, session.variant, reading, options), options)


def _response(dataset: str, frames: AsyncGenerator[Chunk], options: StreamOptions) -> Response:
    return FrameResponse(with_progress(dataset, frames), options.heartbeat)


async def _open(service: Service, body: SessionRequest, client: str) -> _Reading:
    dataset = service.dataset(body.dataset)
    cursor, changes = (body.cursor, []) if body.strict else await service.adapt(dataset, body.sampling(), body.cursor)
    settings = await service.resolve(dataset, body.sampling(), cursor)
    session = service.commons.new_session(dataset, service.variant, settings, client, body.id)
    return _Reading(session, dataset, settings, cursor, changes)


def _admit_stream(catalog: Catalog, session: Session, is_listed: bool) -> None:
    if is_listed:
        catalog.commons.keep(session)
    catalog.commons.check_room_for_stream()


async def _after_waiting(
    catalog: Catalog, variant: Variant, body: SessionRequest, client: str
) -> AsyncGenerator[Chunk]:
    """For a build, or for the adapting of a cursor. Heartbeats fill the wait, and a refusal is then a frame."""
    try:
        async with catalog.using(body.dataset, variant) as service:
            reading = await _open(service, body, client)
            _admit_stream(catalog, reading.session, is_listed=body.id is not None)
            async with aclosing(_frames(catalog, service.variant, reading, body)) as chunks:
                async for chunk in chunks:
                    yield chunk
    except BatchwireError as error:
        yield error_frame(error)


async def _frames(
    catalog: Catalog, variant: Variant, reading: _Reading, options: StreamOptions
) -> AsyncGenerator[Chunk]:
    session, dataset, settings, cursor, changes = reading
    try:
        async with catalog.using(dataset.name, variant) as service:
            span = options.start, options.stop, options.known_encodings()
            stream = service.stream(session, service.same_as(dataset, variant), settings, cursor, *span, changes)
            async with aclosing(stream) as chunks:
                async for chunk in chunks:
                    yield chunk
    except BatchwireError as error:
        yield error_frame(error)
