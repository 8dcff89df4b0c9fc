"""A launcher of jobs on real ranks, forked from one process that has already paid for a framework's import."""

import faulthandler
import importlib
import os
import pickle
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

from batchwire_server.imports import lasting_imports
from tests.support import ROOT

EXAMPLES = ROOT / "docs/examples"
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "MASTER_ADDR": "127.0.0.1"}
_HANG_SECONDS = 150  # Then a rank shows its stacks and exits, before the test itself times out.
_kept = []  # A script's globals. Freeing a DDP model just after its process group is destroyed can hang in torch.


class JobFailed(Exception):
    """Its message is the output of all ranks."""


class Killed(JobFailed):
    pass


class Launcher:
    """A context manager. `module` is imported once, and holds the jobs."""

    def __init__(self, module):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env={**os.environ, **ENVIRONMENT},
            start_new_session=True,
        )

    def run(self, job, ranks, *arguments, **options):
        """What the job returned on each rank. With `ranks=None` it runs alone, with no launcher's variables."""
        with tempfile.TemporaryDirectory() as folder:
            pickle.dump((Path(folder), ranks, job, arguments, options), self._process.stdin)
            self._process.stdin.flush()
            status = pickle.load(self._process.stdout)
            self.output = Path(folder, "output").read_text(errors="replace")
            if status:
                raise (Killed if status == -signal.SIGKILL else JobFailed)(self.output)
            return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks or 1)]

    def example(self, name, ranks, *arguments):
        self.run(EXAMPLES / name, ranks, *arguments)
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process, suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def accuracy(output):
    return float(re.search(r"accuracy (\d\.\d{3})\b", output)[1])


def _serve(module):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Trainers call gc.collect(), which would walk all that is imported, and so copy it into each rank.
    with lasting_imports():
        jobs = importlib.import_module(module)
    with suppress(EOFError):
        while True:
            pickle.dump(_launch(jobs, *pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


def _launch(jobs, folder, ranks, job, arguments, options):
    """As torchrun does, ends all ranks when one fails, and gives that one's status."""
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        port = listener.getsockname()[1]
        store = _fork(folder, _keep_store, listener)
    running = {
        _fork(folder, _rank, jobs, folder, rank, ranks, port, job, arguments, options) for rank in range(ranks or 1)
    }
    statuses = []
    while running and not any(statuses):
        pid, status = os.wait()
        running.remove(pid)
        statuses.append(os.waitstatus_to_exitcode(status))
    for pid in (*running, store):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return -signal.SIGKILL if (folder / "killed").exists() else statuses[-1]


def _fork(folder, work, *arguments):
    if pid := os.fork():
        return pid
    status = 1
    try:
        output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        work(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _keep_store(listener):
    """The ranks' meeting point. Left to make its own socket, a TCPStore would listen on every interface."""
    from torch.distributed import TCPStore

    host, port = listener.getsockname()
    _store = TCPStore(host, port, None, True, timedelta(minutes=2), False, master_listen_fd=listener.fileno())
    signal.pause()


def _rank(jobs, folder, rank, ranks, port, job, arguments, options):
    os.chdir(folder)
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    warnings.filterwarnings("error", message=r"Epoch \d+ (has|was left)")
    if ranks is not None:
        own = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        agent = {"MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": True}
        os.environ.update({name: str(value) for name, value in (own | agent).items()})
    if isinstance(job, Path):
        sys.argv[1:], result = map(str, arguments), None
        _kept.append(runpy.run_path(str(job), run_name="__main__"))
    else:
        result = getattr(jobs, job)(*arguments, **options)
    (folder / str(rank)).write_bytes(pickle.dumps(result))


def die():
    """Called by a job. The mark tells this from the failures that it causes on other ranks."""
    Path("killed").touch()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _serve(sys.argv[1])
