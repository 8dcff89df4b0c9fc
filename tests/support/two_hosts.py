"""A program that puts a server and itself, the trainer, on two hosts, and drops all packets between them for a while.

It must start in a network namespace of its own, which becomes the server's. It prints what it saw, as JSON.
"""

import ctypes
import json
import logging
import subprocess
import threading
import time

from batchwire import RemoteLoader
from tests.support import ROOT, Server, assert_same

TIMEOUT = 1
_SERVER, _TRAINER = "192.0.2.1", "192.0.2.2"
_NOBODY = "02:00:00:00:00:01"  # A hardware address that neither end has.
_CLONE_NEWNET = 0x40000000


class Link:
    """A virtual cable from this process to the namespace of another."""

    def __init__(self, pid):
        subprocess.run(f"ip link add name wire type veth peer name wire netns {pid}".split(), check=True)
        self._ends = ([], _TRAINER, _SERVER), (["nsenter", f"--target={pid}", "--net"], _SERVER, _TRAINER)
        self._on_both("address add {own}/24 dev wire")
        self._on_both("link set wire up")

    def _on_both(self, command):
        for there, own, other in self._ends:
            subprocess.run([*there, "ip", *command.format(own=own, other=other).split()], check=True)

    def drop(self):
        """Packets still leave, and the other end discards them. So neither side's kernel reports anything."""
        self._on_both(f"neighbour replace {{other}} lladdr {_NOBODY} dev wire nud permanent")

    def mend(self):
        self._on_both("neighbour delete {other} dev wire")


class Outage(logging.Handler):
    """Mends the link once the loader has noticed, and has had time for a try that gets no answer."""

    def __init__(self, link):
        super().__init__()
        self.link, self.warnings, self.mended = link, [], None

    def emit(self, record):
        self.warnings.append(record.getMessage())
        threading.Timer(1.5 * TIMEOUT, self._mend).start()

    def _mend(self):
        if self.mended is None:
            self.mended = time.monotonic()
            self.link.mend()


def main():
    target = f"{ROOT}/tests/support/apps/chaos.py:large"
    with Server(target, "--host", "0.0.0.0", "--token", "key", "--workers", 1) as server:
        assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0
        outage = Outage(Link(server.process.pid))
        url, options = f"http://{_SERVER}:{server.port}", {"token": "key", "batch_size": 4, "shuffle": True}
        with RemoteLoader(url, "large", **options) as loader:
            clean, got = list(loader), []
        with RemoteLoader(url, "large", **options, timeout=TIMEOUT, retry_for=60, prefetch=2) as loader:
            for batch in loader:
                got.append(batch)
                if len(got) == 5:
                    # Only now: a busy machine may also pass the time-out, and there would be nothing to mend.
                    logging.getLogger("batchwire").addHandler(outage)
                    outage.link.drop()
                    dropped = time.monotonic()
    assert_same(got, clean)
    print(json.dumps({"batches": len(got), "seconds": outage.mended - dropped, "warnings": outage.warnings}))


if __name__ == "__main__":
    main()
