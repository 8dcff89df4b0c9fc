"""The tests' own shortcut: a forked template must be one that user code cannot tell from a fresh one."""

import json
import os
import sys

import pytest

from tests.support import Server, running

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or bool(os.environ.get("BATCHWIRE_TEST_COLD")), reason="every start is cold"
)

APP = """
import json, os, resource, signal, sys
import psutil, torch

alike = {
    "modules": sorted(sys.modules),
    "path": sys.path,
    "main": sys.modules["__main__"].__spec__.name,
    "variables": dict(os.environ),
    "folder": os.getcwd(),
    "descriptors": psutil.Process().num_fds(),
    "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
    "signals": [str(signal.getsignal(number)) for number in signal.valid_signals()],
    "leads a session": os.getsid(0) == os.getpid(),
    "threads": torch.get_num_threads(),
    "hash": hash("word"),
}
is_forked = any(word.endswith("forks.py") for word in psutil.Process().cmdline())
print("seen:", json.dumps([alike, id(torch.Tensor), os.getppid(), is_forked]))
train = range(3)
"""


def test_user_code_sees_what_it_would_after_a_cold_start(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    kinds = [False, False, True]
    servers = [Server("app.py:train", "--workers", 1, env={"OWN": "1"}, cwd=tmp_path, cold=cold) for cold in kinds]
    with running(*servers):
        seen = [json.loads(server.output.partition("seen:")[2].splitlines()[0]) for server in servers]
        assert [len(server.family()) for server in servers] == [3] * 3
    alike, addresses, parents, is_forked = zip(*seen, strict=True)
    assert is_forked == (True, True, False)
    assert alike[0] == alike[2]
    assert parents == tuple(server.process.pid for server in servers)
    assert addresses[0] != addresses[1]  # Or a fingerprint that holds an address would pass for stable.
