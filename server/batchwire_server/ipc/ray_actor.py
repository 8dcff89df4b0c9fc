"""The Ray actor. Ray needs its class in the HTTP process too, so it imports the worker's code only once on a node."""

import faulthandler
import fcntl
import os
import socket
import time
from contextlib import suppress
from importlib import import_module
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchwire.errors import BatchwireError
from batchwire_server.config.logs import configure_logs
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc.jobs import Job
from batchwire_server.ipc.lane_jobs import LaneJob
from batchwire_server.ipc.loading import LoadSpec, Stock, TakeStock
from batchwire_server.ipc.process_setup import STACK_SECONDS, STACK_SIGNAL, reuse_freed_memory
from batchwire_server.ipc.ray_code import NodeCode
from batchwire_server.ipc.slots import Inline
from batchwire_server.ipc.worker_file import (
    Activity,
    activity_of,
    clear_stack,
    new_worker_file,
    read_stack,
    recall,
    seconds_since_progress,
)


class ActorAddress(NamedTuple):
    """The place where an actor runs, and where its stack can be read."""

    node: str
    host: str
    pid: int
    stack_file: int


class BatchwireWorker:
    """A worker as a Ray actor."""

    def locate(self) -> ActorAddress:
        import ray

        self._file = stack_file = new_worker_file()
        fcntl.fcntl(stack_file, fcntl.F_SETFL, os.O_APPEND)  # The child that runs a lane writes there too.
        faulthandler.register(STACK_SIGNAL, stack_file)
        return ActorAddress(ray.get_runtime_context().get_node_id(), socket.gethostname(), os.getpid(), stack_file)

    def load(self, spec: LoadSpec, settings: ServerSettings, cwd: Path, roots: list[Path]) -> BatchwireError | None:
        configure_logs(settings)
        reuse_freed_memory()
        worker = import_module("batchwire_server.worker.main")  # On the node only.
        self._code = NodeCode(spec, cwd, roots, Path.cwd())  # Ray starts an actor in the folder that it has shipped.
        try:
            runner = worker.load_runner(self._code.spec, settings)
        except BatchwireError as error:
            return error
        worker.limit_threads()
        clear_stack(self._file)
        self._attendant = import_module("batchwire_server.worker.attendant").Attendant(runner, settings, self._file)
        return None

    def ping(self) -> None:
        pass

    def run(self, job: Job | LaneJob | TakeStock) -> tuple[Any, Any, int]:
        output = Inline()
        result = self._attendant.run(job, output.write)
        if isinstance(result, Stock):
            result = Stock(result.offers, self._code.as_on_server(result.imported))
        # Ray hands an array over without pickling its bytes.
        return result, np.frombuffer(output.data, np.uint8), self._attendant.outgrown(job, len(output.data))


def _file_of(where: ActorAddress) -> FileIO:
    return FileIO(f"/proc/{where.pid}/fd/{where.stack_file}", "r+")


def recall_job(where: ActorAddress, number: int) -> None:
    """Of an actor on this node."""
    with suppress(OSError), _file_of(where) as file:
        recall(file.fileno(), number)


def actor_progress(where: ActorAddress) -> float:
    """The seconds since that of an actor on this node."""
    with _file_of(where) as file:
        return seconds_since_progress(file.fileno())


def loading_activity(where: ActorAddress) -> Activity:
    """Of an actor on this node."""
    with _file_of(where) as file:
        return activity_of(where.pid, file.fileno())


def hung_stack(where: ActorAddress) -> str:
    """Of a hung actor on this node."""
    with _file_of(where) as file:
        os.kill(where.pid, STACK_SIGNAL)
        with suppress(OSError):
            for child in Path(f"/proc/{where.pid}/task/{where.pid}/children").read_text().split():
                time.sleep(0.1)  # So that the stacks do not mingle.
                os.kill(int(child), STACK_SIGNAL)
        time.sleep(STACK_SECONDS)
        return read_stack(file.fileno())
