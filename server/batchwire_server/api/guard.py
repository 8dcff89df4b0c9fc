"""Who may ask, and how much: the token, the Host header and the size of a request."""

import ipaddress
import secrets
import socket

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchwire_server.api.errors import problem
from batchwire_server.config.server import MB, ServerSettings

_HEALTH = ("/healthz", "/readyz")


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._root_path = app, settings.root_path
        self._token = None if settings.token is None else settings.token.get_secret_value().encode()
        own_name = socket.gethostname()
        names = ["localhost", own_name, own_name.partition(".")[0], settings.host, *settings.allowed_hosts]
        self._hosts = {name.lower() for name in names}
        self._max_bytes = int(settings.max_request_mb * MB)
        self._too_large = f"The request is larger than the server's max_request_mb={settings.max_request_mb:g}."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_bytes:
                raise HTTPException(413, self._too_large)
            return message

        await (self._refusal(scope) or self._app)(scope, receive_within_limit, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path, headers = scope["path"].removeprefix(self._root_path), Headers(scope=scope)
        if path in _HEALTH:
            return None
        if self._token is None:
            if not self._is_own_name(host := headers.get("host", "")):
                message = f"This server has no token and does not know the name {host!r}. Add it to --allowed-hosts."
                return problem("auth", message, 403)
        elif not (path == "/" or path.startswith("/static/")):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self._token):
                found = "is not this server's" if given else "is missing"
                return problem(
                    "auth", f"The token {found}. Set BATCHWIRE_TOKEN to the one the server was given or printed."
                )
        declared = headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > self._max_bytes:
            return problem("limit", self._too_large)
        return None

    def _is_own_name(self, host: str) -> bool:
        """A web page can point a name of its own at this machine and read the answers. Not so with an address."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name.lower().removesuffix(".") in self._hosts or "*" in self._hosts
        return True
