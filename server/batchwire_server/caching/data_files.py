"""The files that a dataset may read out of Python's sight, as `cv2.imread` and HDF5 do, and a digest of their stamps.

They are those that it names, those below the folders that it names, and those that it holds open.
"""

import fcntl
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from batchwire_server.caching.store import file_stamp
from batchwire_server.caching.watch import Watch

_MOST_FILES = (200_000, 20)  # Below one folder: so many, or so many for each sample.
_MANY_TEXTS = 1000  # Among more, only one that looks like a path or is a name in the working folder is looked for.
_LIKE_A_PATH = re.compile(r"[^\n]*(/[^\n]*|\.\w{1,8})")
_NEVER_DATA = re.compile(r"\.(py[ci]?|so(\.\d+)*|log|out|err|lock|pid|tmp)$|(/lock\.mdb|-shm)$")
# A folder may hold such files for other purposes, and Python's own `open` is what reads them.
_SELDOM_DATA = re.compile(r"\.(txt|jsonl?|ya?ml|toml|md|ipynb|sh|ckpt)$|\.tfevents\.")
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/usr/lib", "/usr/share/", "/lib/", "/lib64/", "/etc/", f"{sys.prefix}/lib")


class DataFiles(NamedTuple):
    """What was found."""

    digest: str
    stamped: int
    folders: list[str]
    too_large: list[str]  # Folders that were not looked through.


def data_files(
    texts: Collection[str], held: Collection[str], loads: Sequence[tuple[Watch, Watch]], size: int, cache_dir: Path
) -> DataFiles:
    """`held` are the files that it has open, and `loads` the first and the second of a few samples."""
    once = (path for first, second in loads for path, stamp in first.read.items() if stamp and path not in second.read)
    kept_open = set(map(_absolute, once))
    written = {_pattern(_absolute(path)) for pair in loads for watch in pair for path in watch.written}
    own = os.path.join(os.path.realpath(cache_dir), "")
    named, folders = _named(texts)
    shared = {*kept_open, *held}
    found, too_large = {*named, *shared}, []
    also = {_suffix(path) for path in kept_open}
    for folder in folders:
        if (below := _below(folder, own, max(_MOST_FILES[0], _MOST_FILES[1] * size))) is None:
            too_large.append(folder)
        found.update(
            path
            for path in below or ()
            if not _SELDOM_DATA.search(path) or _suffix(path) in also or os.path.basename(path) in texts
        )
    paths = [path for path in found if not (_NEVER_DATA.search(path) or path.startswith(own))]
    paths = [path for path in paths if _pattern(path) not in written] if written else paths
    # Where Python opens just so many files of a kind for each sample as account for all, the records have their stamps.
    # With fewer files than that, samples share them, and the count cannot show that none is read in C.
    opened = Counter(_suffix(os.fsdecode(path)) for _, second in loads for path, stamp in second.files if stamp)
    counts = Counter(map(_suffix, paths))
    covered = {kind for kind in opened.keys() - also if counts[kind] * len(loads) == opened[kind] * size}
    digest, paths = xxh3_128(), sorted(path for path in paths if path in shared or _suffix(path) not in covered)
    for path in paths:
        digest.update(b"%b\0%b\0" % (os.fsencode(path), file_stamp(path)))
    return DataFiles(digest.hexdigest(), len(paths), folders, too_large)


def _absolute(path: str | bytes) -> str:
    return os.path.abspath(os.fsdecode(path))


def _suffix(path: str) -> str:
    name = path[path.rfind("/") + 1 :]
    return name[name.rfind(".") :].lower() if "." in name else ""


def _pattern(path: str) -> str:
    """A dataset that writes `loads-12.txt` may also have written `loads-345.txt`."""
    return re.sub(r"\d+(?=[^/]*$)", "0", path)


def _named(texts: Collection[str]) -> tuple[list[str], list[str]]:
    """The files and the outermost folders among some texts, each folder with a slash at its end."""
    files, folders, listings = [], set(), dict[str, dict[str, bool]]()
    here = {*_listing("."), ".", ".."}
    for text in filter(None, texts):
        if "\0" in text or not (len(texts) <= _MANY_TEXTS or text in here or _LIKE_A_PATH.fullmatch(text)):
            continue
        # A format such as "frames/{}.png" or "frames/*.png" stands for its folder, and so does an f-string's start.
        start = re.split(r"[{%*]", text, maxsplit=1)[0] if not text[0].isalnum() or "/" in text else text
        for one in dict.fromkeys((text, start)):
            parent, name = os.path.split(path := os.path.abspath(os.path.expanduser(one))) if one else ("", "")
            if parent not in listings:
                listings[parent] = _listing(parent)
            if (is_folder := listings[parent].get(name)) is not None:
                folders.add(path) if is_folder else files.append(path)
                break
            if one == start and "/" in one and one.endswith(("_", "-")) and listings[parent]:
                folders.add(parent)
    outermost: list[str] = []
    for folder in sorted(f"{folder}/" for folder in folders - {"/"}):
        if not (outermost and folder.startswith(outermost[-1])) and not folder.startswith(_OF_THE_SYSTEM):
            outermost.append(folder)
    return files, outermost


def _listing(folder: str) -> dict[str, bool]:
    """Whether each name is a folder's. One listing is far quicker than a `stat` for each name."""
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        return {entry.name: entry.is_dir() for entry in entries if entry.is_dir() or entry.is_file()}
    return {}


def _below(folder: str, cache_dir: str, most: int) -> list[str] | None:
    files, pending, seen = [], [folder], set()
    while pending:
        real = os.path.join(os.path.realpath(folder := pending.pop()), "")
        if real in seen or real.startswith(cache_dir) or "pyvenv.cfg" in (listing := _listing(folder)):
            continue
        seen.add(real)
        for name, is_folder in sorted(listing.items()):
            if not name.startswith("."):
                pending.append(f"{folder}{name}/") if is_folder else files.append(folder + name)
        if len(files) + len(seen) > most:
            return None
    return files


def open_files() -> set[str]:
    """Those that this process has open for reading, or has mapped. Only Linux tells."""
    paths = {*_open_paths()} - {os.path.realpath(sys.executable)}
    return {path for path in paths if not path.startswith(_OF_THE_SYSTEM) and os.path.isfile(path)}


def _open_paths() -> Iterator[str]:
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                if descriptor > 2 and flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_APPEND:
                    yield os.readlink(f"/proc/self/fd/{descriptor}")
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            yield "".join(line.split(maxsplit=5)[5:])
