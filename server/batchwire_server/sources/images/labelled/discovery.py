"""The table in a folder of images that gives their labels or captions, where no class folders do."""

import logging
import posixpath
from contextlib import closing
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from batchwire.errors import SettingsError
from batchwire_server.sources.images.labelled.columns import default_label, image_column, names_inputs
from batchwire_server.sources.images.labelled.matching import Finder
from batchwire_server.sources.images.listing import Listing, are_splits, is_metadata, list_all, top_of
from batchwire_server.sources.images.options import ImageColumnOptions
from batchwire_server.sources.storage.listing import splits_in
from batchwire_server.sources.tables.discovery import open_table
from batchwire_server.sources.tables.roles import named_columns
from batchwire_server.sources.tables.table import BadRow, Table, listed, loose

logger = logging.getLogger(__name__)


class _Naming(NamedTuple):
    """A table that names some of a folder's images."""

    table: Table
    column: int
    folders: list[str]  # Those at the top in which its first rows find any.


def asks_for_a_table(options: ImageColumnOptions) -> bool:
    return bool(names_inputs(options) or any(options.label) or options.image_column or options.tokenizer)


def find_table(root: Path, options: ImageColumnOptions, *, is_one_class: bool = False) -> tuple[Path, Listing] | None:
    """The table, and all the images under `root`. `None` where the folder is to be served without one.

    `is_one_class` says that its only subfolder is known to be a class.
    """
    (folders, tables), is_asked = top_of(root), asks_for_a_table(options)
    metadata = [name for name in tables if is_metadata(name)]
    has_splits = len(folders) > 1 and are_splits(folders)
    has_classes = (len(folders) > 1 or is_one_class) and not has_splits and not is_asked
    if has_classes and not metadata:  # It may as well be a list of predictions, so the folders stand.
        if name := next((name for name in tables if _glance(root / name, options)), None):
            _warn_of_unread(root, name)
        return None
    if not (tables := metadata or ([] if options.label and not is_asked else tables)):
        return None
    finder = Finder(listing := list_all(root))
    naming = {name: found for name in tables if (found := _naming(root / name, options, finder))}
    if has_classes and not any(_overrules_folders(found, finder) for found in naming.values()):
        _warn_of_unread(root, tables[0])
        return None
    if has_classes:
        logger.warning(
            "%s: the labels are those of %s, not the folders. For the folders, move that file.", root, tables[0]
        )
    if not naming:  # A table that was plainly meant is read all the same, so that the error says what is wrong with it.
        return (root / tables[0], listing) if metadata or (len(tables) == 1 and (is_asked or not folders)) else None
    name = min(naming, key=lambda name: ("train" not in splits_in([name]), "submission" in name.lower(), name))
    if len(naming) > 1 or (has_splits and not metadata):
        places = naming[name].folders
        own = [folder for folder in places if splits_in([folder]) == (splits_in([name]) or {"train"})] or places
        raise SettingsError(
            f"{root} has several splits or tables: {listed([*folders, *naming], 8)}. Serve one table at a time, as in: "
            f"{quote(str(root / name))} --images {quote(str(root / own[0] if len(own) == 1 else root))}"
        )
    return root / name, listing


def _warn_of_unread(root: Path, table: str) -> None:
    command = f"{quote(str(root / table))} --images {quote(str(root))}"
    logger.warning(
        "%s: the labels are its folders. To serve the columns of %s instead, serve: %s", root, table, command
    )


def _glance(path: Path, options: ImageColumnOptions) -> tuple[Table, int, list[Any]] | None:
    """The table, its column that may name images, and the first cells of that."""
    try:
        table = open_table(path, options, [*named_columns(options), *filter(None, [options.image_column])], _ignore)
        if not (sample := table.sample()):
            return None
        column = table.position(image_column(table, sample, options.image_column))
    except SettingsError:
        return None
    return table, column, sample[column]


def _naming(path: Path, options: ImageColumnOptions, finder: Finder) -> _Naming | None:
    if (glance := _glance(path, options)) is None:
        return None
    table, column, cells = glance
    files = (finder.names[at] for cell in cells for at in finder.find(str(cell)))
    folders = sorted({_top_folder(name) for name in files})
    return _Naming(table, column, folders) if folders else None


def _overrules_folders(naming: _Naming, finder: Finder) -> bool:
    """Whether it has labels, and they group the images otherwise than the folders do.

    A column such as `tags` or `category` may well be a second attribute of images whose classes are their folders.
    """
    if not (label := default_label(naming.table)) or loose(label[0]) not in ("label", "labels"):
        return False
    with closing(naming.table.rows([naming.column, naming.table.position(label[0])], _ignore)) as rows:
        cells = (cells for _, cells in rows if not isinstance(cells, BadRow))
        pairs = {(_top_folder(finder.names[at]), str(label)) for name, label in cells for at in finder.find(str(name))}
    return any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True))


def _top_folder(name: str) -> str:
    return posixpath.dirname(name).partition("/")[0]


def _ignore(_: object) -> None:
    """The conversion says it again."""
