"""Trainers that need a fresh process, run through `Child`."""

import multiprocessing
import time
from contextlib import ExitStack
from itertools import count

import psutil

from batchwire import RemoteLoader
from tests.benchmarks.processes import family, memory_mb, settle
from tests.benchmarks.results import require

_START_SECONDS = 120


def _endless(loader):
    while True:
        yield from loader


def _train(url, seed, counts, place):
    with RemoteLoader(url, "pad_file", batch_size=32, shuffle=True, seed=seed, retry_for=0) as loader:
        for _ in _endless(loader):
            counts[place] += 1


class Crowd:
    """Trainers fork from here, so they share one import of torch."""

    def __init__(self):
        self._seeds = count()

    def run(self, url, count, seconds):
        """Each trainer's batches a second, over one stretch of time in which all are running."""
        context = multiprocessing.get_context("fork")
        counts = context.RawArray("q", count)
        trainers = [context.Process(target=_train, args=(url, next(self._seeds), counts, at)) for at in range(count)]
        with ExitStack() as stack:
            for trainer in trainers:
                trainer.start()
                stack.callback(trainer.join)
            for trainer in trainers:
                stack.callback(trainer.kill)
            deadline = time.monotonic() + _START_SECONDS
            while not all(counts):
                require(all(one.is_alive() for one in trainers), "A trainer failed before its first batch.")
                require(time.monotonic() < deadline, "A trainer got no batch.")
                time.sleep(0.05)
            time.sleep(seconds / 4)
            began, before = time.perf_counter(), counts[:]
            time.sleep(seconds)
            elapsed, after = time.perf_counter() - began, counts[:]
            require(all(one.is_alive() for one in trainers), "A trainer failed.")
        return [(end - start) / elapsed for start, end in zip(before, after, strict=True)]

    def close(self):
        pass


class LongRun:
    """Two loaders that stay open from the first run to the last."""

    def __init__(self):
        self._owned = ExitStack()

    def open(self, url, pid):
        loaders = [RemoteLoader(url, "pad_file", batch_size=32, shuffle=True), RemoteLoader(url, "large")]
        self._streams = [_endless(self._owned.enter_context(loader)) for loader in loaders]
        self._pid = pid

    def run(self, seconds):
        batches = 0
        for stream in self._streams:
            end = time.monotonic() + seconds / len(self._streams)
            while time.monotonic() < end:
                next(stream)
                batches += 1
        settle(server := family(self._pid))  # Every look then finds the read-ahead full.
        return {"batches": batches, "server": memory_mb(server), "trainer": memory_mb([psutil.Process()])}

    def close(self):
        self._owned.close()
