"""Servers of each kind over one app, and a Ray cluster of several nodes on loopback."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from batchwire import RemoteLoader
from batchwire_server.pool.ray.cluster import private_instance
from tests.support import ROOT, Server, assert_same

APP = Path(__file__).parent / "apps/scaling.py"
NAMES = ("tokens", "slow", "sized", "dirty", "broken", "fatal", "pictures")


def server(*flags, names=NAMES, **env):
    return Server(*(f"{APP}:{name}" for name in names), *flags, env=env)


@contextmanager
def running(*servers):
    """Starts them side by side."""
    with ExitStack() as stack:
        for one in servers:
            stack.push(one.start(wait=False))
        for one in servers:
            one.wait_until_ready()
        yield servers


def epoch(url, dataset, during=None, **settings):
    """Every batch with what `loader.last` says of it. `during` maps a step to what happens after it."""
    seen = []
    with RemoteLoader(url, dataset, **settings) as loader:
        for step, batch in enumerate(loader):
            seen.append((batch, loader.last))
            (during or {}).get(step, lambda: None)()
    return seen


def assert_same_epoch(got, expected):
    assert len(expected) > 1
    assert_same(got, expected)


class RayCluster:
    """A head with no CPUs, and nodes that come and go. It lives in a process of its own."""

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory()
        own = private_instance(Path(self._home.name))
        self.env = {name: value for name, value in own.items() if name.startswith("RAY_")}
        # A head that was not started by ray.init reports that statistics are off, unless it has nowhere to.
        env = {**os.environ, **own, "RAY_USAGE_STATS_REPORT_URL": "nowhere:"}
        command = [sys.executable, "-m", "tests.support.ray_cluster"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, cwd=ROOT, env=env, text=True, **pipes)
        try:
            self.address = self._ask("address")
        except BaseException:
            self.__exit__()
            raise
        return self

    def add_node(self, cpus):
        return self._ask(f"add {cpus}")

    def kill_node(self, node):
        self._ask(f"kill {node}")

    def _ask(self, command):
        print(command, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("answer "):
                return line.split()[1]
        raise AssertionError("the Ray cluster ended")

    def __exit__(self, *_):
        with self._home, self._process:
            self._process.stdin.close()
            self._process.wait(60)
