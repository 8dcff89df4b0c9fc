"""Servers of the datasets in `apps.faulty`, and ways to watch them from outside."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from batchwire import RemoteLoader
from tests.support import Server, is_gone, wait_until

APPS = Path(__file__).parent / "apps/faulty.py"


class FaultyServer(Server):
    def __init__(self, folder, names, *options, env=()):
        targets = [f"{APPS}:{name}" for name in names.split()]
        super().__init__(*targets, *options, env={"FAULTS": str(folder), **dict(env)})
        self.folder = folder

    def loader(self, name, **options):
        return RemoteLoader(self.url, name, **options)

    def tally(self, name):
        with suppress(FileNotFoundError):
            return (self.folder / name).stat().st_size
        return 0

    def template(self):
        (template,) = [child for child in self.children() if not is_gone(child)]
        return template

    def workers(self):
        """Without the template's other children, which user code started."""
        noted = self.folder / "import-children"
        others = noted.read_text().split() if noted.exists() else []
        return [worker for worker in super().workers() if str(worker.pid) not in others]

    def wait_for_workers(self, count, without=()):
        """Until they take jobs. One that is killed sooner is a failed start, for which an empty pool refuses work."""

        def whole():
            workers = self.workers()
            is_new = len(workers) == count and not set(workers) & set(without)
            return is_new and self.state()["workers"] == count and self.workers() == workers and workers

        return wait_until(whole, 90, f"{count} workers")

    def children_noted(self, name):
        """Those that are still there of the processes that `faulty.start_children` started."""
        wait_until((self.folder / name).exists, what="user code to start its processes")
        found = []
        for pid in (self.folder / name).read_text().split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found


def wait_until_gone(processes, seconds=15):
    wait_until(lambda: all(map(is_gone, processes)), seconds, f"the end of {processes}")


def open_files(process):
    """What each of a process's descriptors points to, by its path under /proc."""
    found = {}
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found[path] = os.readlink(path)
    return found


def nameless_files(process):
    """The bytes of memory in each nameless file that a process holds, by inode."""
    sizes = {}
    for path, target in open_files(process).items():
        with suppress(FileNotFoundError):
            if target.startswith("/memfd:"):
                status = path.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sizes


def shared_bytes(process):
    return sum(nameless_files(process).values())


def take_until_error(loader, kind):
    """The batches of one loop that must end in an error of this kind, and that error's message."""
    batches = []
    try:
        batches.extend(iter(loader))
    except kind as error:
        return batches, str(error)
    raise AssertionError(f"the loop ended after {len(batches)} batches with no {kind.__name__}")


def indices_of(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def warnings_logged(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "batchwire"]


def settled(measure, seconds=0.5):
    """The measure's value once it has stopped changing."""
    seen = [None, time.monotonic()]

    def still():
        if (value := measure()) != seen[0]:
            seen[:] = value, time.monotonic()
        return time.monotonic() - seen[1] > seconds

    wait_until(still, what="the work to stop")
    return seen[0]
