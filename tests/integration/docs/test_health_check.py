"""The image's health check, against the server that compose.yaml starts."""

import os
import subprocess
import sys

from tests.support import Server, free_port, wait_until
from tests.support.docker import DOCKER, services


def test_the_health_check_follows_the_default_server():
    def healthy(port):
        command = [sys.executable, DOCKER / "healthcheck.py"]
        return not subprocess.run(command, env={**os.environ, "BATCHWIRE_PORT": str(port)}).returncode

    assert not healthy(free_port())
    targets = services(DOCKER / "compose.yaml")["server"]["command"].split()
    with Server(*targets, "--workers", 1, "--token", "secret") as server:
        assert wait_until(lambda: healthy(server.port))
