"""Columns that name or number the rows. In a file that was sorted by its label, such a number gives the label away."""

import re
from typing import Any

from batchwire_server.sources.files import Caution, Note
from batchwire_server.sources.tables.columns.kinds import has_few_values, is_whole, mostly
from batchwire_server.sources.tables.table import SAMPLE_ROWS, Table, loose
from batchwire_server.sources.tables.values import is_number, whole_number

_ROW_ID = re.compile(r"(.*_)?(id|idx|index|uid|uuid)|unnamed.*")
# What pandas, PyArrow, Dask, Polars and R call an index that had no name.
_SAVED_INDEX = re.compile(r"_index_level_\d+_|unnamed:?_?\d+(\.\d+)*|_null_dask_index_|\.\.\.1|row_?names?|row\.names")
_RESET_INDEX = ("index", "level_0")
_COUNTER = re.compile(
    r"#|no\.?|nr\.?|n°|rec(ord)?|(row|line|record|serial|sr\.?|sl\.?|s\.?)[_./]?(no\.?|nr|num|number|id)|row"
)
_CAMEL_ID = re.compile(r".*[a-z](Id|ID|Idx)|.*\.(id|idx|index)")
_LEAST_RUN = 8  # Rows. Fewer may count from 0 or 1 by chance.
_MOST_LEVELS = 20  # More different values than a scale such as a UV index has.


def is_row_id(table: Table, name: str, cells: list[Any]) -> bool:
    """Whether a column plays no part in the choice of columns. Frames that were joined repeat their indexes."""
    plain = loose(name)
    if (_SAVED_INDEX.fullmatch(plain) or (name in table.index_columns and name.isdecimal())) and mostly(
        cells, is_whole
    ):
        return True
    if plain in _RESET_INDEX and mostly(cells, is_whole):
        return not has_few_values(cells) or len(set(cells)) > _MOST_LEVELS
    if _ROW_ID.fullmatch(plain):
        return not has_few_values(cells) and not (plain.endswith("index") and _are_measures(cells))
    return name == "0" and len(cells) > 2 and [whole_number(cell) for cell in cells] == list(range(len(cells)))


def is_no_feature(table: Table, name: str, cells: list[Any]) -> bool:
    """Whether a column is bookkeeping beside numbers. It may still be the text or the label."""
    if name in table.index_columns or _SAVED_INDEX.fullmatch(loose(name)) or is_row_id(table, name, cells):
        return True
    if _COUNTER.fullmatch(loose(name)) or _CAMEL_ID.fullmatch(name):
        return not has_few_values(cells) and not _are_measures(cells)
    return name == "0" and not table.has_header and _is_a_run(cells)


def warn_of_row_numbers(table: Table, name: str, cells: list[Any], note: Note) -> None:
    """A column of another name that counts the rows may as well be a day or a dose, so it stays."""
    is_first = name == table.columns[0] and len(cells) >= SAMPLE_ROWS / 10
    if _is_a_run(cells) or (is_first and all(map(is_whole, cells)) and len(set(cells)) == len(cells)):
        note(
            Caution(
                f"{name!r} has another whole number in each row, as a row number would, and is served as a feature. "
                "To leave it out, name the others with --features."
            )
        )


def _are_measures(cells: list[Any]) -> bool:
    return mostly(cells, is_number) and any(is_number(cell) and not is_whole(cell) and cell == cell for cell in cells)


def _is_a_run(cells: list[Any]) -> bool:
    """Whether they are the numbers from 0 or 1 on, in any order."""
    if len(cells) < _LEAST_RUN or not is_whole(cells[0]) or len(set(map(str, cells))) < len(cells):
        return False
    return set(map(whole_number, cells)) in (set(range(len(cells))), set(range(1, len(cells) + 1)))
