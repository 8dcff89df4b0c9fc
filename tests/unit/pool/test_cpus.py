"""The default number of workers follows the CPU quota and the affinity, not the size of the host."""

import os

import pytest

from batchwire_server.cpus import usable_cpus


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


CASES = {
    "v2 in a container": ("0::/", {"cpu.max": "150000 100000"}, 2),
    "v2 with no limit": ("0::/", {"cpu.max": "max 100000"}, 64),
    "v2 under one CPU": ("0::/", {"cpu.max": "10000 100000"}, 1),
    "v2 with another period": ("0::/", {"cpu.max": "150000 50000"}, 3),
    "v2 above the affinity": ("0::/", {"cpu.max": "20000000 100000"}, 64),
    "v2 limited by a parent": ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
    "v2 with a sibling's limit": ("0::/ours", {"theirs/cpu.max": "100000 100000"}, 64),
    "v1 in a container": ("4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc", v1("cpu,cpuacct", 150_000), 2),
    "v1 on the host": ("4:cpu:/slurm/job:7", v1("cpu/slurm/job:7", 400_000), 4),
    "v1 in the other order": ("4:cpuacct,cpu:/job", v1("cpuacct,cpu/job", 400_000), 4),
    "v1 with no limit": ("4:cpu:/", v1("cpu", -1), 64),
    "v1 with another controller's group": ("4:cpu:/\n3:cpuset:/batch\n0::/batch", v1("cpu/batch", 100_000), 64),
    "no control groups": (None, {}, 64),
    "unreadable files": ("nonsense\n0::/", {"cpu.max": "100000 0", **v1("cpu", "")}, 64),
}


@pytest.mark.parametrize(("groups", "files", "expected"), CASES.values(), ids=CASES)
def test_the_quota_on_a_host_of_64(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in ({**contents, "proc/self/cgroup": groups} if groups else contents).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cpus(tmp_path) == expected


def test_the_affinity(tmp_path):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cpus(tmp_path) == 1
    finally:
        os.sched_setaffinity(0, allowed)
