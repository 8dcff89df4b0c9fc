"""The cache folder as a whole: which entries are in use, and the bound on its size. Any process may import this.

A process holds a shared lock on each entry that it uses, and the kernel lets go of it however the process ends. An
entry is removed only under an exclusive lock. Its time of last change is that of its last use.
"""

import fcntl
import logging
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

TABLES, LENGTHS, FETCHED, SAMPLES = "tables", "lengths", "fetched", "samples"
MARKER = "batchwire-bytes"  # In each entry that is a folder. It holds the entry's size, and takes its locks.

_KEYED = r".*-[0-9a-f]{20}"
_OWN_FILES = {TABLES: rf"{_KEYED}\.(arrow|\d+\.partial)", LENGTHS: rf"{_KEYED}\.(bin|[0-9a-f]{{8}}\.partial)"}
_MB = 2**20
_LEFT_FREE = (0.05, 10 * 2**30)  # What samples leave of a disk: this share of it, or these bytes if that is less.

bounds: dict[Path, float | None] = {}  # This process's `cache_mb`, by cache folder.

_log = logging.getLogger("batchwire")


class _Entry(NamedTuple):
    used: int
    size: int
    path: Path
    guard: Path  # The file that its users lock.


def hold(file: IO[bytes]) -> bool:
    """Marks an entry as in use for as long as this file is open or mapped. `False` if it has just been removed."""
    with suppress(OSError):  # Where the disk has no locks, `remove` fails as well.
        fcntl.flock(file, fcntl.LOCK_SH)
    with suppress(OSError):  # The cache may be read-only.
        os.utime(file.fileno())
    return os.fstat(file.fileno()).st_nlink > 0


def remove(path: Path, guard: Path) -> bool:
    """Removes an entry unless it is in use. Says whether it is gone."""
    try:
        with guard.open("r+b") as file:  # NFS gives an exclusive lock only to a writer.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), guard.stat()):
                return False  # Another process has just made it anew.
            if guard.parent != path:
                path.unlink()
                return True
            # The marker goes last, so that what a killed process leaves of the folder is still known as ours.
            for child in path.iterdir():
                if child != guard:
                    shutil.rmtree(child) if child.is_dir() else child.unlink()
            guard.unlink()
            path.rmdir()
    except OSError:
        return not path.exists()
    return True


def trim(cache_dir: Path, most_mb: float | None) -> None:
    """Removes entries that are not in use, the least recently used first, until the rest fit."""
    if most_mb is None:
        return
    entries = sorted(_entries(cache_dir))
    size, freed = sum(entry.size for entry in entries), 0
    for entry in entries:
        if size - freed <= most_mb * _MB:
            break
        if remove(entry.path, entry.guard):
            freed += entry.size
        else:
            with suppress(OSError):
                os.utime(entry.guard)  # It is in use now, however long ago it was opened.
    if freed:
        _log.info("Removed %s MB from the cache in %s, to keep to --cache-mb.", f"{freed / _MB:,.1f}", cache_dir)
    if size - freed > most_mb * _MB:
        _log.warning(
            "The cache in %s holds %s MB that is in use or cannot be removed, which is more than --cache-mb %g. "
            "Raise it, or serve large files with --stream.",
            cache_dir,
            f"{(size - freed) / _MB:,.1f}",
            most_mb,
        )


def make_room(cache_dir: Path, wanted: int) -> tuple[int, str]:
    """The bytes that samples may take, once unused entries have gone to make that `wanted`, and what limits them."""
    entries, disk = sorted(_entries(cache_dir)), shutil.disk_usage(cache_dir)
    on_disk = disk.free - min(int(disk.total * _LEFT_FREE[0]), _LEFT_FREE[1])
    most_mb = bounds.get(cache_dir)
    in_bound = disk.total if most_mb is None else int(most_mb * _MB) - sum(entry.size for entry in entries)
    for entry in entries:
        # Only the bound is a reason to remove other things than samples.
        is_needed = in_bound < wanted or (on_disk < wanted and entry.path.parent.name == SAMPLES)
        if is_needed and remove(entry.path, entry.guard):
            in_bound, on_disk = in_bound + entry.size, on_disk + entry.size
            _log.info("Removed %s (%s MB) to make room for samples.", entry.path, f"{entry.size / _MB:,.1f}")
    if most_mb is not None and in_bound < on_disk:
        return in_bound, f"--cache-mb is {most_mb:g}"
    return on_disk, "the disk is nearly full"


def folders(cache_dir: Path, kind: str) -> list[Path]:
    return [path for path in _named(cache_dir / kind, _KEYED) if not path.is_symlink()]


def _entries(cache_dir: Path) -> Iterator[_Entry]:
    """Only what batchwire made, since the folder may be one that holds other things."""
    for kind, name in _OWN_FILES.items():
        for path in _named(cache_dir / kind, name):
            with suppress(OSError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    # A table's writer holds the entry's lock file.
                    lock = path.with_suffix("").with_suffix(".lock")
                    guard = lock if path.suffix == ".partial" and lock.exists() else path
                    yield _Entry(status.st_mtime_ns, status.st_size, path, guard)
    for path in (*folders(cache_dir, FETCHED), *folders(cache_dir, SAMPLES)):
        with suppress(OSError, ValueError):
            marker = path / MARKER
            yield _Entry(marker.stat().st_mtime_ns, int(marker.read_bytes() or 0), path, marker)


def _named(folder: Path, name: str) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if re.fullmatch(name, path.name, re.DOTALL)]
    except OSError:
        return []
