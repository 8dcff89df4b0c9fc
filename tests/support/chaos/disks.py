"""A disk for the server's cache that can be made full."""

import errno
import resource
import shlex
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.namespaces import unshared


class _Disk:
    def __init__(self, path):
        self.path = path

    def cached_bytes(self):
        return sum(path.stat().st_blocks * 512 for path in self.path.glob("samples/*/records"))


class SmallDisk(_Disk):
    """A tmpfs that a file of ballast fills."""

    @contextmanager
    def full(self, server):
        ballast = self.path / "ballast"
        try:
            with ballast.open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        try:
            yield
        finally:
            ballast.unlink()


class LimitedFiles(_Disk):
    """A plain folder. It is full in that the server's workers may make no file larger than the cache's is."""

    @contextmanager
    def full(self, server):
        def limit(size):
            with suppress(psutil.NoSuchProcess):
                for process in server.children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        limit(max(path.stat().st_size for path in self.path.glob("samples/*/records")))
        try:
            yield
        finally:
            limit(resource.RLIM_INFINITY)


@contextmanager
def cache_disk(folder):
    """The tmpfs lies in the mount namespace of a process that ends with this one, so none is ever left mounted."""
    folder.mkdir()
    mount = f"mount -t tmpfs -o size=96m tmpfs {shlex.quote(str(folder))}"
    if not (words := unshared("mount", mount)):
        yield LimitedFiles(folder)
        return
    with subprocess.Popen([*words, "sh", "-ec", f"{mount}; echo; read _"], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline()
        yield SmallDisk(Path(f"/proc/{holder.pid}/root{folder}"))
