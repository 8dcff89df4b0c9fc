"""A Ray cluster of several nodes on loopback, and the process behind it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from batchwire_server.pool.ray.cluster import private_instance
from tests.support import ROOT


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


def _keep_cluster():
    """Takes one command a line, and ends the cluster when its input closes."""
    from ray.cluster_utils import Cluster

    # A dead node is noticed in about two seconds.
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 400, "health_check_failure_threshold": 4}
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": quick}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    nodes = {}
    try:
        for line in sys.stdin:
            match line.split():
                case ["add", cpus]:
                    node = cluster.add_node(num_cpus=int(cpus))
                    nodes[answer := node.node_id] = node
                case ["kill", answer]:
                    cluster.remove_node(nodes.pop(answer), allow_graceful=False)
                case _:
                    answer = cluster.address
            print("answer", answer, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _keep_cluster()
