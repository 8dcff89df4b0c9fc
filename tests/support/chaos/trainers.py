"""The trainers of the chaos run. As a program, it is the process that gets stopped, and prints what it reads."""

import hashlib
import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing
from typing import NamedTuple

import torch

from batchwire import RemoteLoader
from tests.support import ROOT, tensor_bytes

TIMEOUT = 2  # Seconds, after which a worker counts as hung and a connection as lost.
PATIENCE = 180  # Seconds for a fault to land, or to be got over.


class Job(NamedTuple):
    dataset: str
    options: dict
    step_seconds: float  # The training step.
    reach: int  # A connection breaks within this many bytes: a few frames.
    servers: tuple = ("main",)
    apart: bool = False  # It runs in the process that gets stopped.


def _ranks(dataset, options, *rest, **more):
    return [Job(dataset, {**options, "rank": rank, "world_size": 2}, *rest, **more) for rank in (0, 1)]


# Small batches share jobs and travel through sockets. Large ones, of 480 KB, go through slots, and are slow enough that
# the workers are often in the middle of one. Huge ones, of 2 MB, overfill the sockets and the server's memory.
# Epochs that fit the sockets or the replicas' window are short, since a cut may have to wait for the next.
JOBS = [
    *_ranks("small", {"batch_size": 16}, 0.07, 5000),
    Job("large", {"batch_size": 4}, 0.07, 1_000_000),
    *_ranks("lanes", {"batch_size": 16, "shuffle": None}, 0.07, 5000),
    *_ranks("rows", {"batch_size": 8}, 0.07, 9000),
    Job("cached", {"batch_size": 4, "shuffle": False}, 0.08, 500_000),
    Job("large", {"batch_size": 3, "sampler": range(48), "shuffle": None}, 0.12, 1_000_000, ("clean", "main")),
    Job("rows", {"batch_size": 16}, 0.08, 9000, ("main", "clean")),
    *_ranks("huge", {"batch_size": 1}, 0.4, 3_000_000, apart=True),
]
ON_RAY = Job("large", {"batch_size": 2}, 0.1, 500_000, ("ray",))


def records(urls, job, seed, **options):
    """For each batch of epoch after epoch, a line with its place and a digest of all its bytes."""
    with RemoteLoader(urls, job.dataset, seed=seed, **{"shuffle": True, **job.options}, **options) as loader:
        while True:
            for batch in loader:
                digest = hashlib.sha256()
                for name, tensor in batch.items():
                    tensor = torch.as_tensor(tensor)
                    digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
                    digest.update(tensor_bytes(tensor))
                last = loader.last
                yield f"epoch {last.epoch}, step {last.step}, samples {last.indices}: {digest.hexdigest()}"


def train(urls, job, seed, note, done):
    with closing(records(urls, job, seed, timeout=TIMEOUT, retry_for=PATIENCE, prefetch=2)) as lines:
        for line in lines:
            note(line)
            if done.wait(job.step_seconds):
                return


class Trainer:
    """One job's progress behind its proxies, and the comparison of its batches with those of the clean server."""

    def __init__(self, job, proxies, seed, crew):
        self.job, self.proxies, self.urls, self.seed = job, proxies, [proxy.url for proxy in proxies], seed
        self.steps = self.compared = 0
        self.differences = []
        self.troubles = []  # The faults that are holding up this trainer alone.
        self._crew, self._unchecked = crew, queue.SimpleQueue()

    def __repr__(self):
        return f"{self.job.dataset} {self.job.options} on {' and '.join(self.job.servers)}"

    def note(self, line):
        self._unchecked.put(line)
        self.steps += 1

    def train(self):
        train(self.urls, self.job, self.seed, self.note, self._crew.done)

    def compare(self, clean_url):
        with closing(records(clean_url, self.job, self.seed, retry_for=0, prefetch=2)) as clean:
            while not (self._crew.done.is_set() and self._unchecked.empty()):
                time.sleep(0.25)  # In runs, which costs less than waking for each.
                for _ in range(self._unchecked.qsize()):
                    if (got := self._unchecked.get()) != (due := next(clean)):
                        self.differences.append(f"{self}: got {got}, and not {due}")
                    self.compared += 1


class Crew:
    """Threads that end together, and whose first error ends the run."""

    def __init__(self):
        self.done, self.errors, self._threads = threading.Event(), [], []

    def start(self, work, *arguments):
        def guarded():
            try:
                work(*arguments)
            except BaseException as error:
                self.errors.append(error)

        self._threads = [
            *filter(threading.Thread.is_alive, self._threads),
            threading.Thread(target=guarded, daemon=True),
        ]
        self._threads[-1].start()
        return self._threads[-1]

    def check(self):
        if self.errors:
            raise self.errors[0]

    def finish(self):
        self.done.set()
        deadline = time.monotonic() + (5 if self.errors else PATIENCE)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))


class TrainerProcess(subprocess.Popen):
    """A real process of trainers. It starts at once, so that it imports torch while the servers do."""

    def __init__(self):
        super().__init__([sys.executable, "-m", __name__], cwd=ROOT, text=True, stdin=-1, stdout=-1)

    def follow(self, trainers, done):
        print(json.dumps([(one.urls, one.job, one.seed) for one in trainers]), file=self.stdin, flush=True)
        for line in self.stdout:
            if done.is_set():
                return
            number, record = json.loads(line)
            trainers[number].note(record)
        assert done.is_set(), "the trainers' process ended"

    def __exit__(self, *details):
        self.kill()
        return super().__exit__(*details)


def _work(number, urls, job, seed):
    try:
        train(
            urls,
            Job(*job),
            seed,
            lambda line: os.write(1, f"{json.dumps([number, line])}\n".encode()),
            threading.Event(),
        )
    finally:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for number, task in enumerate(json.loads(sys.stdin.readline() or "[]")):
        threading.Thread(target=_work, args=(number, *task), daemon=True).start()
    sys.stdin.read()  # Until the run has gone, however it ended.
    os._exit(0)
