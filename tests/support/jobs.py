"""A server of `apps.jobs`, and trainers in forked processes or on a thread."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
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


@contextmanager
def looping(loader):
    """Takes batches as fast as they come, on a thread, so that what a test does meanwhile is no training step."""
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        loop = pool.submit(any, (is_over.is_set() for _ in loader))
        try:
            yield
        finally:
            is_over.set()
        loop.result()


def train(url, dataset, seconds, options):
    """Without end, at so many seconds a step."""
    loader = RemoteLoader(url, dataset, **options)
    while True:
        for _ in loader:
            time.sleep(seconds)
