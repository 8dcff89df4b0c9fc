"""CSV and TSV. Every cell stays a string here, so `NA` and `007` are never retyped."""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice, takewhile
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.files import BLOCK_BYTES, MAX_ROW_SIZE, Caution, Note, TextFile
from batchwire_server.sources.tables.formats.dialect import detect_dialect
from batchwire_server.sources.tables.formats.escapes import Escapes, escapes_in, restored
from batchwire_server.sources.tables.formats.totals import TotalRows
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import SAMPLE_SIZE, BadRow, Row, Table, listed, shown

_DIALECT_LINES = 300
_BLOCKS_KEPT = 3


class _QuoteError(SettingsError):
    """Quotes that do not enclose whole fields, so that rows would be merged."""


class DelimitedTable(Table):
    """A CSV or TSV file."""

    def __init__(
        self, file: TextFile, options: TableOptions, wanted: Sequence[str], usual_separator: str, note: Note
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
        self._file, self._note = file, note
        self._trust_quotes = options.quotes is True
        self._skips_bad_rows = options.on_error == "skip"
        skipped = options.skip_lines or 0
        # Blank stand-ins for the skipped lines keep the line numbers true.
        head, size = [], 0
        with closing(file.lines()) as lines:
            for number, line in enumerate(islice(lines, skipped + _DIALECT_LINES)):
                head.append("\n" if number < skipped else line)
                size += len(head[-1])
                if size > SAMPLE_SIZE:
                    break
        if head and (hint := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', head[0])):
            head[0], skipped = "\n", 1  # Excel's way of naming the separator.
            options = options.model_copy(update={"separator": options.separator or hint[1]})
        self.path = file.path

        def read_with(escapes: Escapes | None) -> None:
            lines = head if escapes is None else list(map(escapes.hide, head))
            self._escapes, self._dialect = escapes, detect_dialect(file.path, lines, wanted, options, usual_separator)
            self._first_line = max(self._dialect.first_line, skipped)

        read_with(self._file_escapes() if options.escapes else None)
        if options.escapes is None and options.quotes is not False:
            self._settle_escapes(read_with)
        dialect = self._dialect
        self.may_group_with_points = dialect.separator == ";"
        names = restored(dialect.header or [""] * dialect.width)
        super().__init__(file.path, [name or str(at) for at, name in enumerate(names)])
        self.has_header = dialect.header is not None
        if dialect.header:  # pandas and R save their index under no name.
            self.index_columns = [str(at) for at, _ in enumerate(takewhile(lambda name: not name, names))]

        name = file.path.name
        if options.separator is None and dialect.separator != usual_separator:
            note(f"{name} is separated by {dialect.separator!r}.")
        if dialect.title:
            note(f"{name}: skipped {listed(dialect.title, 3)} above the header.")
        if dialect.width and dialect.header is None and options.header is None:
            note(f"{name} has no header, so its columns go by position from 0. Set --header if it has one.")
        self._quotes = options.quotes is not False
        if options.quotes is None and dialect.separator == "\t":
            self._quotes = self._tab_file_uses_quotes()

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        width, header = self._dialect.width, self._dialect.header or []
        first_name = header[0] if len(header) > 1 else None
        blank, overflows, first_overflow = 0, 0, ""
        totals = TotalRows(self)
        for number, cells in self._records(self._quotes, progress):
            if not (cells and cells[0].strip()) and not "".join(cells).strip() and not (width == 1 and cells == [""]):
                blank += 1
            elif (misfits := len(cells) != width and self._misfits(cells)) and not self._only_overflows(cells):
                yield number, self._wrong_width(cells)
            elif cells[0].lstrip("\ufeff") == first_name and [cell.strip() for cell in cells[1:width]] == header[1:]:
                yield number, BadRow("the header is repeated here.")
            else:
                if misfits:
                    overflows += 1
                    first_overflow = (
                        first_overflow or f"line {number} has {listed(list(filter(None, cells[width:])), 2)}"
                    )
                totals.see(number, cells)
                yield number, [cells[at] for at in positions]
        totals.report(self._note)
        if overflows:
            self._note(
                Caution(
                    f"{self.path.name}: rows with values in the unnamed columns after {self.columns[-1]!r}: "
                    f"{overflows:,}. Those values are left out: {first_overflow}. To serve them, name their columns "
                    "in the header. If a separator inside a field has shifted them, the rest of those rows is wrong. "
                    "To leave out the rows, set --on-error skip."
                )
            )
        if blank:
            self._note(f"{self.path.name}: blank rows left out: {blank:,}.")

    def _misfits(self, cells: list[str]) -> bool:
        width = self._dialect.width
        return len(cells) < width or bool("".join(cells[width:]).strip())

    def _only_overflows(self, cells: list[str]) -> bool:
        """Whether a row's extra values lie under unnamed columns, and its others are still in their places."""
        dialect = self._dialect
        if self._skips_bad_rows or not dialect.width < len(cells) <= dialect.saved_width:
            return False
        # A separator inside a field pushes the last column's value to the right.
        return next(cell for cell in reversed(cells) if cell.strip()) not in dialect.seen[-1] - {
            cells[dialect.width - 1]
        }

    def _wrong_width(self, cells: list[str]) -> BadRow:
        separator, width = self._dialect.separator, self._dialect.width
        hint = f" A field that contains {separator!r} needs quotes around it." if len(cells) > width else ""
        return BadRow(f"the number of fields is {len(cells)}, not {width}, in {shown(separator.join(cells))}.{hint}")

    def _records(self, quotes: bool, progress: Callable[[float], None]) -> Iterator[tuple[int, list[str]]]:
        raw: list[str] = []

        def remembered(lines: Iterator[str]) -> Iterator[str]:
            size = 0
            for line in lines:
                size = size + len(line) if raw else len(line)
                if size > MAX_ROW_SIZE:
                    raise csv.Error("limit")
                raw.append(line)
                yield line if self._escapes is None else self._escapes.hide(line)

        number = self._first_line + 1
        with closing(self._file.lines(progress)) as lines:
            reader = csv.reader(
                remembered(islice(lines, self._first_line, None)),
                delimiter=self._dialect.separator,
                skipinitialspace=self._dialect.spaced,
                quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
                strict=True,
            )
            try:
                for cells in reader:
                    if len(raw) > 1 and not self._trust_quotes and self._swallows_rows(raw, cells):
                        raise _QuoteError(
                            f"{self.place(number)}: a quote opens here and closes on line {number + len(raw) - 1}, but "
                            "each of these lines looks like a row. Set --quotes if they are one row, else --no-quotes."
                        )
                    yield number, cells if self._escapes is None else restored(cells)
                    number += len(raw)
                    raw.clear()
            except csv.Error as error:
                if "limit" in str(error):
                    cause = f"is still open at the limit of {MAX_ROW_SIZE:,} characters a row"
                elif "end of data" in str(error):
                    cause = "is never closed"
                else:
                    cause = f"closes in the middle of a field on line {number + len(raw) - 1}"
                advice = 'Write a quote inside a quoted field as "", or set --no-quotes if quotes are plain text here.'
                if self._escapes is None and '\\"' in "".join(raw):
                    advice += ' If the file writes a quote as \\", set --escapes.'
                raise _QuoteError(
                    f"{self.place(number)}: a quote opens in {shown(raw[0].rstrip())} and {cause}. {advice}"
                ) from None

    def _swallows_rows(self, raw: list[str], cells: list[str]) -> bool:
        """Whether a record of several lines is more likely several rows between two stray quotes."""
        separator, width = self._dialect.separator, self._dialect.width
        rows = [line.rstrip("\r\n").split(separator) for line in raw if line.strip()]
        if any(len(row) != width for row in rows):
            return False
        if separator == "\t":
            return True
        # Prose has commas by chance, so the enclosed pieces must also be values that their columns really hold.
        column = next((at for at, cell in enumerate(cells[:width]) if "\n" in cell or "\r" in cell), 0)
        enclosed = [(at, rows[0][at]) for at in range(column + 1, width)] + [(at, rows[-1][at]) for at in range(column)]
        return any(piece.strip() and piece in self._dialect.seen[at] for at, piece in enclosed)

    def _tab_file_uses_quotes(self) -> bool:
        """Spreadsheets quote TSV fields and scripts do not. The reading that fits the whole file is the right one."""
        try:
            for _ in self._evidence(True):
                pass
        except _QuoteError as fault:
            for number, cells in self._evidence(False):
                if "".join(cells).strip() and self._misfits(cells) and not self._only_overflows(cells):
                    raise SettingsError(
                        f"{fault} Read as plain text, line {number} fails: {self._wrong_width(cells)}"
                    ) from None
            self._note(f"{self.path.name} has quotes that enclose no field, so all its quotes are read as plain text.")
            return False
        return True

    def _settle_escapes(self, read_with: Callable[[Escapes | None], None]) -> None:
        r"""A field may as well end in a backslash, so `\"` is a quote only if more rows fit that way."""
        if not self._blocks_with('\\"'):
            return
        name = self.path.name
        if not (usual := self._fit())[1]:
            if not self._blocks_with('""') and self._has_escapes_in_fields():
                self._note(Caution(f'{name} has \\" in its text, which is kept. If that means a quote, set --escapes.'))
            return
        read_with(self._file_escapes())
        if self._fit() <= usual:
            read_with(None)
        elif self._dialect.separator == "\t":  # Scripts write these with no quoting at all.
            self._note(Caution(f'{name}: \\" is read as a quote. If both are plain text, set --no-quotes.'))
        else:
            self._note(f'{name} writes a quote as \\".')

    def _file_escapes(self) -> Escapes:
        """A stream reads on for these, since they change what a row that fits either way says."""
        return escapes_in(self._blocks_with("\\", past_top=True))

    def _fit(self) -> tuple[float, float]:
        """The rows that fit, and minus those that do not. Faults alone would favour a quote that swallows them."""
        try:
            rows = Counter(self._misfits(cells) for _, cells in self._evidence(True) if "".join(cells).strip())
        except _QuoteError:
            return -math.inf, -math.inf
        return rows[False], -rows[True]

    def _has_escapes_in_fields(self) -> bool:
        return any('\\"' in cell for _, cells in self._evidence(True) for cell in cells)

    def _blocks_with(self, piece: str, *, past_top: bool = False) -> list[str]:
        """The first blocks of lines that hold this text: of the whole file, or of the top of a streamed one."""
        found: list[str] = []
        with self._file.open(newline="") as (text, _):
            while len(found) < _BLOCKS_KEPT and (block := text.read(BLOCK_BYTES) + text.readline(MAX_ROW_SIZE)):
                found += [block] if piece in block else []
                if not (past_top or isinstance(self.path, Path)):
                    break
        return found

    def _evidence(self, quotes: bool) -> Iterator[tuple[int, list[str]]]:
        """All records, or the top ones of a streamed file. A later one that does not fit the reading is an error."""
        size = 0
        for number, cells in self._records(quotes, lambda _: None):
            yield number, cells
            if not isinstance(self.path, Path) and (size := size + 1 + sum(map(len, cells))) > BLOCK_BYTES:
                return
