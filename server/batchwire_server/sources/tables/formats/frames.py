"""A frame that pandas saved as one JSON object: `to_json` with the orient columns, index, split or table."""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from batchwire_server.sources.files import BLOCK_BYTES, Note, TextFile
from batchwire_server.sources.tables.formats.json_rows import Values, cells_of, json_layout, paths_at_top
from batchwire_server.sources.tables.formats.json_scanner import parse_json
from batchwire_server.sources.tables.formats.totals import TotalRows
from batchwire_server.sources.tables.table import Row, Table, loose

_MAX_SIZE = 2**26  # Characters. A row's cells may lie all over such a file, so it is held in memory.
_START = re.compile(r'\s*\{\s*"((columns|index)"\s*:\s*\[|[^"]*"\s*:\s*\{)')
_ROW_NUMBER = re.compile(r"-?[0-9]+")


class FrameTable(Table):
    """The rows of such a frame, whose index is the column `index` unless another has that name."""

    unit = "row"

    def __init__(self, file: TextFile, rows: list[dict[str, Any]], note: Note) -> None:
        self._rows, self._note = rows, note
        self._paths = paths_at_top(self._values())
        super().__init__(file.path, [".".join(path) for path in self._paths])

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        paths, totals = [self._paths[at] for at in positions], TotalRows(self)
        for number, row in self._values():
            totals.see(number, row.values())
            yield number, cells_of(row, paths)
        totals.report(self._note)

    def _values(self) -> Values:
        yield from enumerate(self._rows, 1)


def open_frame(file: TextFile, note: Note) -> FrameTable | None:
    """`None` unless the file could be nothing but a frame, and is small enough."""
    if json_layout(file) != "object":
        return None
    with file.open() as (text, _):
        if not _START.match(head := text.read(BLOCK_BYTES)) or len(whole := head + text.read(_MAX_SIZE)) > _MAX_SIZE:
            return None
    rows = _rows_of(frame) if isinstance(frame := parse_json(whole), dict) else None
    if rows is None:
        return None
    note(f"{file.path.name} is read as a pandas frame.")
    return FrameTable(file, rows, note)


def _rows_of(frame: dict[str, Any]) -> list[dict[str, Any]] | None:
    data = frame.get("data", ())
    if frame.keys() - {"index"} == {"columns", "data"} and _all_are(list, frame.values()):
        names = [str(name) for name in frame["columns"]]
        if not _all_are(list, data) or any(len(row) != len(set(names)) or len(row) != len(names) for row in data):
            return None
        rows = [dict(zip(names, row, strict=True)) for row in data]
        return _indexed(index, rows) if len(index := frame.get("index", ())) == len(rows) else rows
    if frame.keys() == {"schema", "data"} and isinstance(frame["schema"], dict) and isinstance(data, list):
        return data if "fields" in frame["schema"] and _all_are(dict, data) else None
    if not _all_are(dict, frame.values()):
        return None
    inner = next(iter(frame.values()))
    if not inner or any(each.keys() != inner.keys() for each in frame.values()):
        return None
    # Only numbers tell the rows' keys from the columns' names.
    match [all(map(_ROW_NUMBER.fullmatch, keys)) for keys in (frame, inner)]:
        case [True, False]:
            return _indexed(frame, frame.values())
        case [False, True]:
            return _indexed(inner, ({name: cells[key] for name, cells in frame.items()} for key in inner))
    return None


def _all_are(kind: type, values: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _indexed(index: Iterable[Any], rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    pairs = zip(index, rows, strict=True)
    return [row if "index" in map(loose, row) else {"index": key, **row} for key, row in pairs]
