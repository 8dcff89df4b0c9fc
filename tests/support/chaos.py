"""The chaos run: trainers read through a seeded series of faults, and every batch is compared with a clean run's.

    python -m tests.support.chaos --faults 200 --seed 1

The seed fixes the faults, their order and their byte offsets. Which batch each one meets depends on timing.
"""

import argparse
import hashlib
import logging
import random
import re
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import psutil
import torch

from batchwire import RemoteLoader
from tests.support import tensor_bytes, wait_until
from tests.support.faults import FaultyServer, wait_until_gone
from tests.support.proxy import Proxy

WEIGHTS = {"kill worker": 5, "stop worker": 3, "kill template": 1, "kill server": 2, "cut": 3, "reset": 3, "stall": 3}
DATASETS = "chaos_small chaos_large chaos_lanes chaos_packed"
WORKERS = 3
TIMEOUT = 2  # Seconds, after which a worker counts as hung and a connection as lost.
PATIENCE = 180  # Seconds for a fault to land, or to be got over.


@dataclass(frozen=True)
class Job:
    dataset: str
    options: dict
    step_seconds: float  # The training step.
    reach: int  # A connection breaks within this many bytes: a few frames.


# Small batches share jobs and travel through sockets. Large ones, of 480 KB, go through slots, and are slow enough
# that the workers are always in the middle of one.
JOBS = [
    Job("chaos_small", {"batch_size": 8, "rank": 0, "world_size": 2}, 0.01, 5000),
    Job("chaos_small", {"batch_size": 8, "rank": 1, "world_size": 2}, 0.01, 5000),
    Job("chaos_large", {"batch_size": 4}, 0, 1_000_000),
    *(
        Job("chaos_lanes", {"batch_size": 8, "rank": rank, "world_size": 2, "shuffle": None}, 0.02, 5000)
        for rank in (0, 1)
    ),
    *(Job("chaos_packed", {"batch_size": 4, "rank": rank, "world_size": 2}, 0.02, 9000) for rank in (0, 1)),
]


def records(url, job, seed, **options):
    """For each batch of epoch after epoch: its place, and a digest of all its bytes."""
    with RemoteLoader(url, job.dataset, seed=seed, **{"shuffle": True, **job.options}, **options) as loader:
        while True:
            for batch in loader:
                digest = hashlib.blake2b()
                for name, tensor in batch.items():
                    tensor = torch.as_tensor(tensor)
                    digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + tensor_bytes(tensor))
                yield loader.last.epoch, loader.last.step, loader.last.indices, digest.digest()


class Trainer(threading.Thread):
    def __init__(self, proxy, job, seed):
        super().__init__(daemon=True)
        self.proxy, self.job, self.seed = proxy, job, seed
        self.seen, self.error, self.done = [], None, threading.Event()

    def run(self):
        try:
            for record in records(self.proxy.url, self.job, self.seed, timeout=TIMEOUT, retry_for=PATIENCE, prefetch=2):
                self.seen.append(record)
                if self.done.wait(self.job.step_seconds):
                    return
        except BaseException as error:
            self.error = error

    def finish(self):
        self.done.set()
        self.join(PATIENCE)


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    redone: int = 0  # Workers that were lost in the middle of a job.
    compared: Counter = field(default_factory=Counter)
    differences: int = 0

    def __str__(self):
        lines = [f"{count:>8,}  {kind}" for kind, count in sorted(self.faults.items())]
        lines.append(f"{self.redone:>8,}  workers lost in the middle of a job")
        lines += [f"{count:>8,}  batches of {name} compared" for name, count in self.compared.items()]
        return "\n".join([*lines, f"{self.differences:>8,}  differences"])


def schedule(count, chance):
    """Every kind once, and the rest by weight."""
    kinds = [*WEIGHTS, *chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=max(0, count - len(WEIGHTS)))]
    chance.shuffle(kinds)
    return kinds[:count]


class Chaos:
    def __init__(self, server, trainers, chance):
        self.server, self.trainers, self.chance = server, trainers, chance
        self.redone = 0

    def inflict(self, kind):
        """Returns once the fault has landed."""
        server, chance = self.server, self.chance
        time.sleep(chance.uniform(0, 0.05))
        if kind in ("kill worker", "stop worker"):
            # A worker of the pool, or a lane.
            worker = chance.choice(self.wait(lambda: len(found := server.workers()) >= WORKERS and found, "workers"))
            with suppress(psutil.NoSuchProcess):
                worker.send_signal(signal.SIGKILL if kind == "kill worker" else signal.SIGSTOP)
            self.wait(lambda: not worker.is_running(), "the server to reap the worker")
        elif kind in ("kill template", "kill server"):
            _, template, *workers = server.family()
            template.kill() if kind == "kill template" else server.kill()
            wait_until_gone([template, *workers])
            if kind == "kill server":
                self.count_redone()
                server.start()
        else:
            trainer = chance.choice(self.trainers)
            fault = trainer.proxy.arm(kind, chance.randrange(trainer.job.reach))
            self.wait(lambda: fault.happened, "the connection to break")

    def recover(self):
        """Three faults in a row on one batch would rightly be an error, so each trainer first moves on a little."""
        goals = {trainer: len(trainer.seen) + 5 for trainer in self.trainers}
        self.wait(lambda: all(len(trainer.seen) >= goal for trainer, goal in goals.items()), "the trainers to go on")

    def wait(self, condition, what):
        def met():
            for trainer in self.trainers:
                if trainer.error is not None:
                    raise trainer.error
            return condition()

        return wait_until(met, PATIENCE, what)

    def count_redone(self):
        self.redone += len(re.findall(r"Replacing a worker \(process \d+, on ", self.server.output))


def run(faults, seed, folder, progress=lambda *_: None):
    report, chance = Report(), random.Random(seed)
    options = ("--workers", WORKERS, "--batch-timeout", TIMEOUT)
    with ExitStack() as stack:
        server = stack.enter_context(FaultyServer(folder, DATASETS, *options, env={"PACED": "1"}))
        trainers = [Trainer(stack.enter_context(Proxy(server.port)), job, seed) for job in JOBS]
        for trainer in trainers:
            trainer.start()
            stack.callback(trainer.finish)
        chaos = Chaos(server, trainers, chance)
        chaos.recover()
        for number, kind in enumerate(schedule(faults, chance), 1):
            progress(number, kind)
            chaos.inflict(kind)
            chaos.recover()
            report.faults[kind] += 1
        chaos.count_redone()
        report.redone = chaos.redone
    with FaultyServer(folder, DATASETS, "--workers", WORKERS - 1) as server:
        for trainer in trainers:
            clean = list(islice(records(server.url, trainer.job, seed, retry_for=0), len(trainer.seen)))
            report.compared[trainer.job.dataset] += len(clean)
            report.differences += sum(one != other for one, other in zip(trainer.seen, clean, strict=True))
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.basicConfig(format="        %(message)s")
    with tempfile.TemporaryDirectory() as name:
        outcome = run(arguments.faults, arguments.seed, Path(name), lambda *told: print(*told, flush=True))
    print(outcome)
    raise SystemExit(bool(outcome.differences))
