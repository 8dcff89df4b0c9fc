"""The listing of an image folder: its files and their classes. Nothing here opens an image."""

import glob
import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from shlex import quote

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError
from batchwire_server.sources.files import named_format

logger = logging.getLogger(__name__)

IMAGE_ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet", ".arrow", ".gz", ".zst")
# Archivers and file servers leave these behind, often with thumbnails inside.
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
# As in `train`, `val2017`, `test1` and `Training_Images`, but not the classes `train_station` and `test_tube`.
_FILLER = r"(images?|imgs?|photos?|data|set|split|files|seg|jpe?g|png|[0-9]+)"
_SPLIT_NAME = re.compile(rf"({_FILLER}[ _-]?)?(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval)([ _-]?{_FILLER})*")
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

    def name(self, index: int) -> str:
        """The path from `root`."""
        return os.fsdecode(self.paths[self.offsets[index] : self.offsets[index + 1]])

    def path(self, index: int) -> str:
        return os.path.join(self.root, self.name(index))

    def select(self, indices: NDArray[np.int64]) -> "Listing":
        """These images, in this order."""
        starts, stops = self.offsets[indices], self.offsets[indices + 1]
        return replace(
            self,
            classes=self.classes[indices],
            file_sizes=self.file_sizes[indices],
            paths=b"".join(self.paths[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)),
            offsets=np.append(0, np.cumsum(stops - starts)),
        )


def mostly_images(folder: Path) -> bool:
    return are_mostly_images([entry.name for entry in islice(_walk(str(folder), []), GLANCE)])


def are_mostly_images(names: list[str]) -> bool:
    images = sum(map(is_image, names))
    return images > 0 and images >= sum(name.lower().endswith(_TABLE_ENDINGS) for name in names)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def is_table(name: str) -> bool:
    """Whether it may be one of labels. JSON files beside images are mostly annotations of other kinds."""
    return named_format(Path(name)) in ("csv", "tsv", "jsonl", "parquet") or name.lower() == "metadata.json"


def is_metadata(name: str) -> bool:
    """Whether it is the table of Hugging Face's layout."""
    return is_table(name) and name.lower().partition(".")[0] == "metadata"


def are_splits(names: Sequence[str]) -> bool:
    return bool(names) and all(_SPLIT_NAME.fullmatch(name.lower()) for name in names)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def check_classes(root: str, class_names: list[str], nested: bool, known: Collection[str] = ()) -> None:
    """`nested` says that some class has folders of its own. Names that are `known` are classes, whatever they are."""
    by_table = "serve a table that names the images, such as a metadata.csv with the columns file_name and label"
    if not class_names:
        raise SettingsError(
            f"{root} has no folders of images. Put each class in a folder of its own, such as {root}/cat/1.jpg, or "
            f"{by_table}. For no labels, set --label ''. These endings are read: {' '.join(IMAGE_ENDINGS)}."
        )
    splits = [name for name in class_names if are_splits([name]) and name not in known]
    if splits and splits == class_names:
        first = quote(f"{root}/{next((name for name in splits if 'train' in name.lower()), splits[0])}")
        problem = f"{root} holds the splits {class_names}, not classes. Serve each one, such as {first}"
        if nested:
            raise SettingsError(f"{problem}.")
        raise SettingsError(
            f"{problem}. Unless it has a table of labels, set --label '' for none. If these are classes after all, "
            "list them in a .txt file, one a line, and give that as --labels-from."
        )
    if len(splits) > 1:
        logger.warning("%s: %s are served as classes. If they are splits, serve each one.", root, " and ".join(splits))


def top_of(root: Path) -> tuple[list[str], list[str]]:
    """The names of the folders in `root` that hold images, if there are any tables, and of those tables."""
    entries = list(_entries(str(root), []))
    tables = [entry.name for entry in entries if is_table(entry.name) and not entry.is_dir()]
    above = (os.path.realpath(root),)
    inside = ((entry.name, _walk(entry.path, [], above)) for entry in entries if tables and entry.is_dir())
    return [name for name, files in inside if any(is_image(file.name) for file in files)], tables


def list_all(root: Path) -> Listing:
    """The images at any depth, with no classes."""
    root = root.absolute()
    prefix, ignored = len(os.path.join(root, "")), list[str]()
    paths, file_sizes = [], []
    for entry in _walk(str(root), ignored):
        if is_image(entry.name):
            paths.append(os.fsencode(entry.path[prefix:]))
            file_sizes.append(_size(entry))
        else:
            ignored.append(entry.path)
    offsets = np.cumsum([0, *map(len, paths)])
    classes, sizes = np.zeros(len(paths), np.int64), np.array(file_sizes, np.int64)
    return Listing(root, [], classes, sizes, b"".join(paths), offsets, len(ignored))


def list_images(root: Path, known: Collection[str] = ()) -> Listing:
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
            if is_image(entry.name):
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
    check_classes(str(root), class_names, nested, known)
    if inner := [name for path in ignored if os.sep in path[prefix:] and is_metadata(name := os.path.basename(path))]:
        pattern = quote(f"{glob.escape(str(root))}/**/{inner[0]}")
        logger.warning("%s: the labels are its folders. To serve the tables in them, serve %s.", root, pattern)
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
