"""The user's Python files: where a target's are, and their text at one moment."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from batchwire_server.config.targets import Target
from batchwire_server.sources.options import SourceOptions, split_python_target

Files = dict[str, bytes]  # By absolute path.


def code_root(target: Target, cwd: Path) -> Path | None:
    """`None` for data, and for a module that is installed."""
    if not isinstance(target, SourceOptions) or not (python := split_python_target(target.source)):
        return None
    if python[0].endswith(".py"):
        return Path(os.path.abspath(cwd / python[0])).parent
    top = cwd / python[0].partition(".")[0]
    return cwd if top.is_dir() or top.with_suffix(".py").is_file() else None


def code_files(targets: Iterable[Target], most: int | None = None) -> list[str]:
    """The Python files in and below the folder of each target, and at `most` so many of each."""
    roots = dict.fromkeys(filter(None, (code_root(target, Path.cwd()) for target in targets)))
    return [str(file) for root in roots for file in islice(_python_files(root), most)]


def read_files(paths: Iterable[str]) -> Files:
    """Without those that cannot be read."""
    files = {}
    for path in paths:
        with suppress(OSError):
            files[path] = Path(path).read_bytes()
    return files


def _python_files(folder: Path, is_root: bool = True) -> Iterator[Path]:
    """A folder with no Python file in it is not entered, which keeps data and virtual environments out."""
    with suppress(OSError), os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
        files = [Path(entry) for entry in entries if entry.name.endswith(".py") and entry.is_file()]
        yield from files
        if files or is_root or folder.name == "src":
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from _python_files(Path(entry), is_root=False)
