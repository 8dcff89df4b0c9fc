"""Rows that sum up the others, as a spreadsheet's last one often does. They are served, with a warning."""

import re
from collections.abc import Collection
from typing import Any

from batchwire_server.sources.files import Caution, Note
from batchwire_server.sources.tables.table import Table
from batchwire_server.sources.tables.values import is_no_number, is_number

_TOTAL = r"(grand |sub[- ]?)?total(s|e|es|t)?|totaal|gesamt(summe|ergebnis)?|(zwischen)?summe|合计|合計|итого"
_NAME = re.compile(rf"\W*({_TOTAL}|sum|average|mean|all)\W*(\(.*\)\W*)?", re.IGNORECASE)
_GROUP = re.compile(rf"\W*({_TOTAL})\b.*|.*\b({_TOTAL})\W*", re.IGNORECASE)  # "Total sales", "East Total".
_HINT = re.compile("total", re.IGNORECASE)
_MAX_LENGTH = 30


class TotalRows:
    """The watch on one pass over a table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._found: tuple[int, str] | None = None
        self._count = 0
        self._last: tuple[int, Collection[Any]] = 0, ()

    def see(self, number: int, cells: Collection[Any]) -> None:
        self._last = number, cells
        first = next(iter(cells), None)
        # Above the last row only a total counts, since "sum" or "all" may be any word in a list.
        if isinstance(first, str) and len(first) < _MAX_LENGTH and _HINT.search(first) and _name_of(cells):
            self._count += 1
            self._found = self._found or (number, first)

    def report(self, note: Note, *, is_at_end: bool = True) -> None:
        number, cells = self._last
        if not self._found and is_at_end and (name := _name_of(cells)):
            self._found, self._count = (number, name), 1
        if self._found:
            table, (number, name) = self._table, self._found
            place = table.path.name + table.place(number).removeprefix(str(table.path))
            more = f", and {self._count - 1:,} more are like it" if self._count > 1 else ""
            advice = "It is read like any other. Remove it if it sums up other rows."
            note(Caution(f"{place}: the row begins with {name!r}{more}. {advice}"))


def _name_of(cells: Collection[Any]) -> str | None:
    """The word that marks a row as a total, with nothing but figures and such words beside it."""
    name, *rest = [cell for cell in cells if not is_no_number(cell)] or [None]
    rest = [cell for cell in rest if not (isinstance(cell, str) and _NAME.fullmatch(cell[:_MAX_LENGTH]))]
    if not isinstance(name, str) or len(name) >= _MAX_LENGTH or len(cells) < 2 or not all(map(is_number, rest)):
        return None
    # "Total waste of time" with one number beside it is a review.
    return name if _NAME.fullmatch(name) or (len(rest) > 1 and _GROUP.fullmatch(name)) else None
