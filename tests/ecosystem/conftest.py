from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import Server

_OWN = [f"tests.support.apps.frameworks:{name}" for name in ("points", "other", "held_out", "two", "listed", "tuples")]


@dataclass
class Served:
    url: str
    _log: Path

    def loads(self):
        """The (epoch, index) of each sample of `points` that was loaded since the last call."""
        lines = self._log.read_text().splitlines()
        self._log.write_text("")
        return {tuple(map(int, line.split())) for line in lines if not line.startswith("None")}


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """The test data, and the demo's `train` and `test` unless the module names others as `DEMO`."""
    demo = getattr(request.module, "DEMO", "batchwire_server.pipeline.demo")
    log = tmp_path_factory.mktemp("served") / "loads"
    log.touch()
    with Server(*_OWN, f"{demo}:train", f"{demo}:test", "--workers", 1, env={"LOADS": str(log)}) as server:
        yield Served(server.url, log)
