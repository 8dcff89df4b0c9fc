"""Image folders behind a URL, listed by the rules of those on a disk."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.images.listing import (
    GLANCE,
    are_mostly_images,
    are_splits,
    check_classes,
    composed,
    is_hidden,
    is_image,
    is_metadata,
    is_table,
)
from batchwire_server.sources.storage.fetched import Fetched
from batchwire_server.sources.storage.listing import as_folder, store_of, stored
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.sources.storage.urls import shown

logger = logging.getLogger(__name__)


def holds_images(url: str) -> bool:
    return are_mostly_images([file.name for file in islice(_walk(url), GLANCE)])


def fetch_folder(url: str, cache_dir: Path, *, whole: bool) -> Fetched:
    """Copies of the class folders' images. With `whole`, or a table that may name them: of all images and tables."""
    files = list(_walk(url))
    tables = [file for file in files if "/" not in file.name and is_table(file.name)]
    folders = _class_names(files)
    has_classes = len(folders) > 1 and not are_splits(folders)
    if whole or any(is_metadata(file.name) or not has_classes for file in tables):
        return _fetched(url, [*tables, *(file for file in files if is_image(file.name))], cache_dir)
    if not folders or (are_splits(folders) and _are_nested(files)):  # Before anything is fetched in vain.
        check_classes(shown(url).rstrip("/"), folders, nested=True)
    if ignored := [file.name for file in files if not _is_of_a_class(file)]:
        examples = ", ".join(ignored[:3])
        logger.warning(
            "%s: ignored %d entries that are not images of a class, such as %s.", shown(url), len(ignored), examples
        )
    return _fetched(url, filter(_is_of_a_class, files), cache_dir)


def fetch_all(url: str, cache_dir: Path) -> Fetched:
    """Copies of the images at any depth."""
    if not (images := [file for file in _walk(url) if is_image(file.name)]):
        raise SettingsError(f"{shown(url)} lists no images. Name their folder with --images.")
    return _fetched(url, images, cache_dir)


def remote_classes(url: str) -> list[str]:
    files = list(_walk(url))
    if tables := [file.url for file in files if "/" not in file.name and is_metadata(file.name)]:
        logger.warning("%s: the classes are its folders. For those of a table, name %s.", shown(url), tables[0])
    check_classes(shown(url).rstrip("/"), names := _class_names(files), _are_nested(files))
    return names


def _is_of_a_class(file: StoredFile) -> bool:
    return "/" in file.name and is_image(file.name)


def _class_names(files: list[StoredFile]) -> list[str]:
    return sorted({composed(file.name.partition("/")[0]) for file in files if _is_of_a_class(file)})


def _are_nested(files: list[StoredFile]) -> bool:
    return any(file.name.count("/") > 1 for file in files if is_image(file.name))


def _fetched(url: str, files: Iterable[StoredFile], cache_dir: Path) -> Fetched:
    return Fetched(url, sorted(files, key=lambda file: file.name), cache_dir)


def _walk(url: str) -> Iterator[StoredFile]:
    """The visible files, if the URL names a folder."""
    store = store_of(url)
    if "*" not in store.path and store.stat(store.path) is None:
        folder = as_folder(store.path)
        for entry in store.entries(folder, "", deep=True):
            name = entry.path[len(folder) :]
            if not entry.path.endswith("/") and not any(map(is_hidden, name.split("/"))):
                yield stored(store, entry, name)
