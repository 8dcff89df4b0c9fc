"""Routes that open sessions and stream their epochs."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute

from batchwire.wire.settings import Cursor
from batchwire_server.api.models import Count, SessionInfo, SessionRequest, StreamOptions
from batchwire_server.api.routes import MSGPACK_TOO, ServiceDep, wants_msgpack
from batchwire_server.api.streaming import FrameResponse
from batchwire_server.sessions.service import Service
from batchwire_server.sessions.session import Session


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


@router.post("", response_model=SessionInfo, responses=MSGPACK_TOO)
async def open_session(body: SessionRequest, request: Request, service: ServiceDep) -> SessionInfo | Response:
    """Opens a session. With `Accept: application/msgpack`, also streams it from the cursor."""
    dataset = service.dataset(body.dataset)
    cursor, changes = (body.cursor, []) if body.strict else await service.adapt(dataset, body.sampling(), body.cursor)
    settings = await service.resolve(dataset, body.sampling(), cursor)
    session = service.new_session(dataset, settings, request.client.host if request.client else "", body.id)
    if wants_msgpack(request):
        if body.id is not None:
            service.keep(session)
        return _stream(service, session, cursor, body, changes)
    session.begin(await service.layout(dataset, settings, cursor), cursor.step)
    service.keep(session)
    return SessionInfo.of(session)


@router.get("")
async def list_sessions(service: ServiceDep) -> list[SessionInfo]:
    return [SessionInfo.of(session) for session in service.sessions.values()]


@router.get("/{id}")
async def get_session(id: str, service: ServiceDep) -> SessionInfo:
    return SessionInfo.of(service.session(id))


@router.delete("/{id}", status_code=204)
async def close_session(id: str, service: ServiceDep) -> None:
    """Forgets the session. A stream that is open goes on until its reader closes it."""
    del service.sessions[service.session(id).id]


@router.get("/{id}/epochs/{epoch}", response_class=Response, responses=MSGPACK_TOO)
async def stream_epoch(
    id: str, epoch: Count, options: Annotated[StreamOptions, Query()], service: ServiceDep
) -> Response:
    """The epoch's frames: `start`, one `batch` per step, and then `end` or `error`."""
    session = service.session(id)
    # A session that was opened with a cursor keeps that cursor's cut of its epoch.
    is_its_own = session.cursor.epoch == epoch and (session.cursor.cut_step or session.cursor.place)
    cursor = session.cursor if is_its_own else Cursor(epoch=epoch)
    return _stream(service, session, cursor, options)


def _stream(
    service: Service, session: Session, cursor: Cursor, options: StreamOptions, changes: Sequence[str] = ()
) -> Response:
    service.check_room_for_stream()
    chunks = service.stream(session, cursor, options.start, options.stop, options.known_encodings(), changes)
    return FrameResponse(chunks, options.heartbeat)
