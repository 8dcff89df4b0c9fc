"""Error responses: every refusal as `{"code": ..., "message": ...}`, under a fitting status."""

import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from batchwire.errors import BatchwireError
from batchwire.wire.tracebacks import abridged

_STATUS = {"auth": 401, "not_found": 404, "state": 409, "limit": 413, "settings": 422, "data": 424, "unavailable": 503}
_CODES = {404: "not_found", 408: "unavailable", 413: "limit", 503: "unavailable"}  # Where a status comes first.
_MESSAGE_CHARACTERS = 32_768  # A message may quote the request. Its start and its end say the most.
_MEANINGS = {
    400: "The request cannot be parsed.",
    401: "The token is missing or wrong.",
    403: "The Host header is not one of the server's names.",
    404: "There is no such dataset, session, sample or step.",
    408: "The request's body stopped coming.",
    409: "The cursor belongs to other data or another order.",
    413: "The request or the batch is past a limit.",
    422: "A setting is wrong.",
    424: "User code failed on the server.",
    503: "The server is loading or full. Try again.",
}


class Problem(BaseModel):
    """The body of a refusal."""

    code: str = Field(description=f"One of {', '.join(_STATUS)}. Later releases may add others.")
    message: str


PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": meaning} for status, meaning in _MEANINGS.items()
}


def problem(code: str, message: str, status: int | None = None, headers: Any = None) -> Response:
    status = status or _STATUS.get(code, 400)
    extra = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status, {})
    message = abridged(message, _MESSAGE_CHARACTERS)
    body = json.dumps({"code": code, "message": message})  # As ASCII, since a message may quote broken text.
    return Response(body, status, {**extra, **(headers or {})}, "application/json")


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(BatchwireError)
    async def refused(_: Request, error: BatchwireError) -> Response:
        return problem(error.code, str(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        return problem("settings", "; ".join(map(_describe, error.errors()[:5])))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        if error.status_code == 404:
            return problem("not_found", f"There is no route {request.scope['path']}. The routes are listed at /docs.")
        return problem(_CODES.get(error.status_code, "settings"), error.detail, error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        """Starlette raises the error again afterwards, so that it is logged."""
        return problem("error", f"The server failed with {type(error).__name__}. Its log has the traceback.", 500)


def _describe(fault: dict[str, Any]) -> str:
    if fault["type"] == "json_invalid":
        return f"The body is not JSON: {fault['ctx']['error']} at character {fault['loc'][-1]}"
    if isinstance(fault.get("input"), bytes):
        return "The body must be JSON, sent with Content-Type: application/json"
    return f"{'.'.join(map(str, fault['loc'][1:])) or 'The body'}: {fault['msg'].removeprefix('Value error, ')}"
