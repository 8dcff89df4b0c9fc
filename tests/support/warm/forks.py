"""A fork server that has made a template's imports, and the `Popen` that asks it for a process.

It is run as a script, and imports nothing of the tests: the HTTP process runs it too, and must stay free of torch.

    pytest ─┬─ fork server
            └─ HTTP process ─┬─ fork server, forked before the HTTP process was executed
                             └─ template ── workers
"""

import ctypes
import fcntl
import importlib
import os
import pickle
import random
import resource
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

NAME = "fork-server"  # As `ps` shows it.
TEMPLATE = "batchwire_server.worker.main"
# What a template imports before any user code.
_IMPORTS = (TEMPLATE, "batchwire_server.worker.runner", "batchwire_server.worker.targets")
# The beginnings of the variables that Python and those imports read, so that a fork is too late to set them.
_READ_EARLY = ("PYTHON", "LANG", "LC_", "LD_", "MALLOC_", "TMP", "TZ", "OMP_", "MKL_", "OPENBLAS_", "TORCH", "CUDA_")
_ANSWER_SECONDS = 120
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36

_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_asking = threading.Lock()


@dataclass
class Request:
    """The process that a `Popen` describes."""

    arguments: list[str]
    environment: dict[str, str]
    cwd: str
    descriptors: list[int]  # The numbers that those sent with the request are to have.
    new_session: bool
    open_files: tuple[int, int]


def read_early(environment):
    return sorted(item for item in environment.items() if item[0].startswith(_READ_EARLY))


class ForkedPopen(subprocess.Popen):
    """A process from the fork server at `control`, which must descend from the caller.

    It is forked twice, and the caller adopts the orphan. So it is a true child, to wait for and to die with its parent.
    """

    def __init__(self, control, command, **options):
        self._control, self._options = control, options
        super().__init__(command, **options)

    def _execute_child(self, command, *arguments):
        """In place of `Popen`'s fork and exec, so that its pipes, signals and waiting stay its own."""
        options, pipes = self._options, arguments[9:15]  # Both ends of stdin, stdout and stderr.
        standard = [own if given == -1 else given for own, given in enumerate((pipes[0], pipes[3], pipes[5]))]
        passed = list(options.get("pass_fds", ()))
        request = Request(
            command,
            dict(options["env"]),
            os.path.abspath(options.get("cwd") or "."),
            [0, 1, 2, *passed],
            options.get("start_new_session", False),
            resource.getrlimit(resource.RLIMIT_NOFILE),
        )
        with _asking:
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            try:
                self._control.settimeout(_ANSWER_SECONDS)
                socket.send_fds(self._control, [pickle.dumps(vars(request))], standard + passed)
                self.pid, self._child_created = int(self._control.recv(32)), True
            finally:
                _prctl(_PR_SET_CHILD_SUBREAPER, 0)
        self._close_pipe_fds(*pipes)


def channel():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _serve(control):
    """Returns only in a new process, which is set up as its request asks. Exits when `control` closes."""
    while True:
        data, received, *_ = socket.recv_fds(control, 2**20, 64)
        if not data:
            os._exit(0)
        if not (middle := os.fork()):
            break
        os.waitpid(middle, 0)
        for fd in received:
            os.close(fd)
    middle, request = os.getpid(), Request(**pickle.loads(data))
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.002)
    if request.new_session:
        os.setsid()
    with control:
        control.send(b"%d" % os.getpid())
    _renumber(received, request.descriptors)
    os.chdir(request.cwd)
    resource.setrlimit(resource.RLIMIT_NOFILE, request.open_files)
    return request


def _renumber(received, wanted):
    aside = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(wanted) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(aside, wanted, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def _be_fork_server(control):
    from batchwire_server.imports import lasting_imports

    with lasting_imports():
        for name in _IMPORTS:
            importlib.import_module(name)
    del sys.modules[TEMPLATE]  # It is to run as `__main__`.
    _prctl(_PR_SET_NAME, NAME.encode())
    early = read_early(os.environ)
    control.send(b".")
    request = _serve(control)
    # A command. It starts from cold, with one child already: a fork server of its own, for its templates.
    own, other = channel()
    if os.fork():
        own.set_inheritable(True)
        python, _, *arguments = request.arguments
        os.execve(python, [python, "-P", __file__, str(own.fileno()), repr(early), *arguments], request.environment)
    own.close()
    _be_template(_serve(other))


def _be_template(request):
    import numpy as np
    import torch

    _prctl(_PR_SET_NAME, os.path.basename(sys.executable).encode())
    os.environ.clear()
    os.environ.update(request.environment)
    importlib.invalidate_caches()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Even where the tests run in the background.
    # What differs between two fresh processes must differ here too, or a batch that rests on it would go unnoticed.
    np.random.seed()
    torch.default_generator.seed()
    _shifted_addresses = [bytes(size) for size in range(8, 512, 16) for _ in range(random.randrange(1000))]
    _run_module(*request.arguments[request.arguments.index(TEMPLATE) :])


def _be_command(control, early, module, *arguments):
    """Runs the module with a `Popen` that forks templates, unless their variables need a fresh process."""
    cold = subprocess.Popen

    class Popen(ForkedPopen):
        def __init__(self, command, **options):
            is_warm = TEMPLATE in command and repr(read_early(options["env"])) == early
            super().__init__(control if is_warm else None, command, **options)

        def _execute_child(self, *arguments):
            (ForkedPopen if self._control else cold)._execute_child(self, *arguments)

    control.set_inheritable(False)
    subprocess.Popen = Popen
    sys.path.insert(0, os.getcwd())  # As `-m` does.
    _run_module(module, *arguments)


def _run_module(name, *arguments):
    sys.argv[1:] = arguments
    runpy.run_module(name, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    (_be_command if sys.argv[2:] else _be_fork_server)(socket.socket(fileno=int(sys.argv[1])), *sys.argv[2:])
