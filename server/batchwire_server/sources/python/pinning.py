"""Pinned imports: every process of one version runs the same text of the user's code, whatever is on the disk by then.

A module keeps its own path, so that what it finds beside `__file__` is still there.
"""

import linecache
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from batchwire.offloading.ambient import is_users

_pinned: dict[str, bytes] = {}
imported: dict[str, bytes] = {}  # The user's files that this process has imported, as it ran them.


class _Loader(SourceFileLoader):
    """A loader that never uses bytecode, which an edit of the same size within one second would not outdate."""

    def get_code(self, fullname: str) -> CodeType:
        path = os.path.abspath(self.path)
        imported[path] = source = _pinned[path] if path in _pinned else Path(path).read_bytes()
        code = compile(source, self.path, "exec", dont_inherit=True)
        linecache.cache[self.path] = len(source), None, decode_source(source).splitlines(keepends=True), self.path
        return code


class _Finder:
    """Python's own path finder, with that loader for the user's files."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None or (spec.origin.endswith(".py") and spec.origin not in _pinned):
            spec = _as_it_was(name, sys.path if path is None else path) or spec
        return spec and pinned(spec)


def _as_it_was(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """A module whose file has since been deleted, renamed, or turned into a package."""
    folders = [folder for folder in path if isinstance(folder, str)]
    for place, folder in enumerate(folders):
        stem = os.path.abspath(os.path.join(folder, name.rpartition(".")[2]))
        for file in filter(_pinned.__contains__, (os.path.join(stem, "__init__.py"), f"{stem}.py")):
            earlier = PathFinder.find_spec(name, folders[:place])
            return earlier if earlier and earlier.origin else spec_from_file_location(name, file)
    return None


def pin(files: Mapping[str, bytes]) -> None:
    """For the rest of this process's life."""
    _pinned.update(files)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


def is_pinned(path: Path) -> bool:
    return os.path.abspath(path) in _pinned


def pinned(spec: ModuleSpec) -> ModuleSpec:
    path = spec.origin or ""
    is_pinnable = type(spec.loader) is SourceFileLoader and is_users({"__name__": spec.name, "__file__": path})
    if _Finder in sys.meta_path and is_pinnable:
        spec.loader = _Loader(spec.name, path)
    return spec
