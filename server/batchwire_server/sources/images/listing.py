"""The listing of an image folder: its files and their classes. Nothing here opens an image."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError

logger = logging.getLogger(__name__)

IMAGE_ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet", ".arrow", ".gz", ".zst")
# Archivers and file servers leave these behind, often with thumbnails inside.
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
# Files looked at to tell an image folder from a folder of shards, so that the answer takes milliseconds.
GLANCE = 1000


@dataclass(frozen=True)
class Listing:
    """The images under `root`, sorted by class and name.

    Paths are one block of bytes with offsets. Reading a list of strings would touch each one's reference count, and
    every forked worker would end up with its own copy of them.
    """

    root: Path
    class_names: list[str]
    classes: NDArray[np.int64]
    file_sizes: NDArray[np.int64]
    paths: bytes
    offsets: NDArray[np.int64]
    ignored: int
    keeper: object = None  # Whatever must live for the files to stay under `root`.

    def __len__(self) -> int:
        return len(self.classes)

    def path(self, index: int) -> str:
        return os.path.join(self.root, os.fsdecode(self.paths[self.offsets[index] : self.offsets[index + 1]]))


def mostly_images(folder: Path) -> bool:
    return are_mostly_images([entry.name for entry in islice(_walk(str(folder), []), GLANCE)])


def are_mostly_images(names: list[str]) -> bool:
    images = sum(name.lower().endswith(IMAGE_ENDINGS) for name in names)
    return images > 0 and images >= sum(name.lower().endswith(_TABLE_ENDINGS) for name in names)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def check_classes(root: str, class_names: list[str], nested: bool) -> None:
    """`nested` says that some class has folders of its own."""
    if not class_names:
        raise SettingsError(
            f"{root} has no folders of images. Put each class in a folder of its own, such as {root}/cat/1.jpg. "
            f"These endings are read: {' '.join(IMAGE_ENDINGS)}."
        )
    if nested and {name.lower() for name in class_names} <= _SPLIT_NAMES:
        raise SettingsError(
            f"{root} holds the splits {class_names}, not classes. Serve each one, such as {root}/{class_names[0]}."
        )


def list_images(root: Path) -> Listing:
    """Each folder in `root` that holds images, at any depth, is a class."""
    root = root.absolute()
    ignored: list[str] = []
    class_names, counts, file_sizes, path_sizes, blocks = [], [], [], [0], []
    nested = False
    prefix = len(os.path.join(root, ""))
    for folder in _entries(str(root), ignored):
        if not folder.is_dir():
            ignored.append(folder.path)
            continue
        paths = []
        for entry in _walk(folder.path, ignored, (os.path.realpath(root),)):
            if entry.name.lower().endswith(IMAGE_ENDINGS):
                paths.append(os.fsencode(entry.path[prefix:]))
                file_sizes.append(_size(entry))
            else:
                ignored.append(entry.path)
        if not paths:
            logger.warning("%s holds no images, so it is not a class. labels_from can keep an id for it.", folder.path)
            continue
        nested = nested or paths[-1].count(os.fsencode(os.sep)) > 1
        class_names.append(composed(folder.name))
        counts.append(len(paths))
        path_sizes.extend(map(len, paths))
        blocks.append(b"".join(paths))
    check_classes(str(root), class_names, nested)
    if ignored:
        examples = ", ".join(path[prefix:] for path in ignored[:3])
        logger.warning(
            "%s: ignored %d entries that are not images of a class, such as %s.", root, len(ignored), examples
        )
    return Listing(
        root=root,
        class_names=class_names,
        classes=np.repeat(np.arange(len(counts)), counts),
        file_sizes=np.array(file_sizes, np.int64),
        paths=b"".join(blocks),
        offsets=np.cumsum(path_sizes),
        ignored=len(ignored),
    )


def _walk(folder: str, ignored: list[str], above: tuple[str, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """The visible files under `folder`. Links are followed, except one that leads back up."""
    real = os.path.realpath(folder)
    if real in above:
        ignored.append(folder)
        return
    for entry in _entries(folder, ignored):
        if entry.is_dir():
            yield from _walk(entry.path, ignored, (*above, real))
        else:
            yield entry


def _entries(folder: str, ignored: list[str]) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: composed(entry.name))
    except OSError as error:
        raise SettingsError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error
    for entry in entries:
        if is_hidden(entry.name):
            ignored.append(entry.path)
        else:
            yield entry


def composed(name: object) -> str:
    """macOS stores accents as separate characters, which would give a copied folder other names and another order."""
    return unicodedata.normalize("NFC", str(name))


def _size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except OSError:
        # A broken link stays a sample, so that it is reported or skipped like any other bad file.
        return 0
