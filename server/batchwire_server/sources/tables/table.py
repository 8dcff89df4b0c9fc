"""The interface of every file format: named columns, and rows that know where in the file they came from."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.sources.files import DataFile

# Columns and their kinds are chosen from the top of a file. Every later row is then checked against that choice.
SAMPLE_ROWS = 1000
SAMPLE_SIZE = 4 * 2**20


class NoSuchColumn(SettingsError):
    """The finding that a table lacks a column that was asked for."""


class BadRow(Exception):
    """A row that cannot be used. The message gives the cause, and whoever catches it adds the place."""


# A line or row number from 1, with the cells asked for or the reason that there are none.
Row = tuple[int, Sequence[Any] | BadRow]


class Table(ABC):
    """One data file. It holds no handle between calls, so nothing half-read is left for a fork to inherit."""

    unit = "line"
    # Spreadsheets that separate with semicolons write a thousand as 1.000.
    may_group_with_points = False
    encoding: str | None = None  # Of a format that has one row a line.
    is_part = False  # It holds only some of a file's rows, so nothing may be settled from them.
    # Where the format itself says what its columns are for: the input, and those that could be the label.
    usual_text: str | None = None
    usual_labels: Sequence[str] = ()
    has_header = True  # Without one, the columns are named by their positions.
    index_columns: Sequence[str] = ()  # Those that the file marks as names or numbers of its rows.
    outer_columns: Sequence[str] = ()  # Those of an object around the rows, whose values repeat for that reason alone.
    # The columns that come from the names of folders, each with its values in all the dataset's files.
    partitions: Mapping[str, Sequence[str]] = MappingProxyType({})

    def __init__(self, path: DataFile, columns: Sequence[str]) -> None:
        self.path = path
        self.columns = list(columns)

    @abstractmethod
    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        """The cells of the columns at `positions`, row by row. `progress` hears what share of the file is read."""

    def named_rows(
        self, names: Sequence[str], progress: Callable[[float], None], optional: Collection[str] = ()
    ) -> Generator[Row, None, None]:
        """As `rows`, by the columns' names. Where the file lacks one that is `optional`, its cells are `None`."""
        for name in optional:
            if loose(name) not in map(loose, self.columns):
                self.add_key(name)
        vars(self).pop("_by_loose_name", None)
        absent = {name for name in optional if loose(name) not in self._by_loose_name}
        rows = self.rows([self.position(name) for name in names if name not in absent], progress)
        return _with_gaps(rows, [name in absent for name in names]) if absent else rows

    def add_key(self, name: str) -> None:  # noqa: B027
        """Adds a column that the top of the file lacks, in a format whose later rows may bring keys of their own."""

    def sample(self, only: Sequence[int] | None = None) -> list[list[Any]]:
        """The first good rows, as one list of values per column. A file with only bad ones fails here.

        With `only`, the columns at other positions are not read, and their lists are empty.
        """
        positions = range(len(self.columns)) if only is None else only
        kept: list[Sequence[Any]] = []
        faults: list[str] = []
        size = 0
        with closing(self.rows(positions, lambda _: None)) as rows:
            for number, cells in rows:
                if isinstance(cells, BadRow):
                    faults.append(f"{self.place(number)}: {cells}")
                else:
                    kept.append(cells)
                    size += sum(len(cell) if hasattr(cell, "__len__") else 1 for cell in cells)
                if max(len(kept), len(faults)) == SAMPLE_ROWS or size > SAMPLE_SIZE:
                    break
        if faults and not kept:
            raise SettingsError(faults[0])
        found = dict(zip(positions, zip(*kept, strict=True), strict=False))
        return [list(found.get(at, ())) for at in range(len(self.columns))] if found else []

    def class_names(self, column: str) -> list[str] | None:
        """The names that the file itself gives to a column's class ids."""
        return None

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def position(self, name: str) -> int:
        """Finds a column by its exact name, else by a loose match of it, else by its number."""
        similar = self._by_loose_name.get(loose(name), [])
        matches = [at for at in similar if self.columns[at] == name] or similar
        if len(matches) > 1:
            raise SettingsError(
                f"{self.path} has {len(matches)} columns named {name!r}. Choose one by its position: {matches}."
            )
        if matches:
            return matches[0]
        if name.isdecimal() and int(name) < len(self.columns):
            return int(name)
        raise NoSuchColumn(f"{self.path} has no column {name!r}. Its columns are {listed(self.columns)}.")

    @cached_property
    def _by_loose_name(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for at, column in enumerate(self.columns):
            positions.setdefault(loose(column), []).append(at)
        return positions


def _with_gaps(rows: Generator[Row, None, None], gaps: Sequence[bool]) -> Generator[Row, None, None]:
    with closing(rows):
        for number, cells in rows:
            if not isinstance(cells, BadRow):
                found = iter(cells)
                cells = [None if is_gap else next(found) for is_gap in gaps]
            yield number, cells


@lru_cache(maxsize=2**14)
def loose(name: str) -> str:
    """A column's name without the differences of case and spacing that saving a file again brings."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip(" \t\r\n\ufeff")).casefold()


def shown(value: object) -> str:
    """A value, short enough for a message."""
    text = repr(value[:61] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def listed(values: Sequence[object], most: int = 20) -> str:
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(shown, values[:most])) + rest
