"""Rows that sum up the others, as a spreadsheet's last one often does. They are served, with a warning."""

import re
from collections.abc import Sequence
from typing import Any

from batchwire_server.sources.files import Caution, Note
from batchwire_server.sources.tables.table import Table
from batchwire_server.sources.tables.values import is_missing, is_number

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
        self._last: tuple[int, Sequence[Any]] = 0, ()

    def see(self, number: int, cells: Sequence[Any]) -> None:
        self._last = number, cells
        first = cells[0] if cells else None
        # Above the last row only a total with figures beside it counts, since "sum" may be any word in a list.
        if isinstance(first, str) and len(first) < _MAX_LENGTH and _HINT.search(first) and _name_of(cells, strict=True):
            self._count += 1
            self._found = self._found or (number, first)

    def report(self, note: Note) -> None:
        number, cells = self._last
        if not self._found and (name := _name_of(cells, strict=False)):
            self._found, self._count = (number, name), 1
        if self._found:
            table, (number, name) = self._table, self._found
            more = f", as are {self._count - 1:,} more like it" if self._count > 1 else ""
            note(
                Caution(
                    f"{table.path.name}, {table.unit} {number}: the row begins with {name!r}, and is served as a "
                    f"sample{more}. Remove it if it sums up other rows."
                )
            )


def _name_of(cells: Sequence[Any], *, strict: bool) -> str | None:
    """The word that marks a row as a total."""
    name, *rest = [cell for cell in cells if not is_missing(cell)] or [None]
    if not isinstance(name, str) or len(name) >= _MAX_LENGTH:
        return None
    figures = sum(map(is_number, rest))
    if _NAME.fullmatch(name):
        return name if not strict or (rest and figures == len(rest)) else None
    # "Total waste of time" with one number beside it is a review.
    return name if _GROUP.fullmatch(name) and figures == len(rest) > 1 else None
