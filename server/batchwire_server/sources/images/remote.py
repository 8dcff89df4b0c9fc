"""Image folders behind a URL, listed by the rules of those on a disk."""

import logging
from collections.abc import Iterator
from itertools import islice

from batchwire_server.sources.images.listing import (
    GLANCE,
    IMAGE_ENDINGS,
    are_mostly_images,
    check_classes,
    composed,
    is_hidden,
)
from batchwire_server.sources.storage.listing import as_folder, store_of, stored
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.sources.storage.urls import shown

logger = logging.getLogger(__name__)


def holds_images(url: str) -> bool:
    return are_mostly_images([file.name for file in islice(_walk(url), GLANCE)])


def list_remote_images(url: str) -> tuple[list[StoredFile], list[str]]:
    """The images of all classes, and the classes' names."""
    images: list[StoredFile] = []
    ignored: list[StoredFile] = []
    for file in _walk(url):
        (images if "/" in file.name and file.name.lower().endswith(IMAGE_ENDINGS) else ignored).append(file)
    class_names = sorted({composed(file.name.partition("/")[0]) for file in images})
    check_classes(shown(url).rstrip("/"), class_names, nested=any(file.name.count("/") > 1 for file in images))
    if ignored:
        examples = ", ".join(file.name for file in ignored[:3])
        logger.warning(
            "%s: ignored %d entries that are not images of a class, such as %s.", shown(url), len(ignored), examples
        )
    return sorted(images, key=lambda file: file.name), class_names


def _walk(url: str) -> Iterator[StoredFile]:
    """The visible files, if the URL names a folder."""
    store = store_of(url)
    if "*" not in store.path and store.stat(store.path) is None:
        folder = as_folder(store.path)
        for entry in store.entries(folder, "", deep=True):
            name = entry.path[len(folder) :]
            if not entry.path.endswith("/") and not any(map(is_hidden, name.split("/"))):
                yield stored(store, entry, name)
