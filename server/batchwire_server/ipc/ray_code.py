"""The targets' Python files, as they reach Ray's nodes. Data does not travel.

A node that has files under the same paths imports the server's text under those, so that paths relative to `__file__`
work. Any other writes them into a folder of its own.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from batchwire_server.config.targets import Pickled, Target
from batchwire_server.ipc.code import Files, code_root
from batchwire_server.ipc.loading import LoadSpec
from batchwire_server.sources.options import SourceOptions, split_python_target


def copy_pickles(targets: Iterable[Target], copies: Path) -> None:
    """Into a folder for Ray to distribute."""
    for target in targets:
        if isinstance(target, Pickled):
            shutil.copy(target.path, copies)
    (copies / "README").write_text("Files for batchwire's workers.\n")  # Ray refuses an empty folder.


class NodeCode:
    """One load's code on this node. `cwd` and `roots` are the server's, and Ray has distributed `copies`."""

    def __init__(self, spec: LoadSpec, cwd: Path, roots: Iterable[Path], copies: Path) -> None:
        self._cwd, self._copies = cwd, copies
        self._places = {root: _place(root, spec.code, copies) for root in roots}
        with suppress(OSError):
            os.chdir(cwd)
        sys.path[:0] = map(str, self._places.values())
        self.spec = replace(spec, targets={name: self._moved(target) for name, target in spec.targets.items()})

    def as_on_server(self, files: Files) -> Files:
        for root, place in self._places.items():
            files = {_under(path, place, root): text for path, text in files.items()}
        return files

    def _moved(self, target: Target) -> Target:
        if isinstance(target, Pickled):
            path = Path(target.path)
            return target if path.exists() else replace(target, path=str(self._copies / path.name))
        python = split_python_target(target.source) if isinstance(target, SourceOptions) else None
        if python and python[0].endswith(".py") and (root := code_root(target, self._cwd)):
            return target.model_copy(update={"source": f"{self._places[root] / Path(python[0]).name}:{python[1]}"})
        return target


def _place(root: Path, code: Files, copies: Path) -> Path:
    files = {
        Path(path).relative_to(root): text for path, text in sorted(code.items()) if Path(path).is_relative_to(root)
    }
    if all((root / name).is_file() for name in files):
        return root
    place = copies / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    for name, text in files.items():
        (path := place / name).parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")  # Other actors on this node write the same.
        partial.write_bytes(text)
        partial.replace(path)
    return place


def _under(path: str, old: Path, new: Path) -> str:
    return str(new / Path(path).relative_to(old)) if Path(path).is_relative_to(old) else path
