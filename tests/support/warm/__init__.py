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

_fork_servers = None


@contextmanager
def warm_starts():
    """Outside it every start is cold, as the benchmarks need."""
    global _fork_servers
    with _ForkServers() as servers:
        _fork_servers = servers if sys.platform == "linux" and not os.environ.get("BATCHWIRE_TEST_COLD") else None
        try:
            yield
        finally:
            _fork_servers = None


def popen(command, *, env, **options):
    """`subprocess.Popen` for a `batchwire_command`. A variable of its own such as PYTHONPATH makes it start cold."""
    is_usual = forks.read_early(env) == forks.read_early(os.environ)
    if _fork_servers and is_usual and _COLD_ARGUMENTS.isdisjoint([*command, *env.values()]):
        return forks.ForkedPopen(_fork_servers.next_control(), command, env=env, **options)
    return subprocess.Popen(command, env=env, **options)


def children(pid, recursive=False):
    """A command's children, as they would be after a cold start."""
    found = []
    for child in psutil.Process(pid).children(recursive):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (child.name() != forks.NAME)
    return found


class _ForkServers(ExitStack):
    """The fork servers of this process, each started when it is first needed."""

    _early = None

    def next_control(self):
        if self._early != (early := forks.read_early(os.environ)):  # Some libraries set variables as they are imported.
            self.close()
            self._early, self._controls = early, itertools.cycle(self._start() for _ in range(_TURNS))
        return next(self._controls)

    def _start(self):
        control, other = forks.channel()
        self.enter_context(control)
        with other:
            command = [sys.executable, "-P", forks.__file__, str(other.fileno())]
            environment = {**os.environ, **WORKER_ENVIRONMENT, "PYTHONUNBUFFERED": "1"}
            # Python's streams remember whether their file could seek, so these are of a kind that any file can replace.
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            process = subprocess.Popen(command, env=environment, pass_fds=[other.fileno()], **streams)
        self.enter_context(process)
        self.callback(process.kill)
        assert control.recv(1), f"the fork server exited:\n{process.stdout.read().decode()}"
        return control
