"""The numbers that stand for categories and for missing values.

The options state them in full, and nothing is fitted to a file. So every file and shard is coded alike.
"""

import csv
import math
import shlex
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.sources.tables.columns.kinds import Columns
from batchwire_server.sources.tables.labels import class_name
from batchwire_server.sources.tables.options import TableOptions, as_csv
from batchwire_server.sources.tables.table import BadRow, Table, listed, shown
from batchwire_server.sources.tables.values import MAX_FLOAT, NumberReader, is_missing, is_no_number, unit_of

_ROWS_SEARCHED = 200_000  # For the categories that an error lists.
_GAP_FLAGS_SHOWN = 12


@dataclass(frozen=True)
class Coding:
    """What the cells of numeric columns become, where that is more than reading a number."""

    categories: dict[str, list[str]] = field(default_factory=dict)
    fills: dict[str, float] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # Such as $ or %.
    # For each feature that has gaps at the top of the file and no fill, the value to advise.
    advised_fills: dict[str, str] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        """Whether a row in which every cell reads as a number needs nothing more."""
        return not (self.categories or self.units)

    def read(self, column: str, cell: Any, numbers: NumberReader, *, is_feature: bool) -> list[float]:
        if is_feature and column in self.categories:
            return self._one_hot(column, cell)
        if is_feature and is_no_number(cell):
            if column in self.fills:
                return [self.fills[column]]
            found = "no value" if is_missing(cell) else shown(cell)
            flags = missing_flags({column: "0"} | self.advised_fills)
            raise BadRow(f"expected a number but found {found}. To fill in missing numbers, set {flags}.")
        values = numbers.read_all([cell])
        # 45 among percentages could be 45% or 4,500%, while an amount is the same with no sign.
        usual = self.units.get(column)
        if not usual and any(values) and (unit := unit_of(cell)):
            raise BadRow(f"{shown(cell)} is in {unit}, and the numbers at the top of the column have no unit.")
        if usual and any(values) and (unit := unit_of(cell)) != usual and (unit or usual == "%"):
            raise BadRow(f"{shown(cell)} is not in {usual}, as the column's other numbers are.")
        return values

    def _one_hot(self, column: str, cell: Any) -> list[float]:
        known = self.categories[column]
        name = None if is_missing(cell) or cell != cell else class_name(cell)
        if isinstance(cell, bool):  # The same option then serves a CSV, which spells it out.
            name = next((each for each in known if each.lower() == str(cell).lower()), name)
        if name is not None and name not in known:
            flag = _categories_flag(column, [*known, name])
            raise BadRow(f"{shown(name)} is not among its categories. Correct it, or set {flag}.")
        return [float(name == each) for each in known]


def given_categories(table: Table, options: TableOptions, find: Callable[[str], str]) -> dict[str, list[str]]:
    """Those of `--categories`, by the name that `find` gives each column."""
    given = {}
    for setting in options.categories:
        name, _, line = setting.partition("=")
        listing = next(csv.reader([line], skipinitialspace=True), [])
        try:
            given[find(name)] = [class_name(value) for value in listing if value.strip()]
        except BadRow as fault:
            raise SettingsError(f"--categories {name}: {fault}") from None
    if unlisted := [column for column, values in given.items() if not values]:
        raise SettingsError(
            "--categories lists each column's values, so that every file gives them the same places. "
            f"Set {categories_flags(table, unlisted)}."
        )
    for column, values in given.items():
        if len(set(values)) < len(values):
            raise SettingsError(f"--categories lists {Counter(values).most_common(1)[0][0]!r} twice for {column!r}.")
    return given


def given_fills(options: TableOptions, features: Sequence[str], find: Callable[[str], str]) -> dict[str, float]:
    """Those of `--missing`. One that names its column wins over one for all."""
    fills: dict[str, float] = {}
    for setting in sorted(options.missing, key=lambda setting: "=" in setting):
        name, _, value = setting.rpartition("=")
        try:
            fill = float(value)
        except ValueError:
            fill = math.inf
        if abs(fill) >= MAX_FLOAT:
            raise SettingsError(
                f"--missing takes a number or nan, as in --missing 0 or --missing Age=28, not {setting!r}."
            )
        if name and find(name) not in features:
            raise SettingsError(f"--missing names {name!r}, which is not among the features: {listed(features)}.")
        fills |= dict.fromkeys([find(name)] if name else features, fill)
    return fills


def usual_units(columns: Columns) -> dict[str, str]:
    found = {name: Counter(filter(None, map(unit_of, cells))) for name, cells in columns.items()}
    return {name: units.most_common(1)[0][0] for name, units in found.items() if units}


def medians_of_gaps(table: Table, columns: Columns, rows: int, decimal: str | None) -> dict[str, str]:
    """For each of these columns that lacks a number in some of the `rows`, the median of the rest."""
    medians = {}
    for name, cells in columns.items():
        if name not in table.partitions and (len(cells) < rows or any(map(is_no_number, cells))):
            reader, values = NumberReader(decimal, table.may_group_with_points, cells), []
            for cell in cells:
                with suppress(BadRow):
                    values += reader.read_all([cell])
            medians[name] = f"{statistics.median(values or [0]):g}"
    return medians


def missing_flags(fills: dict[str, str]) -> str:
    if len(fills) > _GAP_FLAGS_SHOWN:
        return "--missing 0"
    return " ".join(f"--missing {shlex.quote(f'{name}={value}')}" for name, value in fills.items())


def categories_flags(table: Table, columns: Sequence[str]) -> str:
    """Reads on past the top of the file, since a rare category would otherwise be the next error."""
    found = [set(table.partitions.get(column, ())) for column in columns]
    with closing(table.rows([table.position(column) for column in columns], lambda _: None)) as rows:
        for _, cells in islice(rows, _ROWS_SEARCHED):
            for values, cell in zip(found, () if isinstance(cells, BadRow) else cells, strict=False):
                with suppress(BadRow):
                    values.add(cell if isinstance(cell, str) else class_name(cell))
    names = (sorted({class_name(value[:100]) for value in values if value.strip()}) for values in found)
    return " ".join(map(_categories_flag, columns, names))


def _categories_flag(column: str, values: Sequence[str]) -> str:
    return f"--categories {shlex.quote(f'{column}={as_csv(values)}')}"
