"""Starting the servers of several versions side by side."""

from contextlib import ExitStack, contextmanager

from tests.support import http
from tests.support.release.versions import PAGE_MARK, TODAY


@contextmanager
def running(*servers):
    with ExitStack() as stack:
        for server in servers:
            stack.push(server.start(wait=False))
        yield [server.wait_until_ready() for server in servers]


def assert_runs(code, url, **options):
    """That a server's HTTP process and workers run this code. It must serve `served/origin.py`."""
    with http(url, **options) as client:
        assert (PAGE_MARK in client.get("/").text) == (code != TODAY)
    code.assert_holds(worker_files(url, **options))


def worker_files(url, **options):
    with http(url, **options) as client:
        return client.get("/v1/datasets/origin").json()["label_names"]
