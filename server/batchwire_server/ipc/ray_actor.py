"""The Ray actor. Ray needs its class in the HTTP process too, so it imports the worker's code only once on a node."""

import faulthandler
import fcntl
import os
import socket
import time
from contextlib import suppress
from importlib import import_module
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
from batchwire_server.ipc.slots import Inline, nameless_file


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

        stack_file = nameless_file()
        fcntl.fcntl(stack_file, fcntl.F_SETFL, os.O_APPEND)  # The child that runs a lane writes there too.
        faulthandler.register(STACK_SIGNAL, stack_file)
        return ActorAddress(ray.get_runtime_context().get_node_id(), socket.gethostname(), os.getpid(), stack_file)

    def load(self, spec: LoadSpec, settings: ServerSettings, cwd: Path, roots: list[Path]) -> BatchwireError | None:
        configure_logs(settings)
        reuse_freed_memory()
        worker = import_module("batchwire_server.worker.main")  # On the node only.
        self._code = NodeCode(spec, cwd, roots, Path.cwd())  # Ray starts an actor in the folder that it has shipped.
        try:
            self._runner = worker.load_runner(self._code.spec, settings)
        except BatchwireError as error:
            return error
        worker.limit_threads()
        return None

    def ping(self) -> None:
        pass

    def run(self, job: Job | LaneJob | TakeStock) -> tuple[Any, Any]:
        output = Inline()
        result = self._runner.run(job, output.write)
        if isinstance(result, Stock):
            result = Stock(result.offers, self._code.as_on_server(result.imported))
        return result, np.frombuffer(output.data, np.uint8)  # Ray hands an array over without pickling its bytes.


def read_stack(where: ActorAddress) -> str:
    """Of a hung actor on this node."""
    with open(f"/proc/{where.pid}/fd/{where.stack_file}", errors="replace") as stack:
        os.kill(where.pid, STACK_SIGNAL)
        with suppress(OSError):
            for child in Path(f"/proc/{where.pid}/task/{where.pid}/children").read_text().split():
                time.sleep(0.1)  # So that the stacks do not mingle.
                os.kill(int(child), STACK_SIGNAL)
        time.sleep(STACK_SECONDS)
        return stack.read(16_384).strip()
