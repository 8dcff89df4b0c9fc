"""One chaos run: its servers, its tracks of faults, and its report."""

import random
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from tests.support import ROOT, Server, running
from tests.support.chaos.bound import Bound
from tests.support.chaos.disks import cache_disk
from tests.support.chaos.faults import ACTORS, WORKERS, Chaos, schedule
from tests.support.chaos.trainers import JOBS, ON_RAY, TIMEOUT, Crew, Trainer, TrainerProcess
from tests.support.memory import MB, overhead
from tests.support.proxy import Proxy, http_answer

MEMORY_MB = 16  # Less than either trainer of huge batches would have read ahead.


@dataclass
class Report:
    trainers: list
    bounds: dict  # By server.
    faults: Counter = field(default_factory=Counter)
    logged: Counter = field(default_factory=Counter)
    cached_bytes: int = 0
    began: float = field(default_factory=time.monotonic)

    @property
    def differences(self):
        return [line for trainer in self.trainers for line in trainer.differences]

    @property
    def passed(self):
        return not self.differences and all(bound.held for bound in self.bounds.values())

    def progress(self, kind):
        compared, bound = sum(trainer.compared for trainer in self.trainers), self.bounds["main"]
        return (
            f"{self.faults.total():>5} {kind:<17}{time.monotonic() - self.began:>6.0f} s {compared:>9,} batches, "
            f"{len(self.differences)} differences, peaks {bound.metric / MB:.1f} and {bound.real / MB:.1f} MB"
        )

    def __str__(self):
        compared = Counter()
        for trainer in self.trainers:
            compared[f"batches compared: {trainer.job.dataset}, from {' and '.join(trainer.job.servers)}"] += (
                trainer.compared
            )
        counts = [
            *sorted(self.faults.items()),
            (f"faults in {time.monotonic() - self.began:.0f} s", self.faults.total()),
        ]
        counts += [*self.logged.items(), ("bytes in the cache", self.cached_bytes), *compared.items()]
        counts += [("batches compared", compared.total()), ("differences", len(self.differences))]
        lines = [f"{count:>10,}  {name}" for name, count in counts]
        lines += [
            f"Peak of {name}: {bound}{'' if bound.held else ': PAST THE BOUND'}" for name, bound in self.bounds.items()
        ]
        return "\n".join([*lines, *self.differences[:20]])


def _servers(folder, cache, with_ray):
    """The clean one has another number of workers, no cache and ample memory. Only connections to it are disturbed."""
    chance = random.Random(0)
    for number in range(12):
        lines = [" ".join(map(str, chance.choices(range(1, 999), k=chance.randint(5, 90)))) for _ in range(60)]
        (folder / f"shard-{number}").write_text("\n".join(lines))

    def server(jobs, *options, **env):
        targets = [f"{ROOT}/tests/support/apps/chaos.py:{name}" for name in sorted({job.dataset for job in jobs})]
        return Server(*targets, *options, env={"SHARDS": str(folder), **env})

    tight = "--memory-mb", MEMORY_MB
    main = "--workers", WORKERS, "--batch-timeout", TIMEOUT, "--cache-dir", cache
    servers = {
        "main": server(JOBS, *main, *tight, PACED="1", CACHED="1"),
        "clean": server(JOBS, "--workers", WORKERS - 1, "--cache-dir", folder / "clean"),
    }
    if with_ray:
        ray = "--ray", "local", "--workers", ACTORS, "--min-workers", ACTORS, "--cache-dir", folder / "ray"
        servers["ray"] = server([ON_RAY], *ray, *tight, PACED="1")
    return servers


def run(faults, seed, folder, with_ray=False, progress=lambda line: None):
    torch.set_num_threads(1)
    with ExitStack() as stack:
        process, disk = stack.enter_context(TrainerProcess()), stack.enter_context(cache_disk(folder / "cache"))
        servers, crew, trainers = _servers(folder, disk.path, with_ray), Crew(), []
        stack.enter_context(running(*servers.values()))
        for job in [*JOBS, *[ON_RAY] * with_ray]:
            proxies = [stack.enter_context(Proxy(servers[name].port)) for name in job.servers]
            trainers.append(Trainer(job, proxies, seed, crew))
        allowed = overhead(WORKERS, 2 * MB, 2 * len(trainers))
        bounds = {name: Bound(server, MEMORY_MB, allowed) for name, server in servers.items() if name != "clean"}
        report, chaos = Report(trainers, bounds), Chaos(servers, trainers, process, disk, crew)
        try:
            _start(crew, report, process, servers["clean"].url)
            chaos.advance(trainers)
            for trainer in trainers[::2]:  # These are behind a proxy that knows no route while the server restarts.
                trainer.proxies[-1].fallback = http_answer(404, "page not found")
            _inflict(schedule(faults, seed, trainers, with_ray), chaos, crew, report, progress)
            chaos.advance(trainers)
        except BaseException as error:
            crew.errors.append(error)
        crew.finish()
        for name, server in servers.items():
            chaos.count_logged(server)
            for error in crew.errors[:1]:
                error.add_note(f"The end of the log of the {name} server:\n{server.output[-5000:]}")
        crew.check()
        assert all(trainer.compared >= trainer.steps - 1 for trainer in trainers), "the comparison did not end"
        report.logged, report.cached_bytes = chaos.logged, disk.cached_bytes()
    return report


def _start(crew, report, process, clean_url):
    for bound in report.bounds.values():
        crew.start(bound.watch, crew.done)
    crew.start(process.follow, [trainer for trainer in report.trainers if trainer.job.apart], crew.done)
    for trainer in report.trainers:
        crew.start(trainer.compare, clean_url)
        if not trainer.job.apart:
            crew.start(trainer.train)


def _inflict(faults, chaos, crew, report, progress):
    """The server's track is the slowest, and the others keep step with it, so that they overlap it to the end."""
    tracks, begun, before = defaultdict(list), Counter(), 0
    for fault in faults:
        tracks[fault.track].append((fault, before))
        before += fault.track == "server"

    def follow(track):
        for fault, before in tracks[track]:
            while begun["server"] < before and not crew.errors:
                time.sleep(0.1)
            crew.check()
            begun[track] += 1
            chaos.inflict(fault)
            report.faults[fault.kind] += 1
            progress(report.progress(fault.kind))

    for thread in [crew.start(follow, track) for track in tracks]:
        thread.join()
    crew.check()
