"""Servers of `apps.scaling`, and whole epochs from them to compare."""

from pathlib import Path

from batchwire import RemoteLoader
from tests.support import Server, assert_same

APP = Path(__file__).parent / "apps/scaling.py"
NAMES = ("tokens", "slow", "sized", "dirty", "broken", "fatal", "pictures")


def server(*flags, names=NAMES, **env):
    return Server(*(f"{APP}:{name}" for name in names), *flags, env=env)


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
