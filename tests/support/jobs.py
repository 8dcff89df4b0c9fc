"""A server of `apps.jobs`, and trainers in forked processes."""

import multiprocessing
import os
import time
from contextlib import contextmanager

from batchwire import RemoteLoader
from tests.support import Server

QUICK = ("--session-timeout", 2)  # Trainers then report twice a second, and are lost after two.


def serve_jobs(names, *arguments):
    return Server(*[f"tests.support.apps.jobs:{name}" for name in names.split()], "--workers", 2, *arguments)


@contextmanager
def forked(work, *arguments, **variables):
    def run():
        os.environ.update({name: str(value) for name, value in variables.items()})
        work(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def train(url, dataset, seconds, options):
    """Without end, at so many seconds a step."""
    loader = RemoteLoader(url, dataset, **options)
    while True:
        for _ in loader:
            time.sleep(seconds)
