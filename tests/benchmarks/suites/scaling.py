"""Growing past one machine: Ray workers, replicas, and jobs that share their batches."""

import statistics
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

from batchwire import RemoteLoader
from tests.benchmarks.processes import cpu_seconds, family, settle
from tests.benchmarks.results import Result, Skipped, require, spread
from tests.benchmarks.servers import serving, target
from tests.benchmarks.workloads import workload
from tests.support import http, wait_until

_BATCH = 16  # With the dataset's sleep, 80 ms a batch: two cores can then feed any of these pools.
_START_SECONDS = 180
_JOBS = 4
_PARTS = 20  # A short job takes one of this many ranks' part of an epoch.


def _sleepy_rate(url, seconds, seed):
    """Batches a second, from one arrival to another. Every batch is checked against its indices."""
    with RemoteLoader(url, "sleepy", batch_size=_BATCH, shuffle=True, seed=seed, retry_for=0) as loader:
        arrivals = []
        for step, batch in enumerate(loader):
            require(loader.last.step == step and batch.tolist() == loader.last.indices, f"Step {step} is wrong.")
            now = time.perf_counter()
            if not step:
                warm = now + seconds / 4
            elif now >= warm:
                arrivals.append(now)
                if now > arrivals[0] + seconds:
                    return (len(arrivals) - 1) / (now - arrivals[0])


def _scaling(title, unit, rates):
    result = Result(title, [unit, "batches/s", "share of linear"], figures={"rates": rates})
    for count, values in rates.items():
        share = statistics.median(values) / (count * statistics.median(rates[1]))
        result.rows.append([str(count), spread(values), f"{share:.0%}"])
    result.target(f"share of linear, from 1 to {count} {unit}", share, "at least", 0.85, "{:.0%}")
    return result


def _wait_for_workers(server, count):
    """A server is ready as soon as one is."""
    with http(server.url) as client:
        wait_until(lambda: client.get("/v1/server").json()["workers"] == count, _START_SECONDS, f"{count} workers")
    settle(family(server.process.pid))


def ray(options):
    """One instance at a time, since idle ones would fill the cores. Sleeping does not drift, so none alternate."""
    if find_spec("ray") is None:
        raise Skipped("ray is not installed; make bench installs it")
    rates = {}
    for count in (1, 2) if options.quick else (1, 2, 4, 8):
        command = [*target("sleepy"), "--ray", "local", "--workers", count, "--min-workers", count]
        with serving(command) as (server,):
            _wait_for_workers(server, count)
            rates[count] = [
                _sleepy_rate(server.url, 2 * options.seconds, seed) for seed in range(min(options.rounds, 3))
            ]
    return _scaling("Ray workers, on a dataset that sleeps for each sample", "Ray workers", rates)


def replicas(options):
    rates = {1: [], 2: [], 3: []}
    with serving(*[[*target("sleepy"), "--workers", 2]] * len(rates)) as servers:
        for seed in range(min(options.rounds, 3)):
            for count, values in rates.items():
                values.append(_sleepy_rate([server.url for server in servers[:count]], 3 * options.seconds, seed))
    return _scaling("Replicas of two workers, on a dataset that sleeps for each sample", "replicas", rates)


def _job(url, seed, world_size):
    """A digest of each batch of one epoch."""
    with RemoteLoader(url, "jpeg", seed=seed, rank=0, world_size=world_size, retry_for=0) as loader:
        return [[zlib.crc32(field.numpy()) for field in batch] for batch in loader]


def sharing(options):
    workload("jpeg")
    cpu = {1: [], _JOBS: []}
    with serving([*target("jpeg"), "--share-mb", 1024]) as (server,), ThreadPoolExecutor(_JOBS) as pool:
        http, *workers = processes = family(server.process.pid)
        _job(server.url, 0, _PARTS)  # New workers' first batches cost more, which would flatter the ratio.
        settle(processes)
        for number in range(min(options.rounds, 3)):
            for count, values in cpu.items():
                seed = 10 * number + count  # New each time, so that no run finds an earlier one's batches.
                before = cpu_seconds(workers), cpu_seconds([http])
                jobs = [pool.submit(_job, server.url, seed, _PARTS if options.quick else 1) for _ in range(count)]
                require(all(job.result() == jobs[0].result() for job in jobs), "The jobs got different batches.")
                settle(processes)
                values.append({"workers": cpu_seconds(workers) - before[0], "http": cpu_seconds([http]) - before[1]})
    columns = ["jobs", "workers' CPU, s", "HTTP process's CPU, s"]
    result = Result("Identical jobs on one epoch of `jpeg`", columns, figures={"cpu_seconds": cpu})
    for count, values in cpu.items():
        result.rows.append([str(count), *(spread([value[part] for value in values]) for part in ("workers", "http"))])
    one, four = (statistics.median(value["workers"] for value in values) for values in cpu.values())
    result.target("the workers' CPU for four jobs, against one", four / one, "at most", 1.3)
    return result
