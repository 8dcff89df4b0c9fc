"""The helpers that most tests use: real servers, the real data's folder, and exact comparison of batches.

Every server of a module in `apps` imports this one too, so pytest, httpx and `warm` are imported where they are used.
"""

import dataclasses
import os
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

ROOT = Path(__file__).parents[2]


def real_data(name):
    """A path in the folder of public data. Skips the test where that is absent."""
    import pytest

    path = ROOT / os.environ.get("BATCHWIRE_TEST_DATA", "../shared/data") / name
    if not path.exists():
        pytest.skip(f"{name} is not under BATCHWIRE_TEST_DATA")
    return path.resolve()


def free_port():
    """A port that refuses connections until a server listens on it. On Linux no other test is given it meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform == "linux":  # Elsewhere nobody may listen beside it.
            holder.detach()
        return port


def wait_until(condition, seconds=30, what="the condition"):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


def reader_threads():
    """Every thread but those that report, which stay while a loader is open."""
    return {thread for thread in threading.enumerate() if thread.name != "batchwire-reporter"}


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def python_path(*folders):
    """The environment that puts these folders first, and keeps any that the tests were given."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))}


def batchwire_command(*arguments):
    return [sys.executable, "-m", "batchwire_server.cli", *map(str, arguments)]


class Server:
    """`batchwire serve ARGUMENTS` on a loopback port, as a context manager. A restart keeps the port.

    Its templates are forked with torch imported, as `warm` describes. With `cold` it starts exactly as a user's does.
    """

    def __init__(self, *arguments, env=None, cwd=ROOT, cold=False):
        self.arguments, self.env, self.cwd, self.cold = arguments, env or {}, cwd, cold
        self.port = 0
        self.process = None
        self._log = None

    def start(self, wait=True):
        from tests.support import warm

        if self._log is not None:
            self._log.close()
        self._log = tempfile.NamedTemporaryFile("ab", prefix="batchwire-log-")  # noqa: SIM115
        command = batchwire_command("serve", "--port", self.port, *self.arguments)
        self.process = (subprocess.Popen if self.cold else warm.popen)(
            command, stdout=self._log, stderr=subprocess.STDOUT, cwd=self.cwd, env={**os.environ, **self.env}
        )
        return self.wait_until_ready() if wait else self

    def wait_until_ready(self):
        found = wait_until(self._announcement, 120, "the server to be ready")
        self.url, self.port = f"{found[1]}://127.0.0.1:{found[2]}", int(found[2])
        return self

    def _announcement(self):
        assert self.process.poll() is None, f"the server exited:\n{self.output}"
        return re.search(r"[Ss]erving .*?(https?)://[^\s\"]+:(\d+)", self.output)

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def state(self):
        return get_json(self.url, "/v1/server")

    def children(self, recursive=False):
        from tests.support import warm

        return warm.children(self.process.pid, recursive)

    def family(self):
        """The HTTP process, then the template and the workers."""
        return [psutil.Process(self.process.pid), *self.children(recursive=True)]

    def workers(self):
        found = []
        with suppress(psutil.NoSuchProcess):
            for template in self.children():
                found += [worker for worker in template.children() if not is_gone(worker)]
        return found

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(15)
        finally:
            self.kill()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        with self._log:
            self.stop()


@contextmanager
def running(*servers):
    """Starts servers side by side."""
    with ExitStack() as stack:
        for one in servers:
            stack.push(one.start(wait=False))
        for one in servers:
            one.wait_until_ready()
        yield servers


def http(url, **options):
    """An httpx client for a test's own server."""
    import httpx

    # Left to itself, each client spends 40 ms on loading the public authorities, which signed no test's server.
    no_authorities = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.Client(base_url=url, **{"trust_env": False, "timeout": 60, "verify": no_authorities, **options})


def get_json(url, path, **options):
    """The answer to one GET, which must succeed."""
    with http(url, **options) as client:
        return client.get(path).raise_for_status().json()


def assert_same(got, expected, path="batch"):
    """Equal in structure, types, dtypes, shapes and bytes. Stand-ins count as the class whose name they have."""
    assert type(got).__name__ == type(expected).__name__, path
    if isinstance(expected, torch.Tensor):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), path
        assert tensor_bytes(got) == tensor_bytes(expected), path
    elif isinstance(expected, np.ndarray):
        assert (got.dtype.name, got.shape) == (expected.dtype.name, expected.shape), path
        np.testing.assert_array_equal(got, expected, err_msg=path)
    elif isinstance(expected, Mapping):
        assert list(got) == list(expected), path
        for key in expected:
            assert_same(got[key], expected[key], f"{path}[{key!r}]")
    elif dataclasses.is_dataclass(expected):
        names = [field.name for field in dataclasses.fields(expected)]
        assert [field.name for field in dataclasses.fields(got)] == names, path
        for name in names:
            assert_same(getattr(got, name), getattr(expected, name), f"{path}.{name}")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), path
        assert getattr(got, "_fields", None) == getattr(expected, "_fields", None), path
        for place, (one, other) in enumerate(zip(got, expected, strict=True)):
            assert_same(one, other, f"{path}[{place}]")
    else:
        assert got == expected or (got != got and expected != expected), path


def tensor_bytes(tensor):
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    return plain.view(torch.uint8).numpy().tobytes() if plain.numel() else b""
