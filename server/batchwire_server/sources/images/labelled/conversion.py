"""The conversion of a table of images, which keeps each row's image, or its file name, beside the row's fields."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwire.errors import SettingsError
from batchwire_server.sources.images.labelled.columns import (
    bare,
    default_label,
    image_column,
    names_inputs,
    with_companions,
)
from batchwire_server.sources.images.listing import is_metadata
from batchwire_server.sources.images.options import ImageColumnOptions
from batchwire_server.sources.tables.cache import CacheWriter, Facts
from batchwire_server.sources.tables.conversion import Conversion
from batchwire_server.sources.tables.roles import ColumnRoles, assign_roles
from batchwire_server.sources.tables.row_parser import ParsedRow, RowParser
from batchwire_server.sources.tables.table import BadRow, Table, listed, shown
from batchwire_server.sources.tables.values import as_list, is_missing, unexpected

# The cached table has one of these columns, of bytes, beside those that are served.
IMAGE_BYTES, FILE_NAMES = "image bytes", "file names"


class ImageConversion(Conversion):
    """The conversion of one dataset's tables. No image is decoded, and no file that they name is looked for."""

    _options: ImageColumnOptions

    def run(self, writer: CacheWriter) -> Facts:
        self._writer = writer
        return super().run(writer)

    def _open(self, at: int, wanted: Sequence[str]) -> Table:
        # Each metadata file of Hugging Face's layout names its images from its own folder.
        folder, _, name = self._names[at].rpartition("/")
        self._folder = f"{folder}/" if folder and is_metadata(name) else ""
        return super()._open(at, [*wanted, *filter(None, [self._options.image_column])])

    def _roles(self, table: Table, sample: list[list[Any]]) -> ColumnRoles:
        options = self._options
        self._image = image_column(table, sample, options.image_column)
        if all(map(is_missing, images := sample[table.position(self._image)])):
            raise SettingsError(
                f"{table.path} has nothing in {self._image!r}. Name the column of images, or of their file names, with "
                f"--image-column: {listed(table.columns)}."
            )
        self._kept_as = IMAGE_BYTES if any(isinstance(cell, bytes) for cell in images) else FILE_NAMES
        if not (options.label or default_label(table)) and (label := _only_label(table, sample, self._image, options)):
            options = options.model_copy(update={"label": [label]})
        options = with_companions(options, table, self._image, self._note)
        roles = assign_roles(table, sample, options, self._note, has_images=True)
        for name in roles.word_lists:
            cells = [cell for cell in sample[table.position(name)] if isinstance(cell, list)]
            if several := next((cell for cell in cells if len(cell) > 1 and " " in str(as_list(cell)[0])), None):
                raise SettingsError(
                    f"{table.path} has several captions a row in {name!r}, such as {shown(several)}, which would be "
                    "joined into one. Write a row for each caption."
                )
        return roles

    def _columns(self, roles: ColumnRoles) -> list[str]:
        return [*roles.columns, self._image]

    def _parse(self, parser: RowParser, cells: Sequence[Any]) -> ParsedRow:
        image = cells[-1]
        if self._kept_as == FILE_NAMES and type(image) in (str, int) and not is_missing(image):
            image = f"{self._folder}{image}".encode(errors="replace")
        elif self._kept_as == FILE_NAMES or not isinstance(image, bytes):
            wanted = "the name of an image" if self._kept_as == FILE_NAMES else "the bytes of an image"
            raise BadRow(f"column {self._image!r}: {unexpected(wanted, image)}")
        row = parser.parse(cells[:-1])
        self._writer.append(self._kept_as, np.frombuffer(image, np.uint8), np.array([len(image)]))
        return row


def _only_label(table: Table, sample: list[list[Any]], image: str, options: ImageColumnOptions) -> str | None:
    """In a table with no column that is named like a label or a caption: the only other one, if its values repeat."""
    if names_inputs(with_companions(options, table, image, lambda _: None)):
        return None
    others = {name: cells for name, cells in zip(table.columns, sample, strict=True) if bare(name) != bare(image)}
    if not (others := {name: cells for name, cells in others.items() if not all(map(is_missing, cells))}):
        return None
    # The rule is that of any table, and so are the columns that do not count, such as row numbers.
    with_names = options.model_copy(update={"text": [image], "tokenizer": None, "max_length": None})
    try:
        label = assign_roles(table, sample, with_names, lambda _: None).label
    except SettingsError:
        label = []
    if label:
        return label[0]
    raise SettingsError(
        f"Say what goes with the images of {table.path}, with --label or --text, or set --label '' for nothing. "
        f"Its other columns are {listed(list(others))}."
    )
