"""The count of CPUs that this process may use. In a container, `os.cpu_count()` is the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_V1_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_V2_FILES = ("cpu.max",)


def usable_cpus(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min([allowed, *cgroup_quotas(root)])))


def cgroup_quotas(root: Path) -> list[float]:
    """The quotas, in CPUs, of this process's control group and of those above it."""
    quotas = []
    for mount, group, names in _groups(root):
        # A container has its own group at the top of the mount, whatever the group is called.
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / mount / str(level).lstrip("/")
            with suppress(OSError, ValueError):  # No such file, or "max".
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0 and period > 0:
                    quotas.append(quota / period)
    return quotas


def _groups(root: Path) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Each place where a quota may be: the mount, this process's group in it, and the files to read."""
    lines = ["0::/", "1:cpu:/"]
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines if line.count(":") >= 2):
        if not controllers:
            yield "", group, _V2_FILES
        elif "cpu" in controllers.split(","):
            for mount in {controllers, "cpu", "cpu,cpuacct"}:
                yield mount, group, _V1_FILES
