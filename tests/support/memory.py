"""A server's real memory, measured from outside, beside what its metric says."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil

from tests.support import http
from tests.support.faults import shared_bytes

MB = 2**20


def real_bytes(server):
    """The HTTP process's anonymous memory, and the pages of its slots, whoever has written them."""
    process = psutil.Process(server.process.pid)
    info = process.memory_info()
    return info.rss - info.shared + shared_bytes(process)


def overhead(workers, batch_bytes, streams):
    """What docs/deployment.md allows beside `memory_mb` and the idle process, without TLS."""
    return 32 * MB + 2 * workers * batch_bytes + streams * (256 + 128) * 1024  # The 128 KB are its indices.


@contextmanager
def watched(server, seconds=0.02):
    """The peaks of the metric, and of real memory above its level at the start."""
    peak, stop, start = SimpleNamespace(metric=0, real=0, looks=0), threading.Event(), real_bytes(server)

    def watch():
        with http(server.url) as client:
            while not stop.wait(seconds):
                peak.metric = max(peak.metric, client.get("/v1/server").json()["buffered_bytes"])
                peak.real, peak.looks = max(peak.real, real_bytes(server) - start), peak.looks + 1

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        stop.set()
        thread.join()
