"""Columns that name or number the rows. In a file that was sorted by its label, such a number gives the label away."""

import re
from itertools import pairwise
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
_TIME = re.compile(r"(.*_)?(t|time(_?step)?|step|epoch|sec(ond)?|min(ute)?|hour|day|week|month|year|age|rank)s?")
_LEAST_RUN = 8  # Rows. Fewer may count from 0 or 1 by chance.
_MOST_LEVELS = 20  # More different values than a scale such as a UV index has.


def is_row_id(table: Table, name: str, cells: list[Any]) -> bool:
    """Whether a column plays no part in the choice of columns. Frames that were joined repeat their indexes."""
    plain = loose(name)
    if _is_unnamed_index(table, name) and mostly(cells, is_whole):
        return True
    if plain in _RESET_INDEX and mostly(cells, is_whole):
        return not has_few_values(cells) or len(set(cells)) > _MOST_LEVELS
    if _ROW_ID.fullmatch(plain):
        return not has_few_values(cells) and not (plain.endswith("index") and _are_measures(cells))
    return name == "0" and len(cells) > 2 and [whole_number(cell) for cell in cells] == list(range(len(cells)))


def is_no_feature(table: Table, name: str, cells: list[Any]) -> bool:
    """Whether a column is bookkeeping beside numbers. It may still be the text or the label."""
    if _is_unnamed_index(table, name) or is_row_id(table, name, cells):
        return True
    if name in table.index_columns:
        # `set_index` and `groupby` also make an index of a real column.
        is_scale = mostly(cells, is_number) and has_few_values(cells) and len(set(cells)) <= _MOST_LEVELS
        return not (is_scale or _are_measures(cells))
    if _COUNTER.fullmatch(loose(name)):
        return _all_differ(cells) and not _are_measures(cells)
    if _CAMEL_ID.fullmatch(name):
        return not has_few_values(cells) and not _are_measures(cells)
    if name != table.columns[0]:
        return False
    if not table.has_header and _is_a_run(cells):
        return True
    # A CSV does not mark an index that has a name. It comes first, and is shuffled with its rows.
    may_be_index = len(table.columns) > 2 and not _TIME.fullmatch(loose(name))
    return may_be_index and _are_row_numbers(cells) and _are_shuffled(cells)


def is_surely_an_id(table: Table, name: str, cells: list[Any]) -> bool:
    """Whether nobody would miss a column of bookkeeping, as they might `heat_index`, or `NO` for nitric oxide."""
    plain = loose(name)
    if _is_unnamed_index(table, name) or plain in _RESET_INDEX or not mostly(cells, is_number):
        return True
    if _COUNTER.fullmatch(plain):
        return _are_row_numbers(cells)
    return bool(_ROW_ID.fullmatch(plain) or _CAMEL_ID.fullmatch(name)) and not plain.endswith("index")


def warn_of_row_numbers(table: Table, name: str, cells: list[Any], note: Note) -> None:
    """A column of another name that counts the rows may as well be a day or a dose, so it stays."""
    is_many = name == table.columns[0] and len(cells) >= SAMPLE_ROWS / 10 and all(map(is_whole, cells))
    if name in table.index_columns:
        cause = "is the saved index"
    elif _is_a_run(cells) or (is_many and _all_differ(cells)) or (name == table.columns[0] and _are_row_numbers(cells)):
        cause = "has another whole number in each row, as a row number would"
    else:
        return
    note(Caution(f"{name!r} {cause}, and is served as a feature. To leave it out, name the others with --features."))


def _is_unnamed_index(table: Table, name: str) -> bool:
    return bool(_SAVED_INDEX.fullmatch(loose(name))) or (name in table.index_columns and name.isdecimal())


def _all_differ(cells: list[Any]) -> bool:
    return len(set(map(str, cells))) == len(cells)


def _are_row_numbers(cells: list[Any]) -> bool:
    """Whether they are different whole numbers, so close to 0 that some would be equal if they measured anything."""
    if len(cells) < _LEAST_RUN or not all(map(is_whole, cells)) or not _all_differ(cells):
        return False
    numbers = [whole_number(cell) or 0 for cell in cells]
    # The chance that n of m equally likely values all differ is about exp(-n * n / 2m), and here below 1 in 2,000.
    return _is_a_run(cells) or (min(numbers) >= 0 and len(numbers) ** 2 >= 16 * max(numbers))


def _are_shuffled(cells: list[Any]) -> bool:
    rises = sum(before < after for before, after in pairwise(whole_number(cell) or 0 for cell in cells))
    return len(cells) / 4 < rises < len(cells) * 3 / 4


def _are_measures(cells: list[Any]) -> bool:
    return mostly(cells, is_number) and any(is_number(cell) and not is_whole(cell) and cell == cell for cell in cells)


def _is_a_run(cells: list[Any]) -> bool:
    """Whether they are the numbers from 0 or 1 on, in any order."""
    if len(cells) < _LEAST_RUN or not is_whole(cells[0]) or not _all_differ(cells):
        return False
    return set(map(whole_number, cells)) in (set(range(len(cells))), set(range(1, len(cells) + 1)))
