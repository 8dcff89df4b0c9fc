"""The watch on loads, which must tell one that hangs from one that is slow."""

import asyncio
import itertools
import os
import subprocess
import sys

import pytest

from batchwire_server.config.server import ServerSettings
from batchwire_server.faults import LoadHung
from batchwire_server.ipc.worker_file import Activity, activity_of, new_worker_file
from batchwire_server.pool import loading
from batchwire_server.pool.loading import LoadWatch
from tests.support import wait_until
from tests.support.scripted_pool import in_a_loop


def watch_after(seconds, **settings):
    watch = LoadWatch(ServerSettings(**settings))
    watch.seconds = seconds
    return watch


def inspector(cpu_seconds):
    """Of a load that has used this much more at each look."""
    looks = itertools.count(1)

    async def inspect():
        return Activity(next(looks) * cpu_seconds, 0, "in connect")

    return inspect


@pytest.fixture(autouse=True)
def short_floor(monkeypatch):
    monkeypatch.setattr(loading, "_QUIET_SECONDS", 0.05)


def test_the_limits_follow_the_load_before():
    assert LoadWatch(ServerSettings(load_timeout=5)).limits() is None
    assert watch_after(2).limits() == (6, 300)
    assert watch_after(600).limits() == (1800, 6000)
    assert LoadWatch(ServerSettings(), like=watch_after(2)).limits() == (300, 3600)
    assert watch_after(600, load_timeout=5).limits() == (5, 5)


@in_a_loop
async def test_a_load_that_does_no_work_has_hung_and_the_next_try_gets_longer():
    watch, load = watch_after(0), asyncio.Future()
    with pytest.raises(LoadHung, match=r"(?s)did no work.*load_timeout.*in connect"):
        await watch.bound(load, inspector(0))
    assert load.cancelled()
    assert watch.limits() == pytest.approx((0.075, 450))


@in_a_loop
async def test_a_load_that_works_may_take_many_times_as_long_as_the_one_before():
    watch = watch_after(0)
    assert await watch.bound(asyncio.sleep(0.3, "loaded"), inspector(10)) == "loaded"
    assert watch.seconds > 0.25


@in_a_loop
async def test_a_load_that_spins_ends_too():
    with pytest.raises(LoadHung, match=r"took over 0\.2 seconds"):
        await watch_after(0, batch_timeout=0.2).bound(asyncio.Future(), inspector(10))


LOAD = """
import faulthandler, signal, subprocess, sys
faulthandler.register(signal.SIGUSR2, int(sys.argv[1]))
def convert():
    print(flush=True)
    sys.stdin.readline()
    work = "import sys, time\\nwhile time.process_time() < 0.1: pass\\nsys.stdin.read()"
    subprocess.run([sys.executable, "-c", work])
convert()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_real_process_shows_its_stack_and_the_work_of_its_children_and_goes_on():
    file, pipes = new_worker_file(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", LOAD, str(file)], pass_fds=[file], **pipes) as process:
        process.stdout.readline()
        waiting = activity_of(process.pid, file)
        assert "in convert" in waiting.stack
        assert not activity_of(process.pid, file).shows_work(waiting, 5)
        process.stdin.write(b"\n")
        wait_until(lambda: activity_of(process.pid, file).cpu_seconds > waiting.cpu_seconds + 0.08)
    os.close(file)
    assert process.returncode == 0
