"""The files that a source names."""

import glob
import logging
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.storage.patterns import compile_glob, split_glob
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.sources.storage.stores.base import Entry, Store
from batchwire_server.sources.storage.stores.local import LocalStore
from batchwire_server.sources.storage.stores.plug_ins import PlugInStore
from batchwire_server.sources.storage.stores.s3 import S3Store
from batchwire_server.sources.storage.stores.web import WebStore
from batchwire_server.sources.storage.urls import local_path, shown

_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")
_CLASS_FOLDER = re.compile(r"(?<![^/])(labels?|class|category|target)=[^/]*/")  # A class may be named "train".
_NOT_DATA = re.compile(
    r"[._]|~\$|(readme|licen[cs]e|source|dataset_info|state)\.(txt|json)$|(readme|licen[cs]e)(\.md)?$"
)
_PARTITION = re.compile(r"[^/=.][^/=]*=[^/]*/")
_IN_PARTITION = re.compile(rf"({_PARTITION.pattern})+[^/]+")
_DIGITS = re.compile(r"([0-9]+)")

_log = logging.getLogger("batchwire")

# Picks a folder's data files from the names of those that are not hidden or bookkeeping. It is given the folder too.
Choose = Callable[[str, list[str]], list[str]]


def list_files(
    source: str | Sequence[str], choose: Choose | None = None, note: Callable[[str], None] = _log.info
) -> list[StoredFile]:
    """Those of a path, a URL, a glob or a folder, or of several, in a fixed order. There is at least one.

    A source's files come by name, with `part-2` before `part-10`. A folder's subfolders are not read, except for
    partitions such as `year=2024`. Names are relative to the first source's folder, so neither more files nor more
    sources change one.
    """
    files: dict[str, StoredFile] = {}
    first: str | None = None
    for one in [source] if isinstance(source, str | os.PathLike) else source:
        store = store_of(os.fspath(one))
        folder, entries = _find(store, choose, note)
        place = os.path.abspath(folder) if isinstance(store, LocalStore) else f"/{store.url(folder)}"
        first = first or place
        prefix = "" if place == first else posixpath.relpath(place, first) + "/"
        for entry in sorted(entries, key=lambda entry: _natural(entry.path)):
            name = entry.path[len(folder) :]
            file = stored(store, entry, posixpath.normpath(prefix + name) if prefix else name)
            if twin := files.get(file.name):
                if file.is_local or twin.store.source == store.source or shown(store.source) == store.source:
                    raise SettingsError(f"{file.url} is named twice, so its samples would repeat. Name it once.")
                file = replace(file, name=f"{len(files)}/{file.name}")  # The URLs differ in their queries alone.
            files[file.name] = file
    if not files:
        raise SettingsError("The list of files is empty. Name a file, a glob or a folder.")
    return list(files.values())


def store_of(source: str) -> Store:
    if (path := local_path(source)) is not None:
        return LocalStore(path)
    if source.startswith(("http://", "https://")):
        return WebStore(source)
    return S3Store(source) if source.startswith(("s3://", "s3a://")) else PlugInStore(source)


def stored(store: Store, entry: Entry, name: str) -> StoredFile:
    return StoredFile(store.url(entry.path), name, entry.size, entry.version, store, entry.path)


def as_folder(path: str) -> str:
    return path if not path or path.endswith("/") else f"{path}/"


def splits_in(names: Sequence[str]) -> set[str]:
    """Those of train, test, val and dev that are a word in any of the names."""
    return {split for name in names for split in _SPLIT.findall(_CLASS_FOLDER.sub("", name.lower()))}


def not_shards(folder: str, names: Sequence[str]) -> SettingsError:
    return SettingsError(
        f"{folder} holds files that do not look like shards of one dataset: {_some(names, 8)}. "
        "Name one file, or give a glob of those to read."
    )


def _find(store: Store, choose: Choose | None, note: Callable[[str], None]) -> tuple[str, list[Entry]]:
    """The folder that names are relative to, and the files."""
    path, source, is_local = store.path, shown(store.source), isinstance(store, LocalStore)
    # A name may hold brackets, so what exists is taken as it is. Elsewhere than here, looking costs a request.
    if source and (is_local or "*" not in path):
        if entry := store.stat(path):
            return path[: path.rfind("/") + 1], [entry]
        folder = as_folder(path)
        entries = [entry for entry in store.entries(folder, "", deep=False) if entry.path != folder]
        if entries or (is_local and os.path.isdir(path)):
            entries = _with_partitions(store, folder, entries, choose)
            return folder, _shards(store.url(folder.rstrip("/") or folder), folder, entries, choose, note)
    folder, entries = _local_matches(store) if is_local else _matches(store, store.wildcards)
    if not entries and not is_local and "[" in path:
        folder, entries = _matches(store, store.wildcards.replace("[", ""))
    if not (entries := [entry for entry in entries if not entry.path.endswith(("/", "/_SUCCESS"))]):
        raise SettingsError(f"No file matches {source!r}." if "*" in source else f"There is no file {source!r}.")
    return folder, entries


def _with_partitions(store: Store, folder: str, entries: list[Entry], choose: Choose | None) -> list[Entry]:
    """A folder's entries, with the files of its partitions in their place, unless it has data files of its own."""
    names, where = [entry.path[len(folder) :] for entry in entries], store.url(folder)
    if not any(map(_PARTITION.fullmatch, names)):
        return entries
    if (own := list(filter(_is_data, names))) and (choose is None or choose(where, own)):
        return entries
    if "_delta_log/" in names:
        _log.warning("%s is a Delta table. Its log is not read, so rows that were replaced are served too.", where)
    below = sorted(store.entries(folder, "", deep=True))
    kept = [entry for entry in below if _IN_PARTITION.fullmatch(entry.path, len(folder))]
    deeper = [entry.path[len(folder) :] for entry in below if not _IN_PARTITION.fullmatch(entry.path, len(folder))]
    # Writers keep their own files in folders such as `_temporary`.
    if lost := [name for name in deeper if "/" in name and all(map(_is_data, name.split("/"))) and name[-1] != "/"]:
        _log.warning("%s: files in folders not named like year=2024 are left out: %s.", where, _some(lost, 3))
    return kept + [entry for entry, name in zip(entries, names, strict=True) if not _PARTITION.fullmatch(name)]


def _is_data(name: str) -> bool:
    return not name.endswith("/") and not _NOT_DATA.match(name.rpartition("/")[2].lower())


def _matches(store: Store, wildcards: str) -> tuple[str, list[Entry]]:
    folder, stem, pattern = split_glob(store.path, wildcards)
    if stem == pattern:
        return folder, []
    matches = compile_glob(pattern, wildcards).fullmatch
    entries = store.entries(folder, stem, deep="/" in pattern or pattern == "**")
    return folder, [entry for entry in entries if matches(entry.path, len(folder))]


def _local_matches(store: Store) -> tuple[str, list[Entry]]:
    path = Path(store.path)
    root = next((parent for parent in path.parents if parent.is_dir()), Path())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True) if store.path else []
    folder = "" if root == Path() else as_folder(str(root))
    return folder, [entry for name in set(names) if name != "_SUCCESS" and (entry := store.stat(folder + name))]


def _shards(
    where: str, folder: str, entries: list[Entry], choose: Choose | None, note: Callable[[str], None]
) -> list[Entry]:
    by_name = {entry.path[len(folder) :]: entry for entry in sorted(entries)}
    names = [name for name in by_name if _is_data(name)]
    if not (names := choose(where, names) if choose else names):
        raise SettingsError(
            f"{where} holds no data files and no class folders of images. "
            f"For shards in subfolders, give a glob such as '{where}/**/*.parquet'."
        )
    if len(splits_in(names)) > 1:
        raise not_shards(where, names)
    chosen = [by_name.pop(name) for name in names]
    if by_name:
        note(f"Not read in {where}: {_some([name.rstrip('/') for name in by_name], 5)}.")
    return chosen


def _some(names: Sequence[str], most: int) -> str:
    return ", ".join(map(repr, names[:most])) + f" and {len(names) - most:,} more" * (len(names) > most)


def _natural(path: str) -> tuple[list[int | str], str]:
    return [int(piece) if at % 2 else piece for at, piece in enumerate(_DIGITS.split(path))], path
