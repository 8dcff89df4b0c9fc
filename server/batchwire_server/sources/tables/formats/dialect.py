"""The dialect of a delimited file, detected from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import LABEL_COLUMNS, TEXT_COLUMNS
from batchwire_server.sources.files import DataFile
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import listed, loose

# On a tie the earlier one wins: commas turn up inside fields far more often than tabs or semicolons do.
_SEPARATORS = "\t;,|"
_MAX_TITLE_ROWS = 30
_FILE_NAME = re.compile(r".+\.[a-z][a-z0-9]{2,3}", re.IGNORECASE)
_ID_NAME = re.compile(r"((image|img|file)_?)?id|file_?name")
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class Dialect:
    """A delimited file's separator, header and first rows."""

    separator: str
    spaced: bool  # A space follows every separator.
    first_line: int  # How many lines lie above the first row of data.
    header: list[str] | None
    width: int
    saved_width: int  # With the unnamed columns that end the header.
    title: list[str]  # The lines above the header that were not asked to be skipped.
    seen: list[set[str]]  # The values of each column in the first rows.


@dataclass(frozen=True)
class _Record:
    """One row, and the lines that it spans."""

    start: int
    end: int
    cells: list[str]


def detect_dialect(
    path: DataFile, lines: list[str], wanted: Sequence[str], options: TableOptions, usual_separator: str
) -> Dialect:
    """`lines` are the file's first ones after `skip_lines`, and `wanted` the columns that were asked for."""
    names = {loose(name) for name in wanted if name and not name.isdecimal() and not set(name) & set("*?")}
    separator = options.separator or max(
        _SEPARATORS, key=lambda each: _fit(lines, each, names, options, usual_separator)
    )
    records = _records(lines, separator, options.quotes)
    if not records:
        return Dialect(separator, False, len(lines), None, 0, 0, [], [])

    at = _named_header(records, names) if options.header is not False else None
    if options.header is False or options.skip_lines is not None:
        has_header = at == 0 or _has_header(path, records, bool(names), options.header)
        at = 0 if has_header else None
    elif at is None:
        at = _first_full_row(records)
        if not _has_header(path, records[at:], bool(names), options.header):
            at = None

    # Without a header nothing marks where a title ends, so every line is data.
    top = records[at or 0]
    body = records if at is None else records[at + 1 :]
    width = len(_trimmed(top.cells))
    if at is None:
        width = max(len(_trimmed(record.cells)) for record in body if len(record.cells) == len(top.cells))
    starts = [lines[record.start] for record in ([top] if at is not None else body)]
    spaced = width > 1 and separator != " " and all(separator + " " in line for line in starts)
    spaced = spaced and all(line.count(separator + " ") >= width - 1 for line in starts)
    return Dialect(
        separator=separator,
        spaced=spaced,
        first_line=0 if at is None else top.end,
        header=None if at is None else [cell.strip() for cell in top.cells[:width]],
        width=width,
        saved_width=width if at is None else len(top.cells),
        title=[lines[record.start].strip() for record in records[: at or 0]],
        seen=[{row.cells[column] for row in body if len(row.cells) > column} for column in range(width)],
    )


def _records(lines: list[str], separator: str, quotes: bool | None) -> list[_Record]:
    """A forgiving parse that leaves out blank rows. Faults are left for the real one, which can name their line."""
    if quotes is None and separator == "\t":
        # An unmatched quote would hide the rows below it, so only quotes that close on their own line count.
        parsed = [next(csv.reader([line], delimiter="\t", skipinitialspace=True), []) for line in lines]
        parsed = [
            line.rstrip("\r\n").split("\t") if line.count('"') % 2 else cells
            for line, cells in zip(lines, parsed, strict=True)
        ]
        return [_Record(at, at + 1, cells) for at, cells in enumerate(parsed) if "".join(cells).strip()]
    reader = csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
    )
    records, start = [], 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                records.append(_Record(start, reader.line_num, cells))
            start = reader.line_num
    except csv.Error:
        pass
    return records


def _fit(lines: list[str], separator: str, names: set[str], options: TableOptions, usual: str) -> tuple[float, ...]:
    """How well a separator explains the lines. Larger is better."""
    records = _records(lines, separator, options.quotes)
    if not records:
        return (0,)
    at = _named_header(records, names) if options.header is not False else None
    widths = Counter(len(record.cells) for record in records[at or 0 :])
    width = widths.most_common(1)[0][0] if at is None else len(records[at].cells)
    agreement = widths[width] / widths.total()
    if width == 1 or (at is None and agreement < 0.6):
        return (at is not None, 0, separator == usual)
    return (at is not None, agreement, separator == usual == "\t")


def _named_header(records: list[_Record], names: set[str]) -> int | None:
    """The first row that holds all the names asked for, or with none asked for, a usual name of a column."""
    usual_width = Counter(len(_trimmed(record.cells)) for record in records).most_common(1)[0][0]
    found, hits = [], []
    for at, record in enumerate(records[:_MAX_TITLE_ROWS]):
        cells = {loose(cell) for cell in record.cells if len(cell) < 200}
        hits.append(len(cells & {*TEXT_COLUMNS, *LABEL_COLUMNS}))
        if names <= cells if names else hits[at]:
            found.append(at)
    if not names:
        # "review" may as well be a value, so one such name counts only at the top, and if it does not recur.
        first = _first_full_row(records)
        found = [at for at in found if (at <= first or hits[at] > 1) and not _recurs(records[at:])]
    full = [at for at in found if len(_trimmed(records[at].cells)) == usual_width]
    return next(iter(full or found), None)


def _first_full_row(records: list[_Record]) -> int:
    """Titles and group names have gaps. A header has none, except that pandas leaves its index unnamed."""
    width = Counter(len(_trimmed(record.cells)) for record in records).most_common(1)[0][0]
    for at, record in enumerate(records[:_MAX_TITLE_ROWS]):
        cells = _trimmed(record.cells)
        if len(cells) >= width and all(cell.strip() for cell in cells[1:]):
            return at
    return 0


def _recurs(records: list[_Record]) -> bool:
    top = records[0].cells
    return any(
        name.strip() and name.strip().casefold() == cell.strip().casefold()
        for record in records[1:]
        if record.cells != top
        for name, cell in zip(top, record.cells, strict=False)
    )


def _has_header(path: DataFile, records: list[_Record], named: bool, setting: bool | None) -> bool:
    if setting is not None or named:
        return setting is not False
    top = [cell.strip() for cell in _trimmed(records[0].cells)]
    body = [record.cells for record in records[1:] if len(record.cells) >= len(top)]
    columns = [[cells[at].strip() for cells in body] for at in range(len(top))]
    numeric = [bool(column) and all(_NUMBER.fullmatch(cell) for cell in column if cell) for column in columns]
    numbered = len(top) > 1 and top == [str(at) for at in range(len(top))]
    if numbered and not all(numeric):
        return True
    if not numbered:
        if any(
            is_numeric and name and not _NUMBER.fullmatch(name) for name, is_numeric in zip(top, numeric, strict=True)
        ):
            return True
        if _recurs(records) or any(_NUMBER.fullmatch(name) or len(name.split()) > 3 or len(name) > 60 for name in top):
            return False
        for name, column in zip(top, columns, strict=True):
            if name.isidentifier() and len(column) > 1 and sum(" " in cell for cell in column) > 0.9 * len(column):
                return True
            if " " in name and not name.replace(" ", "_").isidentifier():
                return False
        for name, column in zip(top, columns, strict=True):
            if column and all(_FILE_NAME.fullmatch(cell) for cell in column if cell) and any(column):
                return not _FILE_NAME.fullmatch(name)
        if _ID_NAME.fullmatch(loose(top[0])):
            return True
    raise SettingsError(
        f"{path}, line {records[0].start + 1}: cannot tell whether {listed(top)} are column names or data. "
        "Name the columns to use, or set --header or --no-header."
    )


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
