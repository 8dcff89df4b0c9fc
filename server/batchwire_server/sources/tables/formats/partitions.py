"""Columns that are held in the names of folders, such as `label=a/`, as Hive, Spark and PyArrow write them."""

import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from urllib.parse import unquote

from batchwire_server.sources.files import Caution, Note
from batchwire_server.sources.tables.table import BadRow, Row, Table, listed, loose

_FOLDER = re.compile(r"([^=]+)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_of(name: str) -> dict[str, str | None]:
    """The values that a file's folders give. `name` is its path below the folder that the source names."""
    found = filter(None, map(_FOLDER.fullmatch, name.split("/")[:-1]))
    return {unquote(each[1]): None if each[2] == _NULL else unquote(each[2]) for each in found}


def partition_values(names: Iterable[str]) -> dict[str, list[str]]:
    """The different values of each such column, in all these files."""
    values: dict[str, dict[str, None]] = {}
    for name in names:
        for column, value in partition_of(name).items():
            values.setdefault(column, {}).update({value: None} if value else {})
    return {column: list(found) for column, found in values.items()}


def own_columns(wanted: Sequence[str], name: str) -> list[str]:
    """Those of the wanted columns that a file's header must name."""
    outside = set(map(loose, partition_of(name)))
    return [column for column in wanted if loose(column) not in outside]


def with_partition(table: Table, name: str, values: Mapping[str, Sequence[str]]) -> Table:
    """The table with the columns that its folders add. One that the file holds itself is read from the file."""
    own = set(map(loose, table.columns))
    added = {column: value for column, value in partition_of(name).items() if loose(column) not in own}
    return _Partitioned(table, added, values) if added and own else table


def warn_of_lost_partitions(first: Table, values: Mapping[str, Sequence[str]], note: Note) -> None:
    """The columns are those of the first file, which a glob may find outside the partitions."""
    if lost := [column for column in values if loose(column) not in map(loose, first.columns)]:
        cause = f"{listed(lost)} from the names of folders is left out, since {first.path} is in no such folder."
        note(Caution(f"{cause} To serve it, give a glob that matches only folders like {lost[0]}=*."))


class _Partitioned(Table):
    """A file's table, and after its columns those that are the same in all its rows."""

    def __init__(self, table: Table, added: dict[str, str | None], values: Mapping[str, Sequence[str]]) -> None:
        super().__init__(table.path, [*table.columns, *added])
        self._table, self._added = table, list(added.values())
        self.partitions = {column: values.get(column, ()) for column in added}
        self.is_part, self.may_group_with_points = table.is_part, table.may_group_with_points
        self.usual_text, self.usual_labels = table.usual_text, table.usual_labels
        self.outer_columns = table.outer_columns
        self.has_header, self.index_columns = table.has_header, table.index_columns

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        width = len(self._table.columns)
        own = [at for at in positions if at < width] or [0]  # Rows are counted even if no cell of theirs is wanted.
        places = [own.index(at) if at < width else len(own) + at - width for at in positions]
        with closing(self._table.rows(own, progress)) as rows:
            for number, cells in rows:
                if not isinstance(cells, BadRow):
                    joined = [*cells, *self._added]
                    cells = [joined[at] for at in places]
                yield number, cells

    def add_key(self, name: str) -> None:
        self._table.add_key(name)
        self.columns = [*self._table.columns, *self.partitions]

    def class_names(self, column: str) -> list[str] | None:
        return self._table.class_names(column)

    def place(self, number: int) -> str:
        return self._table.place(number)
