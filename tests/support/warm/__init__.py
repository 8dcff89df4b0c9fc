"""Warm starts: `batchwire` commands whose templates are forked from a process that has imported torch already.

That import is most of a server's start. The HTTP process still starts from cold, each template is its child and runs
the product's own `__main__`, and the one difference to see is a further child, the fork server.
BATCHWIRE_TEST_COLD=1 starts everything from cold, as systems other than Linux do.
"""

import itertools
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil

from batchwire_server.ipc.process_setup import WORKER_ENVIRONMENT
from tests.support.warm import forks

# They take turns, so that a restarted server or a replica has its classes and functions at other addresses.
_TURNS = 2
# With these there is no template, or one that must import nothing.
_COLD_ARGUMENTS = {"--ray", "spawn"}

_start = None


@contextmanager
def warm_starts():
    """Outside it every start is cold, as the benchmarks need."""
    global _start
    with ExitStack() as stack:
        if sys.platform == "linux" and not os.environ.get("BATCHWIRE_TEST_COLD"):
            _start = _Starter(stack)
        try:
            yield
        finally:
            _start = None


def popen(command, *, env, **options):
    """`subprocess.Popen` for a `batchwire_command`."""
    is_warm = _start and _start.early == forks.read_early(env) and _COLD_ARGUMENTS.isdisjoint([*command, *env.values()])
    return (_start if is_warm else subprocess.Popen)(command, env=env, **options)


def children(pid, recursive=False):
    """A command's children, as they would be after a cold start."""
    found = []
    for child in psutil.Process(pid).children(recursive):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (child.name() != forks.NAME)
    return found


class _Starter:
    """The fork servers of this process, each started when it is first needed."""

    def __init__(self, stack):
        self._stack, self._environment = stack, dict(os.environ)
        self.early = forks.read_early(self._environment)
        self._controls = itertools.cycle(self._fork_server() for _ in range(_TURNS))

    def __call__(self, command, **options):
        return forks.ForkedPopen(next(self._controls), command, **options)

    def _fork_server(self):
        control, other = forks.channel()
        self._stack.enter_context(control)
        with other:
            command = [sys.executable, "-P", forks.__file__, str(other.fileno())]
            environment = {**self._environment, **WORKER_ENVIRONMENT, "PYTHONUNBUFFERED": "1"}
            # Python's streams remember whether their file could seek, so these are of a kind that any file can replace.
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            process = subprocess.Popen(command, env=environment, pass_fds=[other.fileno()], **streams)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        assert control.recv(1), f"the fork server exited:\n{process.stdout.read().decode()}"
        return control
