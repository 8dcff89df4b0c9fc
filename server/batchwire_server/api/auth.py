"""Access control: the token, and the Host header."""

import ipaddress
import secrets
import socket

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from batchwire_server.api.errors import problem
from batchwire_server.api.limits import Upload, Uploads
from batchwire_server.config.server import ServerSettings

_HEALTH = ("/healthz", "/readyz")


class Guard:
    """The ASGI middleware that refuses strangers, and puts each request's body under the limits."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._root_path = app, settings.root_path
        self._token = None if settings.token is None else settings.token.get_secret_value().encode()
        own_name = socket.gethostname()
        names = ["localhost", own_name, own_name.partition(".")[0], settings.host, *settings.allowed_hosts]
        self._hosts = {_bare(name) for name in names} - {""}
        self._uploads = Uploads(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        app = self._refusal(scope["path"].removeprefix(self._root_path), headers) or self._app
        if "content-length" not in headers and "transfer-encoding" not in headers:
            return await app(scope, receive, send)
        upload = Upload(self._uploads, headers, receive, send)
        try:
            await app(scope, upload.receive, upload.send)
        finally:
            upload.release()

    def _refusal(self, path: str, headers: Headers) -> Response | None:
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
        return None

    def _is_own_name(self, host: str) -> bool:
        """A web page can point a name of its own at this machine and read the answers. Not so with an address."""
        try:
            ipaddress.ip_address(name := _bare(host))
        except ValueError:
            return name in self._hosts or "*" in self._hosts
        return True


def _bare(host: str) -> str:
    """Without port, brackets, capitals or a final dot."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")
