"""A server of `apps.frameworks` that tells which samples it loaded."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support import Server

_NAMES = ("points", "other", "held_out", "two", "listed", "tuples", "batched", "streamed", "streamed_held_out")
_OWN = [f"tests.support.apps.frameworks:{name}" for name in (*_NAMES, "seeded")]
_RESIZED = '[datasets.resized]\nsource = "tests.support.apps.frameworks:resized"\nparams = ["size"]\n'


@dataclass
class Served:
    url: str
    _log: Path

    def loads(self):
        """The (epoch, index) of each sample of `points` that was loaded since the last call."""
        lines = self._log.read_text().splitlines()
        self._log.write_text("")
        return {tuple(map(int, line.split())) for line in lines if not line.startswith("None")}


@contextmanager
def serve_with(demo, folder):
    """The test data, and `train` and `test` from the module or file `demo`."""
    log = folder / "loads"
    log.touch()
    (resized := folder / "resized.toml").write_text(_RESIZED)
    with Server(*_OWN, resized, f"{demo}:train", f"{demo}:test", "--workers", 1, env={"LOADS": str(log)}) as server:
        yield Served(server.url, log)
