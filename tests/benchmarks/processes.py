"""The CPU time and memory of a process's family, and its end."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]

_LOOK_SECONDS = 0.1
_QUIET_SHARE = 0.15  # Of one core. An idle Ray instance stays below it.


def scratch():
    """This run's temporary folder, in any of its processes."""
    return Path(os.environ["BENCH_SCRATCH"])


def family(pid=None):
    """The process, then all that descend from it."""
    with suppress(psutil.NoSuchProcess):
        own = psutil.Process(pid)
        return [own, *own.children(recursive=True)]
    return []


def cpu_seconds(processes):
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def memory_mb(processes):
    """The proportional set size, which counts a shared page once. Where there is none, the resident size."""
    sizes = [process.memory_full_info() for process in processes]
    return sum(getattr(size, "pss", size.rss) for size in sizes) / 1e6


def peak_memory_mb(processes, work):
    """What `work` returns, and the most memory that the processes had meanwhile, looked at ten times a second."""
    done = threading.Event()

    def watch():
        peak = memory_mb(processes)
        while not done.wait(_LOOK_SECONDS):
            peak = max(peak, memory_mb(processes))
        return max(peak, memory_mb(processes))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            value = work()
        finally:
            done.set()
    return value, watching.result()


def settle(processes, seconds=5):
    """Waits for read-ahead to run out, so that it cannot slow whatever is timed next."""
    deadline, after = time.monotonic() + seconds, cpu_seconds(processes)
    while time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
        before, after = after, cpu_seconds(processes)
        if after - before < _QUIET_SHARE * _LOOK_SECONDS:
            return


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
