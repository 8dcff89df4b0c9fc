"""The targets' Python files, as they are copied to Ray's nodes. Data does not travel.

A node that has the very same files under the same paths uses its own, so that paths relative to `__file__` work.
"""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from batchwire_server.config.targets import Pickled, Target
from batchwire_server.sources.options import SourceOptions, split_python_target


@dataclass(frozen=True)
class CodeBundle:
    """The targets, and the list of the files that were copied with them."""

    targets: Mapping[str, Target]
    cwd: Path
    roots: dict[Path, list[Path]]  # The files below each folder. The copy of the nth folder is named n.

    def install(self, copies: Path) -> dict[str, Target]:
        """Makes the code importable in this process, and returns the targets as it must load them."""
        places = {}
        for number, (root, files) in enumerate(self.roots.items()):
            copy = copies / str(number)
            places[root] = root if all(_same(root / file, copy / file) for file in files) else copy
        with suppress(OSError):
            os.chdir(self.cwd)
        sys.path[:0] = map(str, places.values())
        return {name: _moved(target, self.cwd, places) for name, target in self.targets.items()}


def pack(targets: Mapping[str, Target], copies: Path) -> CodeBundle:
    """Copies the code into a folder for Ray to distribute."""
    cwd = Path.cwd()
    roots: dict[Path, list[Path]] = {}
    for target in targets.values():
        if (root := _root(target, cwd)) is not None and root not in roots:
            files = root.iterdir() if isinstance(target, Pickled) else _python_files(root)
            roots[root] = [file.relative_to(root) for file in files]
    for number, (root, names) in enumerate(roots.items()):
        for name in names:
            (copy := copies / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, copy)
    (copies / "README").write_text("Code for batchwire's workers.\n")  # Ray refuses an empty folder.
    return CodeBundle(targets, cwd, roots)


def _root(target: Target, cwd: Path) -> Path | None:
    """`None` for data, and for a module that is installed and must be so on every node."""
    if isinstance(target, Pickled):
        return Path(target.path).parent
    if not isinstance(target, SourceOptions) or not (python := split_python_target(target.source)):
        return None
    if python[0].endswith(".py"):
        return (cwd / python[0]).parent
    top = cwd / python[0].partition(".")[0]
    return cwd if top.is_dir() or top.with_suffix(".py").is_file() else None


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


def _same(one: Path, other: Path) -> bool:
    try:
        return one.read_bytes() == other.read_bytes()
    except OSError:
        return False


def _moved(target: Target, cwd: Path, places: Mapping[Path, Path]) -> Target:
    if isinstance(target, Pickled):
        path = Path(target.path)
        return replace(target, path=str(places[path.parent] / path.name))
    python = split_python_target(target.source) if isinstance(target, SourceOptions) else None
    if python and python[0].endswith(".py"):
        path = cwd / python[0]
        return target.model_copy(update={"source": f"{places[path.parent] / path.name}:{python[1]}"})
    return target
