"""A pool of the kind and the size that the settings ask for."""

import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from batchwire_server.config.server import ServerSettings
from batchwire_server.config.targets import Target
from batchwire_server.cpus import usable_cpus
from batchwire_server.ipc.process_setup import WORKER_ENVIRONMENT
from batchwire_server.pool.admission import Admission
from batchwire_server.pool.backend import Backend
from batchwire_server.pool.processes import Processes
from batchwire_server.pool.scheduler import Pool


@asynccontextmanager
async def worker_pool(targets: Mapping[str, Target], settings: ServerSettings) -> AsyncIterator[Pool]:
    """The pool is yet to be started. Leaving the context ends every worker."""
    most = settings.workers or max(usable_cpus(), settings.min_workers or 1)
    backend: Backend
    async with AsyncExitStack() as stack:
        if settings.ray is None:
            backend, least = Processes(targets, settings, most), settings.min_workers or most
        else:
            backend, cpus = _on_ray(stack, targets, settings, most)
            least = settings.min_workers or 1
            most = settings.workers or max(cpus, least)
        stack.push_async_callback(backend.close)
        admission = Admission(backend, list(targets), settings.batch_timeout)
        pool = Pool(admission, most, settings.batch_timeout, least, settings.idle_timeout)
        stack.push_async_callback(pool.close)
        yield pool


def _on_ray(
    stack: AsyncExitStack, targets: Mapping[str, Target], settings: ServerSettings, local_cpus: int
) -> tuple[Backend, int]:
    from batchwire_server.ipc.ray_code import pack
    from batchwire_server.pool.ray.cluster import joined

    assert settings.ray is not None
    copies = stack.enter_context(tempfile.TemporaryDirectory(prefix="batchwire-code-"))
    bundle = pack(targets, Path(copies))
    # batchwire travels too, so that every node runs the server's own release.
    own_code = [str(Path(str(sys.modules[name].__file__)).parent) for name in ("batchwire", "batchwire_server")]
    runtime_env = {"working_dir": copies, "py_modules": own_code, "env_vars": WORKER_ENVIRONMENT}
    cpus = stack.enter_context(joined(settings.ray, local_cpus, runtime_env))
    from batchwire_server.pool.ray.actors import Actors

    return Actors(bundle, settings), cpus
