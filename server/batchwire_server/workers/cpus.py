"""How many CPUs this process may use. In a container, `os.cpu_count()` is the host's."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min([allowed, *cgroup_quotas(root)])))


def cgroup_quotas(root: Path) -> list[float]:
    """The quotas, in CPUs, of this process's control group and of those above it."""
    quotas = []
    groups = {"/"}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups.add(group)
    for mount in ("", "cpu", "cpu,cpuacct"):
        for group in groups:
            for level in (Path(group), *Path(group).parents):
                folder = root / "sys/fs/cgroup" / mount / level.relative_to("/")
                for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                    with suppress(OSError, ValueError):  # No such file, or "max".
                        quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                        if quota > 0:
                            quotas.append(quota / period)
    return quotas
