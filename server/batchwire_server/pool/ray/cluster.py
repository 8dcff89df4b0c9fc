"""The connection to a Ray cluster, which may be started on this machine."""

import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from batchwire.errors import SettingsError

_CONNECT_SECONDS = 10


@contextmanager
def joined(address: str, local_cpus: int, runtime_env: dict[str, Any]) -> Iterator[int]:
    """Yields the cluster's CPUs. Call it on the main thread, before any signal handler is set."""
    with tempfile.TemporaryDirectory(prefix="batchwire-ray-") as home:
        own_home = str(Path.home())
        options: dict[str, Any] = {}
        if address == "local":
            os.environ.update(private_instance(Path(home)))
            options = {"num_cpus": local_cpus, "include_dashboard": False}
            runtime_env = {**runtime_env, "env_vars": {**runtime_env["env_vars"], "HOME": own_home}}
        elif address != "auto":
            _check_reachable(address)
        try:
            import ray  # After the variables, which it reads as it is imported.
        except ModuleNotFoundError:
            raise SettingsError("--ray needs the ray extra. In a clone, run: pip install '.[ray]'") from None
        try:
            try:
                ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR, **options)
            except Exception as error:
                raise SettingsError(f"Cannot use Ray at {address}: {error}") from None
            finally:
                os.environ["HOME"] = own_home
            yield int(ray.cluster_resources().get("CPU", 0))
        finally:
            ray.shutdown()


def private_instance(home: Path) -> dict[str, str]:
    """Variables under which Ray listens on loopback only, needs a token that no one else has, and calls nobody."""
    # Even with usage statistics off, Ray asks cloud metadata addresses where it runs, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",  # As local workers. Ray's own choice starves them beside a busy trainer.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    host = port = None
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    if not host or not port:
        raise SettingsError(f"--ray takes local, auto or the HOST:PORT of a Ray head, not {address!r}.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise SettingsError(f"Cannot reach Ray at {address}: {error.strerror or error}. Is its head running?") from None
