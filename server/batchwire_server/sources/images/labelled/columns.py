"""The column of a table that holds images or their file names, and the columns that are served beside it."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import LABEL_COLUMNS, TEXT_COLUMNS
from batchwire_server.sources.files import Caution, Note
from batchwire_server.sources.images.listing import is_image, is_metadata
from batchwire_server.sources.images.reading import opened
from batchwire_server.sources.registry import OtherKind
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.roles import ColumnRoles, assign_roles
from batchwire_server.sources.tables.table import Table, listed, loose
from batchwire_server.sources.tables.values import is_missing

Options = TypeVar("Options", bound=TableOptions)

_LABELS = ("cls", *LABEL_COLUMNS)
_CAPTIONS = ("txt", "text", "caption")
_CELLS_TRIED, _NAMES_TRIED = 8, 100
_MAIN_IMAGE = ("image", "file_name")  # As Hugging Face names them.
# Kaggle's tables often leave out the files' endings, so that only the column's name is left to go by.
_NAMES_IMAGES = re.compile(r"(image|img|photo|picture|file)_?(id|name|path|file|filename)?|path|id(_code)?")


class HoldsImages(OtherKind):
    """The finding that a table is one of images."""

    folder = "images"


def names_inputs(options: TableOptions) -> bool:
    return bool(options.text or options.tokens or options.features or options.tuning_columns)


def roles_unless_images(table: Table, sample: list[list[Any]], options: TableOptions, note: Note) -> ColumnRoles:
    """As `assign_roles`. Raises `HoldsImages` where that would pass images over, or serve their names as text."""
    if options.own_labels_flag or options.tuning_columns or not (found := _with_images(table, sample)):
        return assign_roles(table, sample, options, note)
    if not names_inputs(options) and not _has_own_input(table, sample, options, found):
        raise HoldsImages(
            f"{table.path} names image files in {found[0]!r}, which a stream does not read. Leave out --stream or, to "
            "serve the table alone, name its columns with --text or --features."
        )
    roles = assign_roles(table, sample, options, note)
    if unserved := [name for name in found if name not in roles.columns]:
        advice = f"To serve them, set --image-column {unserved[0]!r}"
        advice += "." if with_image_bytes(table, sample) else ", and leave out any --stream."
        message = f"The images in {listed(unserved)} are not served. {advice}"
        note(message if names_inputs(options) else Caution(message))
    return roles


def _has_own_input(table: Table, sample: list[list[Any]], options: TableOptions, images: list[str]) -> bool:
    """Whether it is a table of texts or numbers that only mentions some files."""
    try:
        roles = assign_roles(table, sample, options, lambda _: None)
    except SettingsError:
        return False
    is_named = any(loose(name) in TEXT_COLUMNS for name in roles.columns)
    if is_metadata(table.path.name) or with_image_bytes(table, sample):  # A lone text is then a caption.
        return is_named and bool(roles.label)
    is_plain = is_named or bool(roles.label)
    return is_plain and not set(roles.text) & set(images)


def image_column(table: Table, sample: list[list[Any]], named: str | None) -> str:
    if named is not None:
        in_struct = [name for name in _with_images(table, sample) if bare(name) == loose(named)]
        return in_struct[0] if in_struct else table.columns[table.position(named)]
    found = _with_images(table, sample) or [name for name in table.columns if _NAMES_IMAGES.fullmatch(loose(name))]
    if len(found := [name for name in found if bare(name) in _MAIN_IMAGE] or found) > 1:
        raise SettingsError(
            f"{table.path} may have images in {listed(found)}. Choose one, as in --image-column {found[0]!r}."
        )
    if not found:
        raise SettingsError(
            f"{table.path} shows no column of images or of their file names among {listed(table.columns)}. Name it "
            "with --image-column. To serve the table alone, name its file, with no option for images."
        )
    return found[0]


def with_image_bytes(table: Table, sample: list[list[Any]]) -> list[str]:
    return [name for name, cells in zip(table.columns, sample, strict=True) if _holds_images(cells)]


def bare(name: str) -> str:
    """Hugging Face saves an image as a struct of `bytes` and `path`."""
    return re.sub(r"\.(bytes|path)$", "", loose(name))


def default_label(table: Table) -> list[str]:
    return _first_named(table, _LABELS)


def with_companions(options: Options, table: Table, image: str, note: Note) -> Options:
    """The options with what goes with an image by default: its label, or else its caption."""
    label = options.label or default_label(table)
    text = options.text
    if not names_inputs(options) and (options.tokenizer or options.max_length or not any(label)):
        text = [name for name in _first_named(table, _CAPTIONS) if name not in label]
    served = [
        f"images from {image!r}",
        *(f"text {name!r}" for name in text),
        *(f"label {name!r}" for name in label if name),
    ]
    note(f"Serving {' and '.join(served)}, of the columns {listed(table.columns, 10)}.")
    # A few images are too few to tell class ids from measurements, and .cls says which it is.
    kind = options.label_kind or ("class" if label == ["cls"] else None)
    return options.model_copy(update={"label": label or [""], "text": text, "label_kind": kind})


def _first_named(table: Table, names: Sequence[str]) -> list[str]:
    candidates = (each for name in names for each in (name, f"json.{name}"))
    return next(([column] for each in candidates for column in table.columns if loose(column) == each), [])


def _with_images(table: Table, sample: list[list[Any]]) -> list[str]:
    columns = zip(table.columns, sample, strict=True)
    return with_image_bytes(table, sample) or [name for name, cells in columns if _names_images(name, cells)]


def _names_images(name: str, cells: list[Any]) -> bool:
    """By their endings. Addresses do not count, since nothing here would fetch them."""
    texts = [cell.strip() for cell in cells[:_NAMES_TRIED] if isinstance(cell, str) and not is_missing(cell)]
    names = [text for text in texts if is_image(text) and "://" not in text]
    return len(names) > len(texts) / 2 and loose(name) not in TEXT_COLUMNS


def _holds_images(cells: list[Any]) -> bool:
    for cell in [cell for cell in cells if isinstance(cell, bytes)][:_CELLS_TRIED]:
        try:
            with opened("", cell):
                return True
        except SettingsError:
            continue
    return False
