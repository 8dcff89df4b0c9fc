"""The server's life cycle: listen, load, serve, and stop within seconds."""

import asyncio
import errno
import ipaddress
import secrets
import signal
import socket
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import uvicorn
import uvloop
from pydantic import SecretStr

from batchwire.errors import SettingsError
from batchwire_server.api.app import create_app
from batchwire_server.api.uvicorn_internals import Server, http_protocol
from batchwire_server.config.server import ServerSettings
from batchwire_server.config.targets import Target
from batchwire_server.ipc.descriptors import raise_file_limit
from batchwire_server.ipc.jobs import Description
from batchwire_server.ipc.process_setup import reuse_freed_memory
from batchwire_server.pool.launch import launcher
from batchwire_server.sessions.service import Service
from batchwire_server.sources.python.offer import Offer
from batchwire_server.variants.catalog import Catalog
from batchwire_server.variants.version import Version
from batchwire_server.variants.watching import watch


@dataclass(frozen=True)
class Ready:
    """The facts that a server announces once it is ready."""

    url: str
    datasets: Mapping[str, Description]
    workers: int
    has_token: bool
    generated_token: SecretStr | None
    offers: Mapping[str, Offer]


def run_server(targets: Mapping[str, Target], settings: ServerSettings, on_ready: Callable[[Ready], None]) -> None:
    """Returns after SIGTERM or Ctrl-C. Raises `BatchwireError` where the server cannot start."""
    _check_certificate(settings)
    raise_file_limit()
    reuse_freed_memory()
    with _listen(settings) as listener:
        uvloop.run(_serve(listener, targets, settings, on_ready))


async def _serve(
    listener: socket.socket, targets: Mapping[str, Target], settings: ServerSettings, on_ready: Callable[[Ready], None]
) -> None:
    address, port = listener.getsockname()[:2]
    generated = None
    if settings.token is None and not settings.no_auth and not ipaddress.ip_address(address).is_loopback:
        generated = SecretStr(secrets.token_hex(24))
        settings = settings.model_copy(update={"token": generated})
    url, has_token = _url(settings, address, port), settings.token is not None

    def announce(service: Service) -> None:
        pool = service.pool
        on_ready(Ready(url, pool.datasets, pool.most, has_token, generated, pool.stock.offers))

    with launcher(targets, settings) as pools:
        await _serve_catalog(listener, Catalog(pools), announce)


async def _serve_catalog(listener: socket.socket, catalog: Catalog, on_ready: Callable[[Service], None]) -> None:
    settings = catalog.settings
    server = Server(
        uvicorn.Config(
            create_app(catalog),
            http=http_protocol(settings.session_timeout, catalog.commons.unread),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            root_path=settings.root_path,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            timeout_graceful_shutdown=1,
        )
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)  # uvicorn raises the signal again once it has stopped.

    async def load_and_tend() -> None:
        try:
            on_ready(await catalog.take_up(Version(await asyncio.to_thread(catalog.launcher.read_code))))
            await asyncio.gather(catalog.tend(), watch(catalog))
        finally:
            server.should_exit = True

    # The health routes answer while the data loads.
    background = asyncio.create_task(load_and_tend())
    try:
        await server.serve([listener])
    finally:
        background.cancel()
        await asyncio.wait([background])
        await catalog.close()
    if not background.cancelled():
        background.result()


def _listen(settings: ServerSettings) -> socket.socket:
    try:
        found = socket.getaddrinfo(
            settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SettingsError(
                f"Port {settings.port} on {settings.host} is in use. Stop what holds it, or choose another with --port."
            ) from None
        raise SettingsError(f"Cannot listen on {settings.host}, port {settings.port}: {error}") from None
    # Connections inherit these, so the kernel ends a stream whose trainer has vanished or long since stopped reading.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(settings.session_timeout * 1000))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return listener


def _url(settings: ServerSettings, address: str, port: int) -> str:
    host = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else settings.host
    return f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _check_certificate(settings: ServerSettings) -> None:
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            files = " and ".join(filter(None, [settings.tls_cert, settings.tls_key]))
            raise SettingsError(
                f"Cannot load a PEM certificate and its unencrypted key from {files}: {error}"
            ) from None
