"""The image file that each row of a table names."""

import logging
import posixpath
from collections.abc import Sequence
from functools import cached_property
from shlex import quote

import numpy as np

from batchwire.errors import SettingsError
from batchwire_server.sampling.keys import Indices
from batchwire_server.sources.images.listing import IMAGE_ENDINGS, Listing, composed
from batchwire_server.sources.storage.listing import splits_in
from batchwire_server.sources.tables.table import listed

logger = logging.getLogger(__name__)


class Finder:
    """The search for a name in a listing. It looks at no other file, wherever a name points."""

    def __init__(self, listing: Listing) -> None:
        self._root = composed(listing.root)
        self.names = [composed(listing.name(index)) for index in range(len(listing))]
        self._exact = {name: index for index, name in enumerate(self.names)}

    def find(self, name: str) -> list[int]:
        """The file with this path, else all whose path ends so, whatever their case, or with an ending added."""
        if (index := self._exact.get(name)) is not None:
            return [index]
        name = posixpath.normpath(composed(name).strip().replace("\\", "/"))
        # A table may spell a path from above the folder, or as it was on another machine.
        parent, folder = posixpath.split(self._root)
        start, above, below = f"/{name}".rpartition(f"/{folder}/")
        is_within = above and not _are_other_splits(posixpath.basename(start), posixpath.basename(parent))
        return self._like(name) or (self._like(below) if is_within else [])

    def _like(self, name: str) -> list[int]:
        if (index := self._exact.get(name)) is not None:
            return [index]
        ending = f"/{_folded(name)}"
        paths = {at: f"/{_folded(self.names[at])}" for at in self._by_stem.get(_stem(ending), ())}
        return [at for at, path in paths.items() if path.endswith(ending) or path.rpartition(".")[0].endswith(ending)]

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            found.setdefault(_stem(_folded(name)), []).append(index)
        return found


def _are_other_splits(one: str, other: str) -> bool:
    first, second = splits_in([one]), splits_in([other])
    return bool(first and second) and first.isdisjoint(second)


def _folded(path: str) -> str:
    """Windows ignores case, and a pasted name may have no-break spaces."""
    return " ".join(path.casefold().split())


def _stem(path: str) -> str:
    name = posixpath.basename(path)
    return name.rpartition(".")[0] if name.endswith(IMAGE_ENDINGS) else name


def match(table: str, names: Sequence[str], listing: Listing, folder: str, *, skips: bool) -> Indices:
    """Each name's place in the listing of `folder`, or -1. Whatever is left over on either side is named."""
    finder, found = Finder(listing), np.full(len(names), -1, np.int64)
    for row, name in enumerate(names):
        if len(files := finder.find(name)) > 1:
            paths = [finder.names[at] for at in files]
            raise SettingsError(f"{table} names {name!r}, which may be any of {_choices(paths, folder)}")
        if files:
            found[row] = files[0]
    if missing := [names[row] for row in np.flatnonzero(found < 0).tolist()]:
        problem = (
            f"{len(missing):,} of the {len(names):,} rows of {table} name no image in {folder}: {listed(missing, 3)}."
        )
        if len(missing) == len(names):
            raise SettingsError(
                f"{problem} Name the images' folder with --images, or their column with --image-column. To serve "
                "the names as text, name their column with --text, and set no option for images."
            )
        if not skips:
            raise SettingsError(f"{problem} Add the files or, to leave out such rows, set --on-error skip.")
        logger.warning("%s They are left out.", problem)
    _check_one_folder_each(table, names, found, folder)
    _report(table, finder.names, np.bincount(found[found >= 0], minlength=len(listing)), folder)
    return found


def _check_one_folder_each(table: str, names: Sequence[str], found: Indices, folder: str) -> None:
    """Paths from above the folder lose their start, which may be all that tells two images apart."""
    first: dict[int, str] = {}
    for name, file in zip(names, found.tolist(), strict=True):
        if file >= 0 and (other := first.setdefault(file, name)) != name:
            paths = (posixpath.normpath(_folded(composed(each)).replace("\\", "/")) for each in (name, other))
            if any(one != two for one, two in zip(*(path.split("/")[-2::-1] for path in paths), strict=False)):
                raise SettingsError(
                    f"{table} names {other!r} and {name!r}, and in {folder} both would be one file. Give --images the "
                    "folder from which those paths start."
                )


def _choices(paths: list[str], folder: str) -> str:
    advice = "Write each file's whole path in the table"
    if len(parents := dict.fromkeys(map(posixpath.dirname, paths))) == len(paths):
        flags = [f"--images {quote(posixpath.join(folder, parent))}" for parent in parents]
        advice += f", or name the table's own folder: {' or '.join(flags[:3])}"
    return f"{listed(paths, 3)} in {folder}. {advice}."


def _report(table: str, files: list[str], rows: Indices, folder: str) -> None:
    """`rows` is how many name each file."""
    if unused := [files[at] for at in np.flatnonzero(rows == 0)]:
        logger.warning(
            "%d images in %s have no row in %s, and are left out: %s.", len(unused), folder, table, listed(unused, 3)
        )
    if repeated := [files[at] for at in np.flatnonzero(rows > 1)]:
        logger.warning(
            "%d images have several rows in %s, each of which is a sample: %s.",
            len(repeated),
            table,
            listed(repeated, 3),
        )
    folders = sorted({posixpath.dirname(files[at]).partition("/")[0] for at in np.flatnonzero(rows)})
    if len(splits_in(folders)) > 1:
        logger.warning("%s serves several splits as one: %s. Give each a table of its own.", table, listed(folders, 5))
    elif splits_in([posixpath.basename(table)]) == {"train"} and splits_in(folders) - {"train"}:
        logger.warning("%s is joined to the images in %s. For others, set --images.", table, listed(folders, 5))
