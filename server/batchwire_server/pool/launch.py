"""The launcher of pools, of the kind and the size that the settings ask for."""

import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

from batchwire_server.config.server import ServerSettings
from batchwire_server.config.targets import Target
from batchwire_server.cpus import usable_cpus
from batchwire_server.ipc.code import Files, code_files, read_files
from batchwire_server.ipc.loading import LoadSpec
from batchwire_server.ipc.process_setup import WORKER_ENVIRONMENT
from batchwire_server.ipc.slots import Slots
from batchwire_server.pool.admission import Admission
from batchwire_server.pool.backend import Backend
from batchwire_server.pool.loading import LoadWatch
from batchwire_server.pool.pace import Pace
from batchwire_server.pool.processes import Processes
from batchwire_server.pool.scheduler import Pool

_MOST_FILES = 2000  # Read ahead of a local load, from a target's folder. Any other is pinned when it is imported.


class Launcher:
    """The maker of one server's pools."""

    def __init__(self, targets: Mapping[str, Target], settings: ServerSettings, least: int, most: int) -> None:
        self.targets, self.settings, self._least, self.most = targets, settings, least, most
        self.slots = Slots(most_spare=2 * most + 4)
        self._first_watch: LoadWatch | None = None

    def code_files(self) -> list[str]:
        return code_files(self.targets.values(), _MOST_FILES if self.settings.ray is None else None)

    def read_code(self) -> Files:
        return read_files(self.code_files())

    @asynccontextmanager
    async def pool(self, spec: LoadSpec) -> AsyncIterator[Pool]:
        """The pool is yet to be started. Leaving the context ends every worker."""
        settings, is_first = self.settings, self._first_watch is None
        watch = LoadWatch(settings, like=self._first_watch)
        self._first_watch = self._first_watch or watch
        backend: Backend
        if settings.ray is None:
            backend = Processes(spec, settings, self.slots, watch)
        else:
            from batchwire_server.pool.ray.actors import Actors

            backend = Actors(spec, settings, is_first, watch)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(backend.close)
            admission = Admission(backend, None, settings.batch_timeout, watch)
            pool = Pool(
                admission, self.most, settings.batch_timeout, self._least, settings.idle_timeout, Pace.of(settings)
            )
            stack.push_async_callback(pool.close)
            yield pool


@contextmanager
def launcher(targets: Mapping[str, Target], settings: ServerSettings) -> Iterator[Launcher]:
    """Call it on the main thread, before any signal handler is set."""
    most = settings.workers or max(usable_cpus(), settings.min_workers or 1)
    if settings.ray is None:
        yield Launcher(targets, settings, settings.min_workers or most, most)
        return
    from batchwire_server.ipc.ray_code import copy_pickles
    from batchwire_server.pool.ray.cluster import joined

    with tempfile.TemporaryDirectory(prefix="batchwire-code-") as copies:
        copy_pickles(targets.values(), Path(copies))
        # batchwire travels too, so that every node runs the server's own release.
        own_code = [str(Path(str(sys.modules[name].__file__)).parent) for name in ("batchwire", "batchwire_server")]
        runtime_env = {"working_dir": copies, "py_modules": own_code, "env_vars": WORKER_ENVIRONMENT}
        with joined(settings.ray, most, runtime_env) as cpus:
            least = settings.min_workers or 1
            yield Launcher(targets, settings, least, settings.workers or max(cpus, least))


@asynccontextmanager
async def worker_pool(targets: Mapping[str, Target], settings: ServerSettings) -> AsyncIterator[Pool]:
    """One pool of all the targets, as `Launcher.pool` gives it."""
    with launcher(targets, settings) as pools:
        async with pools.pool(LoadSpec(targets, code=pools.read_code())) as pool:
            yield pool
