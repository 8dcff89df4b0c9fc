import json
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.namespaces import unshared
from tests.support.two_hosts import TIMEOUT


def test_dropping_all_packets_for_longer_than_the_timeout_changes_no_batch():
    if not (words := unshared("net", "nsenter --version; ip link add name one type veth peer name two")):
        pytest.skip("needs network namespaces, veth and iproute2")
    command = [*words, sys.executable, "-m", "tests.support.two_hosts"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["batches"], seen["seconds"] > 2 * TIMEOUT) == (101, True)
    assert f"nothing came for {TIMEOUT} seconds" in seen["warnings"][0]
