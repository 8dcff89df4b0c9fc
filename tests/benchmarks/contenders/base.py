"""One way of getting batches, as it runs in its own process. Every contender is timed by this same loop."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module, metadata
from importlib.util import find_spec

import numpy as np

from tests.benchmarks.processes import cpu_seconds, family
from tests.benchmarks.results import CPUS, Skipped
from tests.benchmarks.workloads import workload

_WARM_SECONDS = 0.25  # After the first batches. Drains whatever was buffered, so only the steady rate counts.


def peer(module):
    if find_spec(module.partition(".")[0]) is None:
        raise Skipped(f"{module.partition('.')[0]} is not installed; make bench installs it")
    return import_module(module)


class Contender:
    package = None  # The distribution whose version is recorded.
    slow_start = False  # Its streams stay open between turns, idle once their few buffers are full.

    def __init__(self, name, workers):
        self.name, self.data, self.workers = name, workload(name), workers
        self.usual = min(workers, key=lambda count: abs(count - CPUS))  # At which its other settings are tried.
        self.owned = ExitStack()
        self._kept = {}

    def settings(self):
        """What the sweep tries, the likeliest first."""
        return [{}]

    def batches(self, **setting):
        """A generator of shuffled batches, epoch after epoch."""
        raise NotImplementedError

    def version(self):
        return {self.package: metadata.version(self.package)} if self.package else {}

    def check(self, setting):
        """On a new stream, since across the end of an epoch a sample may rightly come twice."""
        with closing(self.batches(**setting)) as stream:
            batches = [_copied(next(stream)) for _ in range(self.data.checked_batches)]
        self.data.verify(batches)

    def turn(self, setting, seconds, load=None):
        """`load` is what else the trainer does: ["sleep" or "python", seconds per step], or ["spin"]."""
        with self._stream(setting) as stream:
            first = max(1, setting.get("workers", 0))  # Once that many batches have come, every worker has started.
            if load != ["spin"]:
                return _timed(stream, first, seconds, _step(*load) if load else None, count_helpers=True)
            # The stream opens under the load, or it would begin with batches that were received at ease.
            with ThreadPoolExecutor(1) as pool:
                timing = pool.submit(_timed, stream, first, seconds, None, count_helpers=False)
                while not timing.done():
                    _run_python(0.01)
                return timing.result()

    @contextmanager
    def _stream(self, setting):
        if not self.slow_start:
            with closing(self.batches(**setting)) as stream:
                yield stream
            return
        if (key := repr(setting)) not in self._kept:
            self._kept[key] = self.owned.enter_context(closing(self.batches(**setting)))
        yield self._kept[key]

    def close(self):
        self.owned.close()


def _copied(batch):
    return tuple(np.asarray(field).copy() for field in (batch.values() if isinstance(batch, dict) else batch))


def _run_python(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def _step(kind, seconds):
    work = {"sleep": time.sleep, "python": _run_python}[kind]
    return lambda: work(seconds)


def _timed(stream, first, seconds, step, count_helpers):
    for _ in range(first):
        next(stream)
    helpers = family()[1:] if count_helpers else []
    _consume(stream, min(seconds, _WARM_SECONDS), step)
    helpers_cpu, own_cpu = cpu_seconds(helpers), time.process_time()
    count, elapsed, stepping = _consume(stream, seconds, step)
    own_cpu, helpers_cpu = time.process_time() - own_cpu, cpu_seconds(helpers) - helpers_cpu
    return {
        "rate": count / elapsed,
        "wait_share": 1 - stepping / elapsed,
        "trainer_cpu": own_cpu / count,
        "total_cpu": (own_cpu + helpers_cpu) / count,
    }


def _consume(stream, seconds, step):
    """It begins and ends on a batch's arrival, so a slow stream's rate is not rounded."""
    clock, count, stepping = time.perf_counter, 0, 0.0
    began = now = clock()
    while now < began + seconds:
        if step:
            step()
            stepping += clock() - now
        next(stream)
        count += 1
        now = clock()
    return count, now - began, stepping
