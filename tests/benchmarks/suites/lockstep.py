"""Hundreds of ranks in lock step beside a second job, on far less memory than a batch for each."""

import multiprocessing
import os
import time
from contextlib import ExitStack, suppress
from functools import cache

import numpy as np
import psutil

from batchwire import RemoteLoader
from tests.benchmarks.child import Child
from tests.benchmarks.results import Result, Skipped, number, require
from tests.benchmarks.servers import serving
from tests.support import get_json
from tests.support.memory import MB, overhead, watched

_SAMPLE_BYTES, _SAMPLE_SECONDS = 3 * 224 * 224, 0.001
_BATCH, _SECOND_BATCH = 64, 16
_PROCESSES, _WORKERS, _MEMORY_MB = 4, 4, 128
_STAGGER_SECONDS = 3  # Between the processes' starts, so that the first ranks stall with batches half sent.
_STEP_SECONDS = 120


@cache
def _noise():
    return np.random.default_rng(0).integers(0, 256, _SAMPLE_BYTES + 2**20, np.uint8)


def _sample(index):
    start = index % 2**20
    return _noise()[start : start + _SAMPLE_BYTES]


class Pictures:
    """Its samples sleep, so that the workers are what the jobs compete for, however few cores there are."""

    def __len__(self):
        return 10**8

    def __getitem__(self, index):
        time.sleep(_SAMPLE_SECONDS)
        return _sample(index).copy()


def _check(batch, number):
    """Every byte of the epoch's batch of this number."""
    rows = batch.numpy()
    same = (row.tobytes() == _sample(at).tobytes() for at, row in enumerate(rows, number * len(rows)))
    require(all(same), "Wrong bytes.")


def _ranks(url, ranks, world_size, barrier, steps):
    os.nice(10)  # Real ranks are on other machines, and take no core from the server or the second job.
    time.sleep(_STAGGER_SECONDS * ranks.start / len(ranks))
    with ExitStack() as stack:
        options = {"batch_size": _BATCH, "world_size": world_size, "prefetch": 1, "retry_for": 0}
        loops = [iter(stack.enter_context(RemoteLoader(url, "pictures", rank=rank, **options))) for rank in ranks]
        for step in range(10**6):
            for rank, loop in zip(ranks, loops, strict=True):
                _check(next(loop), step * world_size + rank)
            if barrier.wait() == 0:
                steps.value += 1


def _second(url, count):
    with RemoteLoader(url, "pictures", batch_size=_SECOND_BATCH, retry_for=0) as loader:
        for step, batch in enumerate(loader):
            _check(batch, step)
            count.value += 1


class Jobs:
    """Both jobs' processes fork from here, so they share one import of torch."""

    def __init__(self):
        self._context, self._processes = multiprocessing.get_context("fork"), []
        self._count, self._steps = self._context.RawValue("q"), self._context.RawValue("q")

    def alone(self, url, seconds):
        """The second job's batches a second. It goes on running."""
        self._start(_second, url, self._count)
        self._until(lambda: self._count.value > 20)
        began, before = time.perf_counter(), self._count.value
        time.sleep(seconds)
        return (self._count.value - before) / (time.perf_counter() - began)

    def beside(self, url, ranks, steps):
        """For each step of the ranks: its seconds, and the second job's batches a second."""
        barrier, each, found = self._context.Barrier(_PROCESSES), ranks // _PROCESSES, []
        for first in range(0, ranks, each):
            self._start(_ranks, url, range(first, first + each), ranks, barrier, self._steps)
        for step in range(steps):
            began, before = time.perf_counter(), self._count.value
            self._until(lambda step=step: self._steps.value > step)
            seconds = time.perf_counter() - began
            found.append([seconds, (self._count.value - before) / seconds])
        return found

    def _start(self, work, *arguments):
        self._processes.append(process := self._context.Process(target=work, args=arguments))
        process.start()

    def _until(self, condition):
        deadline = time.monotonic() + _STEP_SECONDS
        while not condition():
            if not all(process.is_alive() for process in self._processes):
                raise SystemExit("A trainer failed.")  # The parent then shows its traceback.
            require(time.monotonic() < deadline, f"No step in {_STEP_SECONDS} s.")
            time.sleep(0.02)

    def close(self):
        for process in self._processes:
            with suppress(ProcessLookupError):
                process.kill()
            process.join()


def lockstep(options):
    ranks, steps, batch_bytes = *((32, 2) if options.quick else (512, 5)), _BATCH * _SAMPLE_BYTES
    if psutil.virtual_memory().available < (needed := 3 * ranks * batch_bytes):
        raise Skipped(f"its {ranks} trainers need {needed / 2**30:.0f} GiB of free memory")
    command = [f"pictures={__name__}:Pictures", "--workers", _WORKERS, "--memory-mb", _MEMORY_MB]
    with Child("suites.lockstep:Jobs") as jobs, serving(command) as (server,), watched(server, 0.05) as peak:
        alone = jobs.call("alone", url=server.url, seconds=5 * options.seconds)
        beside = jobs.call("beside", url=server.url, ranks=ranks, steps=steps)
        taken_back = get_json(server.url, "/v1/server")["taken_back"]
    result = Result(
        f"{ranks} ranks in lock step with batches of {batch_bytes / 1e6:.1f} MB, and `memory_mb={_MEMORY_MB}`",
        ["step", "seconds", "the second job's batches/s", "share of its rate alone"],
        [[str(step), number(took), number(rate), f"{rate / alone:.0%}"] for step, (took, rate) in enumerate(beside)],
        {"alone": alone, "beside": beside, "peak": vars(peak), "taken_back": taken_back},
    )
    allowed = _MEMORY_MB + overhead(_WORKERS, batch_bytes, ranks) / MB
    kept = sum(took * rate for took, rate in beside) / sum(took for took, _ in beside) / alone
    result.target("the second job's speed, against its own alone", kept, "at least", 0.4, "{:.0%}")
    result.target("the same, in the ranks' worst step", min(rate for _, rate in beside) / alone, form="{:.0%}")
    result.target("peak buffered bytes", peak.metric / MB, "at most", _MEMORY_MB, "{:.0f} MB")
    result.target("peak real memory, above the idle server's", peak.real / MB, "at most", allowed, "{:.0f} MB")
    result.target("results made twice, for each batch of the ranks", taken_back / (ranks * steps), form="{:.2f}")
    return result
