"""What a column holds, judged by the cells at the top of a file that are not empty."""

import re
from collections.abc import Callable
from typing import Any

from batchwire_server.sources.tables.table import BadRow
from batchwire_server.sources.tables.values import (
    as_list,
    is_no_number,
    is_number,
    looks_like_list,
    unit_of,
    whole_number,
)

Columns = dict[str, list[Any]]

_MAX_FLOAT_CLASS = 20
_MAX_CATEGORIES = 100
_TOO_FEW_TO_REPEAT = 10  # Cells.


def only(columns: Columns, test: Callable[[str, list[Any]], bool]) -> str | None:
    names = [name for name, cells in columns.items() if test(name, cells)]
    return names[0] if len(names) == 1 else None


def mostly(cells: list[Any], test: Callable[[Any], bool]) -> bool:
    """By a majority, so that one bad cell is reported as a fault and does not change what its column is."""
    needed = len(cells) // 2 + 1
    passed = sum(map(test, cells[:needed]))
    return passed == needed or (passed > 0 and passed + sum(map(test, cells[needed:])) >= needed)


def is_whole(cell: Any) -> bool:
    return whole_number(cell) is not None


def is_text(cell: Any) -> bool:
    return (isinstance(cell, str | bytes) and not is_number(cell)) or is_word_list(cell)


def is_word_list(cell: Any) -> bool:
    if isinstance(cell, str) and not (re.match(r"""\s*\[\s*['"]""", cell) and looks_like_list(cell)):
        return False
    return isinstance(cell, str | list) and any(isinstance(w, str | bytes) and not is_number(w) for w in _items(cell))


def is_id_list(cell: Any) -> bool:
    return looks_like_list(cell) and all(whole_number(item) is not None for item in _items(cell)[:8])


def is_numeric(cell: Any) -> bool:
    """Whether it can be read as a feature."""
    return is_number(cell) or (isinstance(cell, str) and cell.strip().lower() in ("true", "false"))


def holds_numbers(cells: list[Any]) -> bool:
    return mostly([cell for cell in cells if not is_no_number(cell)], is_numeric)


def holds_categories(cells: list[Any]) -> bool:
    if not cells or not all(isinstance(cell, str) and len(cell.split()) <= 4 for cell in cells) or holds_numbers(cells):
        return False
    if len(cells) < _TOO_FEW_TO_REPEAT and all(cell.strip().isalpha() for cell in cells):
        return True
    return has_few_values(cells) and len(set(cells)) <= _MAX_CATEGORIES


def has_few_values(cells: list[Any]) -> bool:
    if not all(isinstance(cell, int) or (isinstance(cell, str) and len(cell) < 64) for cell in cells):
        return False
    return len(set(cells)) <= (len(cells) - 1 if len(cells) < 20 else len(cells) / 2)


def label_kind(columns: list[list[Any]], sequences: list[Any] | None) -> str:
    """`sequences` are the cells of the input, where that is a list."""
    if len(columns) > 1:
        return "multi" if all(whole_number(cell) in (0, 1) for cells in columns for cell in cells) else "float"
    cells = columns[0]
    if mostly(cells, looks_like_list):
        lists = [_items(cell) for cell in cells]
        if sequences is not None:
            # Missing cells shift one column against the other, so the lengths are compared as two collections.
            ours, theirs = sorted(map(len, lists)), sorted(len(_items(cell)) for cell in sequences)
            if sum(a == b for a, b in zip(ours, theirs, strict=False)) > len(ours) / 2:
                return "token"
        items = [item for each in lists for item in each]
        if not mostly(items, is_number):
            return "multi"
        wholes = set(map(whole_number, items))
        is_multi_hot = wholes <= {0, 1} and len(set(map(len, lists))) == 1 and len(lists[0]) > 1
        return "float" if None in wholes or is_multi_hot else "multi"
    if not mostly(cells, is_number):
        return "class"
    numbers = [cell for cell in cells if is_number(cell)]
    if mostly(cells, lambda cell: bool(unit_of(cell))):
        # A few prices that recur name the plans or sizes that have them.
        return "class" if len(set(numbers)) <= min(len(numbers) / 2, _MAX_FLOAT_CLASS) else "float"
    marked = [cell for cell in numbers if isinstance(cell, float) or re.search("[.,]", str(cell))]
    wholes = {whole_number(cell) for cell in marked if cell == cell}
    # pandas saves classes as 0.0 and 1.0 once a column has had a gap, while 250.0 is a measurement.
    is_measure = len(marked) == len(numbers) and any(whole and abs(whole) > _MAX_FLOAT_CLASS for whole in wholes)
    return "float" if None in wholes or is_measure else "class"


def _items(cell: Any) -> list[Any]:
    try:
        return as_list(cell)
    except BadRow:
        return []
